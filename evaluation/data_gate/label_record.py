"""A version's record of its labels. It holds each text's hash and classes, but never the text."""

from __future__ import annotations

import io
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from preprocessing.label_names import label_key
from preprocessing.labels.base import LabelReader, Rename

NO_CLASS = -1


@dataclass(frozen=True)
class LabelRecord:
    """One (key, code) entry for each class of each text. A text with no class has one with NO_CLASS."""

    classes: list[str]
    keys: np.ndarray  # the texts' near-copy keys
    codes: np.ndarray  # indices into `classes`

    @classmethod
    def of(cls, keys: np.ndarray, labels: Sequence[str], label_reader: LabelReader) -> LabelRecord:
        numbers: dict[str, int] = {}
        by_label = {
            label: [numbers.setdefault(name, len(numbers)) for name in label_reader.class_names(label)]
            or [NO_CLASS]
            for label in dict.fromkeys(labels)
        }
        sizes = [len(by_label[label]) for label in labels]
        codes = np.fromiter((code for label in labels for code in by_label[label]), np.int64)
        return cls._deduplicated(list(numbers), np.repeat(keys, sizes), codes)

    @classmethod
    def from_bytes(cls, content: bytes) -> LabelRecord:
        stored = np.load(io.BytesIO(content))
        return cls(stored["classes"].tolist(), stored["keys"], stored["codes"].astype(np.int64))

    def to_bytes(self) -> bytes:
        file = io.BytesIO()
        np.savez(file, classes=np.array(self.classes, str), keys=self.keys, codes=self.codes.astype(np.int32))
        return file.getvalue()

    def renamed(self, rename: Rename, classes: Sequence[str] = ()) -> LabelRecord:
        """Returns the record with its classes renamed, and numbered so that those in `classes` come first."""
        names = {label_key(name): name for name in classes}
        new_keys = [
            new and label_key(names.setdefault(label_key(new), new)) for new in map(rename, self.classes)
        ]
        numbers = {key: number for number, key in enumerate(names)}
        # NO_CLASS is -1, so it selects the extra last entry and stays NO_CLASS.
        codes = np.array([*(numbers[key] if key else NO_CLASS for key in new_keys), NO_CLASS])[self.codes]
        return self._deduplicated(list(names.values()), self.keys, codes)

    def counts(self) -> dict[str, int]:
        """Returns the number of different texts in each class."""
        counts = np.bincount(self.codes[self.codes != NO_CLASS], minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    @classmethod
    def _deduplicated(cls, classes: list[str], keys: np.ndarray, codes: np.ndarray) -> LabelRecord:
        order = np.lexsort((codes, keys))
        keys, codes = keys[order], codes[order]
        is_first = np.concatenate([[True], (keys[1:] != keys[:-1]) | (codes[1:] != codes[:-1])])
        return cls(classes, keys[is_first], codes[is_first])
