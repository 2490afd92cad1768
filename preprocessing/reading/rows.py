"""What every reader gives back."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

# Sparse rows are filled out to whole columns, so without a limit a small file could take all memory.
MAX_COLUMNS = 5000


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
