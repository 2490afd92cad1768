"""Reads multilabel data, from a column of lists or from a 0/1 indicator column for each class.

A stored label is a sorted JSON list of class names.
"""

import functools
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.label_names import label_key
from preprocessing.labels.base import BadLabel, ClassListReader, ParsedLabels, Rename, convert_rows
from preprocessing.reading.columns import columns_matching
from preprocessing.reading.rows import Table

_YES = {"1", "1.0", "1,0", "true", "yes", "y", "x"}
_NO = {"0", "0.0", "0,0", "false", "no", "n"}
_SEPARATORS = "|;,"
# Matches one item of a list as JSON, Python, NumPy or PostgreSQL writes it.
_ITEM = re.compile(
    r"""[\s,]*(?:("(?:[^"\\]|\\.)*")|'((?:[^'\\]|\\.)*)'|([^,"'\[\]{}:]+(?::[^,"'\[\]{}]+)?))[\s,]*"""
)
_NUMBERS = re.compile(r"[\d.\s]+")


class MultilabelReader(ClassListReader):
    max_label_columns = None

    def label_columns(self, table: Table, excluded: Collection[str]) -> list[str]:
        available = [name for name in table.columns.column_names if name not in excluded]
        indicators = [name for name in available if is_indicator_column(table.columns[name])]
        for name in columns_matching(available, {"label", "labels", "tags"}):
            if name not in indicators:
                return [name]
        # If a blank cell means no, a class that has no rows in this file leaves a completely blank column.
        if indicators and not any(_distinct_cells(table.columns[name]) & _NO for name in indicators):
            blank = [name for name in available if _distinct_cells(table.columns[name]) == {""}]
            indicators = [name for name in available if name in indicators or name in blank]
        return indicators if len(indicators) > 1 else super().label_columns(table, excluded)

    def read_labels(self, table: Table, texts: Sequence[str], columns: Sequence[str]) -> ParsedLabels:
        cells = [table.columns[name] for name in columns]
        if len(columns) > 1:
            return _from_indicators(columns, cells)
        return _from_lists(table.path, columns[0], cells[0])

    def class_names(self, label: str) -> list[str]:
        return list(json.loads(label))

    def rename_label(self, label: str, rename: Rename) -> str:
        return _stored_label(filter(None, map(rename, self.class_names(label))))

    def count_classes(self, labels: pa.ChunkedArray, columns: Sequence[str] = ()) -> dict[str, int]:
        """Returns how often each class occurs. A column with no yes is still a class, with a count of 0."""
        counts = super().count_classes(labels)
        known = set(map(label_key, counts))
        return counts | {name: 0 for name in columns if len(columns) > 1 and label_key(name) not in known}


def _stored_label(names: Iterable[str]) -> str:
    return json.dumps(sorted({name.strip() for name in names} - {""}), ensure_ascii=False)


def _distinct_cells(column: pa.ChunkedArray) -> set[str]:
    return {value.strip().lower() for value in pc.unique(column).to_pylist()}


def is_indicator_column(column: pa.ChunkedArray) -> bool:
    """Returns whether over 90% of the non-blank cells are yes or no. Rows with other values are skipped."""
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    yes_or_no: int = pc.sum(pc.is_in(cells, pa.array([*_YES, *_NO]))).as_py()
    blanks: int = pc.sum(pc.is_in(cells, pa.array([""]))).as_py()
    return yes_or_no > 0.9 * (len(column) - blanks)


def _from_indicators(names: Sequence[str], columns: Sequence[pa.ChunkedArray]) -> ParsedLabels:
    # In a column that writes "no" explicitly, a blank cell is a missing label.
    no_values_by_column = [_NO if _distinct_cells(column) & _NO else {""} for column in columns]

    @functools.cache
    def convert(*cells: str) -> str:
        values = [unicodedata.normalize("NFKC", cell).strip().lower() for cell in cells]
        for name, value, no_values in zip(names, values, no_values_by_column, strict=True):
            if value not in _YES and value not in no_values:
                raise BadLabel(f"neither 0 nor 1 in column {name!r}")
        return _stored_label(name for name, value in zip(names, values, strict=True) if value in _YES)

    return convert_rows(convert, *columns)


def _from_lists(path: str, name: str, column: pa.ChunkedArray) -> ParsedLabels:
    values = _distinct_cells(column)
    # If any cell is in brackets, a cell without them is a single class. Otherwise all use one separator.
    bracketed = any(value.startswith(("[", "{")) for value in values)
    separator = next((mark for mark in _SEPARATORS if any(mark in value for value in values)), None)

    @functools.cache
    def parse_list(cell: str) -> list[str]:
        if not cell.startswith(("[", "{")):
            return cell.split(separator) if separator and not bracketed else [cell]
        matches = list(_ITEM.finditer(cell, 1, len(cell) - 1))
        matched_text = "".join(match[0] for match in matches)
        if not cell.endswith(("]", "}")) or matched_text.strip() != cell[1:-1].strip():
            raise BadLabel(f"no list of labels in column {name!r}")
        if _NUMBERS.fullmatch(cell[1:-1]):
            return cell[1:-1].split()
        try:
            return [json.loads(match[1]) if match[1] else match[2] or match[3] or "" for match in matches]
        except ValueError:
            raise BadLabel(f"no list of labels in column {name!r}") from None

    vector_sizes = set()  # The length of each list of only 0s and 1s, and 0 for any other list.

    def convert(cell: str) -> str:
        names = parse_list(cell.strip())
        is_vector = all(item.strip().lower().rstrip(".") in _YES | _NO for item in names)
        vector_sizes.add(len(names) if is_vector else 0)
        return _stored_label(names)

    result = convert_rows(convert, column)
    if len(vector_sizes) == 1 and min(vector_sizes) > 1:
        raise InputError(
            f"{path}: column {name!r} holds rows of 0 and 1 (multi-hot vectors), which do not name their "
            "labels. Use a separate column for each label, or list the labels by name."
        )
    return result
