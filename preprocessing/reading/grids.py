"""Turns rows of cells, from a delimited file or a worksheet, into a table with named columns."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.reading.dialects import HEADER_SEARCH_ROWS
from preprocessing.reading.headers import RowSample, find_header
from preprocessing.reading.rows import (
    MAX_COLUMNS,
    SkippedRow,
    StringBuilder,
    Table,
    filter_rows,
    format_count,
)

_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 2000, 2000
# A row width counts as deliberate if at least this many rows, and this fraction of all rows, have it.
_DELIBERATE_ROWS, _DELIBERATE_FRACTION = 10, 0.05


class Grid:
    """Rows of any width (number of fields), held in Arrow. A million Python rows would take gigabytes."""

    def __init__(self, numbered_rows: Iterable[tuple[int, list[str]]]) -> None:
        # Column n holds a cell for each row that has more than n fields.
        columns: list[StringBuilder] = []
        lines, widths, trimmed_widths = array("q"), array("q"), array("q")
        for line, row in numbered_rows:
            columns += [StringBuilder() for _ in range(len(columns), min(len(row), MAX_COLUMNS))]
            for column, cell in zip(columns, row, strict=False):
                column.append(cell)
            trimmed_width = len(row)
            while trimmed_width and not row[trimmed_width - 1].strip():
                trimmed_width -= 1
            lines.append(line)
            widths.append(len(row))
            trimmed_widths.append(trimmed_width)
        self._columns = [column.finish() for column in columns]
        self.lines, self.widths = np.array(lines, np.int64), np.array(widths, np.int64)
        # Each row's width without its trailing blank fields.
        self.trimmed_widths = np.array(trimmed_widths, np.int64)

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, index: int, mask: np.ndarray) -> pa.ChunkedArray:
        """Returns field `index` of the rows that `mask` selects, with "" where a row is too short."""
        present = self.widths > index
        cells = self._columns[index] if index < len(self._columns) else pa.array([], pa.string())
        if present[mask].all():
            return filter_rows(pa.table({"": cells}), mask[present])[0]
        positions = pa.array((np.cumsum(present) - 1)[mask], mask=~present[mask])
        return pa.chunked_array([cells.take(positions).fill_null("")])

    def rows(self, indices: np.ndarray) -> list[list[str]]:
        """Returns the rows at these indices. Long cells are truncated, as header detection needs no more."""
        rows: list[list[str]] = [[] for _ in indices]
        for index, column in enumerate(self._columns):
            present = self.widths > index
            wide_enough = np.flatnonzero(present[indices])
            positions = np.searchsorted(np.flatnonzero(present), indices[wide_enough])
            for row, position in zip(wide_enough.tolist(), positions.tolist(), strict=True):
                rows[row].append(column[position].as_py()[:_SAMPLE_CHARACTERS])
        return rows


def _all_blank(strings: pa.Array | pa.ChunkedArray) -> bool:
    return bool(np.asarray(pc.or_(pc.equal(strings, ""), pc.utf8_is_space(strings)), dtype=bool).all())


def tabulate(
    path: str, grid: Grid, dialect: str, header: bool | None, requested: Sequence[str], ragged: bool = False
) -> Table:
    """Finds the header row and returns the table below it. Rows of the wrong width are listed as skipped.

    With `ragged`, a file without a header may have extra fields in a run of consecutive rows.
    """
    if not len(grid):
        raise InputError(f"{path} is empty. Export it again, or leave it out.")
    top = np.arange(len(grid))[:HEADER_SEARCH_ROWS]
    evenly_spaced = np.linspace(0, len(grid) - 1, _SAMPLE_ROWS).astype(np.int64)
    top_rows, sample = grid.rows(top), RowSample(grid.rows(np.union1d(evenly_spaced, top)))
    header_row = None if header is False else find_header(top_rows, sample, requested, bool(header))

    names = [] if header_row is None else top_rows[header_row]
    width = len(names) or sample.width
    if (widest := max(width, int(np.bincount(grid.widths).argmax()))) > MAX_COLUMNS:
        raise InputError(
            f"{path} has {widest:,} columns, and the limit is {MAX_COLUMNS:,}. Remove unused columns."
        )
    start = 0 if header_row is None else header_row + 1
    usable = _aligned_rows(grid, start, width, ragged and header_row is None)
    columns = [grid.column(index, usable) for index in range(grid.widths[usable].max(initial=width))]

    reasons = {
        row: f"{format_count(grid.widths[row], 'field')} where the table has {width}"
        for row in np.flatnonzero(~usable).tolist()
        if row >= start
    }
    notes = []
    if header_row is not None:
        data_above = [row for row in range(header_row) if sample.looks_like_data(top_rows[row])]
        reasons |= dict.fromkeys(data_above, "above the header")
        if (repeats := _repeated_headers(names, columns)).any():
            reasons |= dict.fromkeys(np.flatnonzero(usable)[repeats], "repeats the header")
            columns = [column.filter(pa.array(~repeats)) for column in columns]
        if header_row:
            notes.append(f"{path}: the header is in line {grid.lines[header_row]}; lines above are ignored.")
    usable[list(reasons)] = False

    # Trailing separators leave unnamed, blank columns.
    while len(columns) > 1 and not "".join(names[len(columns) - 1 :]).strip() and _all_blank(columns[-1]):
        columns.pop()
    if len(columns) > width:
        notes.append(f"{path}: some rows have more than {width} fields, which are read as extra columns.")
    return Table(
        path=path,
        columns=named_table(names, columns),
        lines=grid.lines[usable],
        dialect=f"{dialect}, {'no header' if header_row is None else 'header'}",
        skipped=[SkippedRow(path, int(grid.lines[row]), reasons[row]) for row in sorted(reasons)],
        notes=notes,
    )


def named_table(header: Sequence[str], columns: Sequence[pa.Array | pa.ChunkedArray]) -> pa.Table:
    """Returns a table with unique names. An unnamed second column is "2", and a duplicate "label (2)"."""
    stripped = [header[index].strip() if index < len(header) else "" for index in range(len(columns))]
    names = [name or str(number) for number, name in enumerate(stripped, 1)]
    occurrences = Counter(names)
    names = [name if occurrences[name] == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]
    return pa.table(columns, names=names)


def _aligned_rows(grid: Grid, start: int, width: int, ragged: bool) -> np.ndarray:
    """Returns a mask of the rows, from `start` on, whose cells can be trusted to be in the right columns."""
    is_data = np.arange(len(grid.widths)) >= start
    exact: np.ndarray = is_data & (grid.widths == width)
    if exact[start:].all():
        return exact
    rows_by_width = np.bincount(grid.widths[is_data], minlength=grid.widths.max() + 1)
    frequency = rows_by_width[grid.widths]
    most_common = frequency == rows_by_width.max()
    deliberate = most_common | (frequency >= max(_DELIBERATE_ROWS, _DELIBERATE_FRACTION * is_data.sum()))

    # Trailing empty cells are often omitted, but a row with a single field is part of a broken row.
    shorter = deliberate & (grid.widths > 1) & (grid.widths < width)
    # Extra blank fields are not always harmless. Under `text,label,note` with optional notes, the row
    # `yes, please,order,` has an unquoted comma in its text.
    last_is_required = bool((grid.trimmed_widths[exact] == width).all())
    padded = (grid.widths > width) & (grid.trimmed_widths <= width) & (most_common | last_is_required)
    # Tabs inside texts widen scattered rows. A run of wider rows comes from a source with more columns.
    run_starts = np.flatnonzero(np.diff(grid.widths, prepend=-1, append=-1))
    run_widths = grid.widths[run_starts[:-1][np.diff(run_starts) >= _DELIBERATE_ROWS]]
    extended = ragged & (grid.widths > width) & np.isin(grid.widths, run_widths)
    return np.asarray(is_data & (exact | shorter | padded | extended))


def _repeated_headers(names: Sequence[str], columns: Sequence[pa.Array]) -> np.ndarray:
    """Returns a mask of the rows that repeat the header, as happens when files are concatenated."""
    # With only one column, a cell that equals the header could just as well be a text.
    same = np.full(len(columns[0]), len(names) > 1)
    for name, column in zip(names, columns, strict=False):
        # Each concatenated file may start with a byte-order mark, which makes its opening quote literal.
        spellings = pa.array([name, f"\ufeff{name}", f'\ufeff"{name}"'])
        same &= np.asarray(pc.is_in(column, value_set=spellings), dtype=bool)
    return same
