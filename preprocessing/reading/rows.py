"""What every reader gives back."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

# Sparse rows are filled out to whole columns, so without a limit a small file could take all memory.
MAX_COLUMNS = 5000
_LARGE_RUN_BYTES = 2**16


@dataclass(frozen=True)
class Skipped:
    file: str
    line: int
    reason: str


@dataclass(frozen=True)
class Table:
    """One file's rows as strings. An empty or missing cell is the empty string, never null."""

    path: str
    columns: pa.Table
    lines: np.ndarray
    dialect: str
    has_header: bool = True
    skipped: Sequence[Skipped] = ()
    notes: Sequence[str] = ()
    digest: str = ""
    # What to try if the rows seem wrong, for formats that can be misread.
    advice: str = ""


class StringBuilder:
    """Collects strings in Arrow's own layout, so that they are never held twice."""

    def __init__(self) -> None:
        self._bytes, self._ends = bytearray(), array("i", [0])

    def __len__(self) -> int:
        return len(self._ends) - 1

    def append(self, string: str) -> None:
        self._bytes += string.encode()
        self._ends.append(len(self._bytes))

    def pad(self, length: int) -> None:
        """Appends empty strings until there are `length` strings."""
        self._ends.extend([len(self._bytes)] * (length - len(self)))

    def finish(self) -> pa.Array:
        return pa.StringArray.from_buffers(len(self), pa.py_buffer(self._ends), pa.py_buffer(self._bytes))


def filter_rows(table: pa.Table, mask: np.ndarray) -> pa.Table:
    """Returns the selected rows. Where they lie in large runs, the result shares the table's memory."""
    runs = np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
    if 0 < len(runs) < table.nbytes / _LARGE_RUN_BYTES:
        return pa.concat_tables([table[start:stop] for start, stop in runs.tolist()])
    return table.filter(pa.array(mask))


def table_of(
    path: str,
    names: Sequence[str],
    rows: Mapping[int, Sequence[str]],
    dialect: str,
    skipped: Sequence[Skipped] = (),
) -> Table:
    """`rows` are by line."""
    columns = [pa.array([row[index] for row in rows.values()], pa.string()) for index in range(len(names))]
    return Table(
        path, pa.table(columns, names=names), np.array(list(rows), np.int64), dialect, skipped=skipped
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")


def listed(values: Sequence[Any], most: int = 5) -> str:
    shown = ", ".join(repr(value) for value in values[:most])
    return shown if len(values) <= most else f"{shown} and {len(values) - most:,} more"
