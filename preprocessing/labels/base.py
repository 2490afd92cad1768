"""The part of a task that reads files. It needs no TensorFlow, so Beam's workers stay light."""

from __future__ import annotations

import abc
import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.hashing import encode
from preprocessing.label_names import label_key
from preprocessing.labels.classes import Classes, spell_alike
from preprocessing.reading.columns import label_column, text_columns
from preprocessing.reading.tables import Table, read_table
from preprocessing.settings import FormatSettings

# For each reason to skip rows, those to which it applies.
type Faults = dict[str, np.ndarray]
# Gives a class its new name, or None to remove it.
type Rename = Callable[[str], str | None]
# Rows by column, such as the texts and the stored label. A column is a list or an array.
type Rows = Mapping[str, Any]


@dataclass(frozen=True)
class Labels:
    """Every row's label as one string, and the classes that each split must not run out of."""

    values: pa.Array
    classes: Classes


class BadLabel(Exception):
    """The reason to skip a row. It never quotes the row, since reasons are stored with the model."""


class LabelReader(abc.ABC):
    # The number of text columns, or None for one or two.
    texts: int | None = None
    most_label_columns: int | None = 1
    # Whether labels point into the text, which must then stay exactly as it is.
    has_offsets = False
    # The text column whose equal values stay in one split, when --group names no other.
    grouping_text: int | None = None
    has_classes = False

    def read(self, path: str, settings: FormatSettings, wanted: Sequence[str]) -> Table:
        return read_table(path, settings, wanted)

    def text_columns(self, table: Table, named: Sequence[str], taken: Collection[str]) -> list[str]:
        return text_columns(table, named, self.texts, taken)

    def label_columns(self, table: Table, taken: Collection[str]) -> list[str]:
        """The obvious ones."""
        return [label_column(table, taken)]

    def trimmed(self, texts: pa.ChunkedArray) -> pa.ChunkedArray:
        return texts if self.has_offsets else pc.utf8_trim_whitespace(texts)

    @abc.abstractmethod
    def labels(self, table: Table, texts: Sequence[str], columns: Sequence[str]) -> tuple[Any, Faults]:
        """One file's labels in their stored form, given the names of its text and label columns."""

    def finalize(self, labels: pa.ChunkedArray, columns: Sequence[str], limit: int) -> Labels:
        """What can be decided only once all files are read. `limit` is the most classes."""
        return Labels(labels.combine_chunks(), Classes([""], np.zeros(len(labels), np.int32), []))

    def names(self, label: str) -> list[str]:
        """The classes that a stored label mentions."""
        return []

    def renamed(self, label: str, rename: Rename) -> str | None:
        """Returns a stored label with its classes renamed or removed, or None if that removes the row."""
        return label

    def mapped(self, labels: pa.Array | pa.ChunkedArray, rename: Rename) -> pa.Array:
        """Returns every label `renamed`. An empty label, which a bad row has, stays as it is."""
        distinct, codes = encode(labels)
        renamed = [label and self.renamed(label, rename) for label in distinct.to_pylist()]
        return pa.array(renamed, pa.string()).take(codes)

    def codes(self, labels: Sequence[str]) -> np.ndarray:
        """Returns a number for each label. Labels that differ only in where their entities lie share one."""
        numbers: dict[Any, int] = {}
        by_label = {
            label: numbers.setdefault(
                tuple(map(label_key, self.names(label))) if self.has_classes else label, len(numbers)
            )
            for label in dict.fromkeys(labels)
        }
        return np.fromiter(map(by_label.__getitem__, labels), np.int64, len(labels))

    def count(self, labels: pa.ChunkedArray, columns: Sequence[str] = ()) -> dict[str, int]:
        counts: collections.Counter[str] = collections.Counter()
        for entry in pc.value_counts(labels).to_pylist():
            for name in self.names(entry["values"]):
                counts[name] += entry["counts"]
        return dict(sorted(counts.items()))

    def statistics(self, labels: pa.ChunkedArray) -> dict[str, Any]:
        """What a task needs to know of the training labels, beyond their count."""
        return {}


class MultipleClasses(LabelReader):
    """For labels that each mention any number of classes."""

    has_classes = True

    def finalize(self, labels: pa.ChunkedArray, columns: Sequence[str], limit: int) -> Labels:
        uses = self.count(labels)
        if not uses:
            raise InputError(f"No row has a label in {' or '.join(map(repr, columns))}. Check --label.")
        usual, notes = spell_alike(uses, columns[0], limit)
        if any(name != spelling for name, spelling in usual.items()):
            labels = pa.chunked_array([self.mapped(labels, usual.__getitem__)])
        return Labels(labels.combine_chunks(), Classes([""], np.zeros(len(labels), np.int32), notes))


def take(rows: Rows, indices: np.ndarray) -> dict[str, Any]:
    return {
        name: values[indices] if isinstance(values, np.ndarray) else [values[row] for row in indices.tolist()]
        for name, values in rows.items()
    }


def row_by_row(convert: Any, *columns: pa.ChunkedArray) -> tuple[pa.Array, Faults]:
    """Calls `convert` with each row's cells. It returns the stored label, or raises BadLabel."""
    labels = []
    faults: Faults = collections.defaultdict(lambda: np.zeros(len(columns[0]), bool))
    for row, cells in enumerate(zip(*(column.to_pylist() for column in columns), strict=True)):
        try:
            labels.append(convert(*cells))
        except BadLabel as reason:
            faults[str(reason)][row] = True
            labels.append("")
    return pa.array(labels, pa.string()), dict(faults)
