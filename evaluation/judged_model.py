"""An exported model as the gate sees it: its answers, and what it remembers of its data."""

from __future__ import annotations

import functools
import io
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from evaluation.data_gate.label_record import LabelRecord
from models.inference import predictor
from models.tasks import task_for
from models.tasks.base import Predictions, SignatureCaller, Task
from preprocessing.features import KEY, NEAR_COPY_KEY
from preprocessing.label_names import LabelMap, label_key
from preprocessing.labels.base import Rows
from registry.versions import LABEL_RECORD, TRAINED_NEAR_COPIES, TRAINED_ROWS, Manifest

_NO_MAP = LabelMap({})


@dataclass(frozen=True)
class JudgedModel:
    manifest: Manifest
    ask: SignatureCaller
    # The hashes of the texts that it has learnt, and their near-copy keys.
    trained_keys: np.ndarray
    # None for a candidate, and for a version of release 0.3 or earlier.
    label_record: LabelRecord | None = None
    # Gives its classes the names that they have in the data that it is judged on.
    label_map: LabelMap = _NO_MAP

    @classmethod
    def load(
        cls,
        manifest: Manifest,
        read: Callable[[str], bytes | None],
        ask: SignatureCaller,
        label_map: LabelMap,
    ) -> JudgedModel:
        """`read` returns one of the model's files, or None if it has no such file."""
        keys = [np.load(io.BytesIO(file)) for file in map(read, (TRAINED_ROWS, TRAINED_NEAR_COPIES)) if file]
        record = read(LABEL_RECORD)
        return cls(
            manifest, ask, np.concatenate(keys), LabelRecord.from_bytes(record) if record else None, label_map
        )

    @classmethod
    def on_disk(cls, folder: Path, manifest: Manifest, label_map: LabelMap = _NO_MAP) -> JudgedModel:
        """Returns a version that answers in this process."""

        def read(name: str) -> bytes | None:
            return (folder / name).read_bytes() if (folder / name).exists() else None

        return cls.load(manifest, read, functools.partial(predictor.predict_many, str(folder)), label_map)

    @property
    def task(self) -> Task:
        return task_for(self.manifest)

    @property
    def class_keys(self) -> set[str]:
        return {label_key(name) for name in map(self.label_map, self.manifest["label_counts"]) if name}

    def predict(self, rows: Rows) -> Predictions:
        predictions = self.task.predict(self.ask, rows)
        return self.task.with_classes(predictions, self.label_map) if self.label_map else predictions

    def has_seen(self, rows: Rows) -> np.ndarray:
        """Returns whether it was trained on each row or on a near copy of it."""
        seen = np.isin(rows[KEY], self.trained_keys) | np.isin(rows[NEAR_COPY_KEY], self.trained_keys)
        # Release 0.3 stored no near-copy keys, but one of the copies that it learnt may be among the rows.
        return np.isin(rows[NEAR_COPY_KEY], np.asarray(rows[NEAR_COPY_KEY])[seen])

    def does_same_job(self, other: Manifest) -> bool:
        return all(list(self.manifest[key]) == list(other[key]) for key in ("task", "inputs"))
