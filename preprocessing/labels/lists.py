"""Any number of classes for each row, stored as a JSON list."""

from __future__ import annotations

import functools
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.label_names import label_key
from preprocessing.labels.base import BadLabel, Faults, MultipleClasses, Rename, row_by_row
from preprocessing.reading.columns import columns_called
from preprocessing.reading.rows import Table

_YES = {"1", "1.0", "1,0", "true", "yes", "y", "x"}
_NO = {"0", "0.0", "0,0", "false", "no", "n"}
_SEPARATORS = "|;,"
# Lists as JSON, Python, NumPy and PostgreSQL write them.
_ITEM = re.compile(
    r"""[\s,]*(?:("(?:[^"\\]|\\.)*")|'((?:[^'\\]|\\.)*)'|([^,"'\[\]{}:]+(?::[^,"'\[\]{}]+)?))[\s,]*"""
)
_NUMBERS = re.compile(r"[\d.\s]+")


class LabelLists(MultipleClasses):
    most_label_columns = None

    def label_columns(self, table: Table, taken: Collection[str]) -> list[str]:
        free = [name for name in table.columns.column_names if name not in taken]
        ticked = [name for name in free if ticks_in(table.columns[name])]
        if called := [
            name for name in columns_called(free, {"label", "labels", "tags"}) if name not in ticked
        ]:
            return called[:1]
        # Where a blank means no, a label that nobody ticked this week leaves a wholly blank column.
        if ticked and not any(_values(table.columns[name]) & _NO for name in ticked):
            ticked = [name for name in free if name in ticked or _values(table.columns[name]) == {""}]
        return ticked if len(ticked) > 1 else super().label_columns(table, taken)

    def labels(self, table: Table, texts: Sequence[str], columns: Sequence[str]) -> tuple[Any, Faults]:
        cells = [table.columns[name] for name in columns]
        return (
            _from_ticks(columns, cells) if len(columns) > 1 else _from_lists(table.path, columns[0], cells[0])
        )

    def names(self, label: str) -> list[str]:
        return json.loads(label)

    def renamed(self, label: str, rename: Rename) -> str:
        return _stored(filter(None, map(rename, self.names(label))))

    def count(self, labels: pa.ChunkedArray, columns: Sequence[str] = ()) -> dict[str, int]:
        """A column in which nothing is ticked is a label all the same."""
        counts = super().count(labels)
        known = set(map(label_key, counts))
        return counts | {name: 0 for name in columns if len(columns) > 1 and label_key(name) not in known}


def _stored(names: Iterable[str]) -> str:
    return json.dumps(sorted({name.strip() for name in names} - {""}), ensure_ascii=False)


def _values(column: pa.ChunkedArray) -> set[str]:
    return {value.strip().lower() for value in pc.unique(column).to_pylist()}


def ticks_in(column: pa.ChunkedArray) -> bool:
    """Whether it is a column of yes and no. A few bad cells must not hide that; their rows are skipped."""
    cells = pc.utf8_lower(pc.utf8_trim_whitespace(column))
    ticks, blanks = (pc.sum(pc.is_in(cells, pa.array(values))).as_py() for values in ([*_YES, *_NO], [""]))
    return ticks > 0.9 * (len(column) - blanks)


def _from_ticks(names: Sequence[str], columns: Sequence[pa.ChunkedArray]) -> tuple[pa.Array, Faults]:
    # Where "no" is written out, a blank cell was not judged.
    noes = [_NO if _values(column) & _NO else {""} for column in columns]

    @functools.cache
    def convert(*cells: str) -> str:
        values = [unicodedata.normalize("NFKC", cell).strip().lower() for cell in cells]
        for name, value, no in zip(names, values, noes, strict=True):
            if value not in _YES and value not in no:
                raise BadLabel(f"neither 0 nor 1 in column {name!r}")
        return _stored(name for name, value in zip(names, values, strict=True) if value in _YES)

    return row_by_row(convert, *columns)


def _from_lists(path: str, name: str, column: pa.ChunkedArray) -> tuple[pa.Array, Faults]:
    values = _values(column)
    # Beside lists in brackets, a bare cell is one label. Otherwise the file has one separator.
    bracketed = any(value.startswith(("[", "{")) for value in values)
    separator = next((mark for mark in _SEPARATORS if any(mark in value for value in values)), None)

    @functools.cache
    def items(cell: str) -> list[str]:
        if not cell.startswith(("[", "{")):
            return cell.split(separator) if separator and not bracketed else [cell]
        found = list(_ITEM.finditer(cell, 1, len(cell) - 1))
        if not cell.endswith(("]", "}")) or "".join(one[0] for one in found).strip() != cell[1:-1].strip():
            raise BadLabel(f"no list of labels in column {name!r}")
        if _NUMBERS.fullmatch(cell[1:-1]):
            return cell[1:-1].split()
        try:
            return [json.loads(one[1]) if one[1] else one[2] or one[3] or "" for one in found]
        except ValueError:
            raise BadLabel(f"no list of labels in column {name!r}") from None

    sizes = set()

    def convert(cell: str) -> str:
        own = items(cell.strip())
        sizes.add(len(own) if all(item.strip().lower().rstrip(".") in _YES | _NO for item in own) else 0)
        return _stored(own)

    result = row_by_row(convert, column)
    if len(sizes) == 1 and min(sizes) > 1:
        raise InputError(
            f"{path}: column {name!r} holds rows of 0 and 1, which do not say what their labels are called. "
            "Give each label a column of its own, or list the labels' names."
        )
    return result
