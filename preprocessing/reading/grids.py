"""From rows of cells, as in a delimited file or a worksheet, to named columns."""

from __future__ import annotations

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.reading.dialects import TOP_ROWS
from preprocessing.reading.headers import Body, find_header
from preprocessing.reading.rows import MAX_COLUMNS, Skipped, StringBuilder, Table, counted, filter_rows

_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 2000, 2000
# A number of fields is a habit of the file, and no accident, from this many rows and this share of them.
_HABIT_ROWS = 10
_HABIT_SHARE = 0.05


class Grid:
    """Rows of any length, kept in Arrow: as Python objects a million of them would take gigabytes."""

    def __init__(self, numbered_rows: Iterable[tuple[int, list[str]]]) -> None:
        # Column n holds a cell for each row that has more than n fields.
        columns: list[StringBuilder] = []
        lines, widths, filled_widths = array("q"), array("q"), array("q")
        for line, row in numbered_rows:
            columns += [StringBuilder() for _ in range(len(columns), min(len(row), MAX_COLUMNS))]
            for column, cell in zip(columns, row, strict=False):
                column.append(cell)
            filled = len(row)
            while filled and not row[filled - 1].strip():
                filled -= 1
            lines.append(line)
            widths.append(len(row))
            filled_widths.append(filled)
        self._columns = [column.finish() for column in columns]
        self.lines, self.widths = np.array(lines, np.int64), np.array(widths, np.int64)
        # Each row's number of fields, without the blank ones at its end.
        self.filled_widths = np.array(filled_widths, np.int64)

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, index: int, rows: np.ndarray) -> pa.ChunkedArray:
        """Returns one field of the rows that the mask `rows` selects, and "" where a row lacks it."""
        present = self.widths > index
        cells = self._columns[index] if index < len(self._columns) else pa.array([], pa.string())
        if present[rows].all():
            return filter_rows(pa.table({"": cells}), rows[present])[0]
        positions = pa.array((np.cumsum(present) - 1)[rows], mask=~present[rows])
        return pa.chunked_array([cells.take(positions).fill_null("")])

    def rows(self, numbers: np.ndarray) -> list[list[str]]:
        """Returns rows for finding the header, to which the start of a long cell is enough."""
        rows: list[list[str]] = [[] for _ in numbers]
        for index, column in enumerate(self._columns):
            present = self.widths > index
            wanted = np.flatnonzero(present[numbers])
            positions = np.searchsorted(np.flatnonzero(present), numbers[wanted])
            for row, position in zip(wanted.tolist(), positions.tolist(), strict=True):
                rows[row].append(column[position].as_py()[:_SAMPLE_CHARACTERS])
        return rows

    def sample(self) -> list[list[str]]:
        spread = np.linspace(0, len(self) - 1, _SAMPLE_ROWS).astype(np.int64)
        return self.rows(np.union1d(spread, np.arange(len(self))[:TOP_ROWS]))


def is_blank(strings: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return np.asarray(pc.or_(pc.equal(strings, ""), pc.utf8_is_space(strings)), dtype=bool)


def tabulate(
    path: str, grid: Grid, dialect: str, header: bool | None, wanted: Sequence[str], ragged: bool = False
) -> Table:
    """With `ragged`, a file with no header may have further fields in a run of its rows."""
    if not len(grid):
        raise InputError(f"{path} is empty. Export it again, or leave it out.")
    top = grid.rows(np.arange(len(grid))[:TOP_ROWS])
    body = Body(grid.sample())
    position = None if header is False else find_header(top, body, wanted, required=bool(header))

    names = [] if position is None else top[position]
    width = len(names) or body.width
    if (widest := max(width, int(np.bincount(grid.widths).argmax()))) > MAX_COLUMNS:
        raise InputError(
            f"{path} has {widest:,} columns, and the limit is {MAX_COLUMNS:,}. Remove unused ones."
        )
    start = 0 if position is None else position + 1
    fits = _fitting_rows(grid, start, width, ragged and position is None)
    columns = [grid.column(index, fits) for index in range(grid.widths[fits].max(initial=width))]

    reasons = {
        row: f"{counted(grid.widths[row], 'field')} where the table has {width}"
        for row in np.flatnonzero(~fits).tolist()
        if row >= start
    }
    notes = []
    if position is not None:
        reasons |= {row: "above the header" for row in range(position) if body.holds(top[row])}
        if (repeats := _repeats(names, columns)).any():
            reasons |= dict.fromkeys(np.flatnonzero(fits)[repeats], "repeats the header")
            columns = [column.filter(pa.array(~repeats)) for column in columns]
        if position:
            notes.append(f"{path}: the header is in line {grid.lines[position]}; what is above is not used.")
    fits[list(reasons)] = False

    while len(columns) > 1 and not "".join(names[len(columns) - 1 :]).strip() and is_blank(columns[-1]).all():
        columns.pop()
    if len(columns) > width:
        notes.append(f"{path}: some rows have more than {width} fields; the rest are further columns.")
    return Table(
        path=path,
        columns=pa.table(columns, names=column_names(names, len(columns))),
        lines=grid.lines[fits],
        dialect=f"{dialect}, {'no header' if position is None else 'header'}",
        has_header=position is not None,
        skipped=[Skipped(path, int(grid.lines[row]), reasons[row]) for row in sorted(reasons)],
        notes=notes,
    )


def column_names(header: Sequence[str], count: int) -> list[str]:
    """Distinct names: a column's number stands in for a missing name, and follows a shared one."""
    given = [header[index].strip() if index < len(header) else "" for index in range(count)]
    names = [name or str(number) for number, name in enumerate(given, 1)]
    uses = Counter(names)
    return [name if uses[name] == 1 else f"{name} ({number})" for number, name in enumerate(names, 1)]


def _fitting_rows(grid: Grid, start: int, width: int, ragged: bool) -> np.ndarray:
    """The rows whose cells can be trusted to lie in the right columns."""
    below = np.arange(len(grid.widths)) >= start
    exact = below & (grid.widths == width)
    if exact[start:].all():
        return exact
    rows_by_width = np.bincount(grid.widths[below], minlength=grid.widths.max() + 1)
    rows_alike = rows_by_width[grid.widths]
    usual = rows_alike == rows_by_width.max()
    habit = usual | (rows_alike >= max(_HABIT_ROWS, _HABIT_SHARE * below.sum()))
    filled = grid.filled_widths

    # People leave out empty cells at the end of a row, but a lone field is a piece of a broken one.
    shorter = habit & (grid.widths > 1) & (grid.widths < width)
    # Under `text,label,note`, the row `yes, please,order,` has a comma too many, though it ends in a blank.
    last_is_required = bool((filled[exact] == width).all())
    padded = (grid.widths > width) & (filled <= width) & (usual | last_is_required)
    # Tabs inside texts widen scattered rows. A run of wider rows was joined on from a fuller source.
    edges = np.flatnonzero(np.diff(grid.widths, prepend=-1, append=-1))
    run_widths = grid.widths[edges[:-1][np.diff(edges) >= _HABIT_ROWS]]
    extended = ragged & (grid.widths > width) & np.isin(grid.widths, run_widths)
    return below & (exact | shorter | padded | extended)


def _repeats(names: Sequence[str], columns: Sequence[pa.Array]) -> np.ndarray:
    # In a single column the header's word is as likely to be a text.
    same = np.full(len(columns[0]), len(names) > 1)
    for name, column in zip(names, columns, strict=False):
        # Each of several joined files may bring its own byte-order mark, which hides an opening quote.
        spellings = pa.array([name, f"\ufeff{name}", f'\ufeff"{name}"'])
        same &= np.asarray(pc.is_in(column, value_set=spellings), dtype=bool)
    return same
