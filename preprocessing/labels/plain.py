"""Labels that are one class or one number, and data with no labels."""

from __future__ import annotations

import math
import re
import unicodedata
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.hashing import BLANK, value_keys
from preprocessing.labels.base import BadLabel, Faults, LabelReader, Labels, Rename, row_by_row
from preprocessing.labels.classes import find_classes
from preprocessing.labels.lists import ticks_in
from preprocessing.reading.columns import columns_called, find_column, label_column
from preprocessing.reading.names import name_key
from preprocessing.reading.rows import Table, table_of
from preprocessing.reading.tables import read_table
from preprocessing.settings import FormatSettings

_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
# Marks that can only be for thousands: spaces or apostrophes, several, or one before another kind.
_GROUPED = re.compile(
    r"(?![-+]?\d+[.,]\d+$)[-+]?[1-9]\d{0,2}(?P<mark>[., '])\d{3}((?P=mark)\d{3})*((?!(?P=mark))[.,]\d+)?"
)
_TOTAL = re.compile(r"\W*((grand |sub)?total|sum|average|mean)\W*", re.IGNORECASE)
_ID = re.compile(r"\b(id|index|unnamed)\b")
_QUERIES = {"query", "question", "anchor", "title"}
_PASSAGES = {"passage", "answer", "positive", "document", "context", "body"}


class OneClass(LabelReader):
    has_classes = True

    def labels(self, table: Table, texts: Sequence[str], columns: Sequence[str]) -> tuple[Any, Faults]:
        labels = table.columns[columns[0]]
        return labels, {f"no label in column {columns[0]!r}": value_keys(labels) == BLANK}

    def finalize(self, labels: pa.ChunkedArray, columns: Sequence[str], limit: int) -> Labels:
        classes = find_classes(labels, columns[0], limit)
        return Labels(pa.array(classes.names).take(classes.codes), classes)

    def names(self, label: str) -> list[str]:
        return [label]

    def renamed(self, label: str, rename: Rename) -> str | None:
        return rename(label)


class Numbers(LabelReader):
    def label_columns(self, table: Table, taken: Collection[str]) -> list[str]:
        free = [name for name in table.columns.column_names if name not in taken]
        samples = {
            name: table.columns[name][:200].to_pylist() for name in free if not _ID.search(name_key(name))
        }
        numeric = [
            name
            for name, cells in samples.items()
            if sum(_NUMBER.fullmatch(cell.strip()) is not None for cell in cells) > len(cells) / 2
        ]
        for candidates in (
            columns_called(free, {"label", "score", "target", "rating", "similarity"}),
            numeric,
        ):
            if len(candidates) == 1:
                return candidates
        # Among several columns of numbers, one whose values repeat may well be a year.
        return [label_column(table, taken, guess=False)]

    def labels(self, table: Table, texts: Sequence[str], columns: Sequence[str]) -> tuple[Any, Faults]:
        cells = [cell.strip() for cell in pc.unique(table.columns[columns[0]]).to_pylist()]
        dotted = [cell for cell in cells if "." in cell]
        # In 1.250 the dot is a decimal point, unless the other cells suggest another custom.
        doubted = any(
            "," in cell for cell in cells if _NUMBER.fullmatch(cell) and not _THOUSANDS.fullmatch(cell)
        )
        doubted |= any(map(str.isdecimal, cells)) and all(map(_THOUSANDS.fullmatch, dotted))

        def number(cell: str) -> str:
            cell = unicodedata.normalize("NFKC", cell).strip().replace("\u2212", "-")
            if grouped := _GROUPED.fullmatch(cell):
                cell = cell.replace(grouped["mark"], "")
            if _THOUSANDS.fullmatch(cell) and ("," in cell or doubted):
                raise BadLabel(f"the comma or dot in column {columns[0]!r} could mark thousands or decimals")
            if not _NUMBER.fullmatch(cell) or math.isinf(value := float(cell.replace(",", "."))):
                raise BadLabel(f"no number in column {columns[0]!r}")
            return repr(value)

        labels, faults = row_by_row(number, table.columns[columns[0]])
        summary = np.zeros(len(labels), bool)
        summary[-1] = _TOTAL.fullmatch(table.columns[texts[0]][len(labels) - 1].as_py()) is not None
        return labels, faults | {"a last row that sums up the others": summary}

    def statistics(self, labels: pa.ChunkedArray) -> dict[str, Any]:
        values = labels.cast(pa.float64()).to_numpy()
        if values.min() == values.max():
            raise InputError(f"Every training row has the label {values[0]:g}. Check --label.")
        # The outermost hundredths are drawn in, so that one wild label does not set the scale.
        tame = np.clip(values, *np.quantile(values, [0.01, 0.99], method="nearest"))
        tame = tame if np.ptp(tame) else values
        return {"mean": float(np.mean(tame)), "spread": float(np.std(tame))}


class Unlabelled(LabelReader):
    most_label_columns = 0

    def label_columns(self, table: Table, taken: Collection[str]) -> list[str]:
        return []

    def labels(self, table: Table, texts: Sequence[str], columns: Sequence[str]) -> tuple[Any, Faults]:
        return pa.repeat("", table.columns.num_rows), {}


class WithoutLabels(Unlabelled):
    """Another task's texts alone."""

    def __init__(self, label_reader: LabelReader) -> None:
        self._labelling, self.has_offsets = label_reader, label_reader.has_offsets
        self.grouping_text = label_reader.grouping_text

    def read(self, path: str, settings: FormatSettings, wanted: Sequence[str]) -> Table:
        plain = self._labelling.texts != 2 and len(wanted) < 2 and path.lower().endswith(".txt")
        return PlainText().read(path, settings, ()) if plain else self._labelling.read(path, settings, wanted)

    def text_columns(self, table: Table, named: Sequence[str], taken: Collection[str]) -> list[str]:
        found = all(find_column(table, name) for name in named)
        return self._labelling.text_columns(table, named if found else (), taken)


class PlainText(Unlabelled):
    texts = 1

    def read(self, path: str, settings: FormatSettings, wanted: Sequence[str]) -> Table:
        def each_line(name: str, lines: Sequence[str]) -> Table | None:
            """Unless a column or a separator is named, no mark in a .txt file makes it a table."""
            if wanted or settings.separator or not name.endswith(".txt"):
                return None
            rows = {number: [line] for number, line in enumerate(lines, 1) if line.strip()}
            return table_of(path, ["text"], rows, "plain text, one text a line")

        return read_table(path, settings, wanted, each_line)


class TextPairs(Unlabelled):
    """Two texts that belong together."""

    texts = 2
    grouping_text = 0

    def text_columns(self, table: Table, named: Sequence[str], taken: Collection[str]) -> list[str]:
        free = [name for name in table.columns.column_names if name not in taken]
        found = [columns_called(free, keys) for keys in (_QUERIES, _PASSAGES)]
        if named:
            return super().text_columns(table, named, taken)
        obvious = all(len(names) == 1 for names in found)
        chosen = [names[0] for names in found] if obvious else super().text_columns(table, named, taken)
        for name in (name for name in free if name not in chosen):
            if name_key(name) in ("label", "score") or ticks_in(table.columns[name]):
                raise InputError(
                    f"{table.path} has labels in column {name!r}, but this task takes every row for a "
                    "matching pair. Keep only the rows that match, and name both columns with --text."
                )
        return chosen
