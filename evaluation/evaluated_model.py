"""An exported model under evaluation: its predictions, and the records of its training data."""

from __future__ import annotations

import functools
import io
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from common.storage import read_file_or_none
from evaluation.data_gate.label_record import LabelRecord
from models.inference import predictor
from models.inference.decoders import Predictions
from models.tasks import task_for
from models.tasks.base import SignatureCaller, Task
from preprocessing.features import KEY, NEAR_COPY_KEY
from preprocessing.label_names import LabelMap, label_key
from preprocessing.labels.base import Rows
from registry.records import CandidateManifest, JobProfile, Manifest
from registry.versions import LABEL_RECORD, TRAINED_NEAR_COPIES, TRAINED_ROWS

_NO_RENAMES = LabelMap({})


@dataclass(frozen=True)
class EvaluatedModel[M: CandidateManifest = CandidateManifest]:
    manifest: M
    call_signature: SignatureCaller
    # The hashes of the texts that the model was trained on, and their near-copy keys.
    trained_keys: np.ndarray
    # None for a candidate, and for a version of release 0.3 or earlier.
    label_record: LabelRecord | None = None
    # Renames the model's classes to the names that the evaluation data uses.
    label_map: LabelMap = _NO_RENAMES

    @staticmethod
    def load[Kind: CandidateManifest](
        manifest: Kind, folder: str, call_signature: SignatureCaller, label_map: LabelMap
    ) -> EvaluatedModel[Kind]:
        *key_files, labels = (
            read_file_or_none(f"{folder}/{name}")
            for name in (TRAINED_ROWS, TRAINED_NEAR_COPIES, LABEL_RECORD)
        )
        keys = np.concatenate([np.load(io.BytesIO(content)) for content in key_files if content])
        record = LabelRecord.from_bytes(labels) if labels else None
        return EvaluatedModel(manifest, call_signature, keys, record, label_map)

    @classmethod
    def on_disk(cls, folder: Path, manifest: Manifest, label_map: LabelMap = _NO_RENAMES) -> PushedModel:
        """Returns the version in `folder`, which makes its predictions in this process."""
        call_signature = functools.partial(predictor.predict_many, str(folder))
        return cls.load(manifest, str(folder), call_signature, label_map)

    @property
    def task(self) -> Task:
        return task_for(self.manifest)

    @property
    def class_keys(self) -> set[str]:
        return {label_key(name) for name in map(self.label_map, self.manifest.label_counts) if name}

    def predict(self, rows: Rows) -> Predictions:
        predictions = self.task.metrics.predict(self.call_signature, rows)
        return self.task.metrics.with_classes(predictions, self.label_map) if self.label_map else predictions

    def has_seen(self, rows: Rows) -> np.ndarray:
        """Returns a mask of the rows that are in the model's training data, or have a near copy there."""
        seen = np.isin(rows[KEY], self.trained_keys) | np.isin(rows[NEAR_COPY_KEY], self.trained_keys)
        # Release 0.3 stored no near-copy keys, so the near copies of each seen row are marked here too.
        return np.isin(rows[NEAR_COPY_KEY], np.asarray(rows[NEAR_COPY_KEY])[seen])

    def has_same_task_and_inputs(self, other: JobProfile) -> bool:
        return (self.manifest.task, self.manifest.inputs) == (other.task, other.inputs)


# A version from a serving folder. Unlike a candidate's, its manifest has the results of its evaluation.
type PushedModel = EvaluatedModel[Manifest]
