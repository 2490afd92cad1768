"""CSV, TSV and plain lines of text."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.reading.dialects import Dialect, choose_dialect
from preprocessing.reading.grids import Grid, tabulate
from preprocessing.reading.rows import Table, counted, listed
from preprocessing.settings import FormatSettings

_LONGEST_LABEL = 1000


def read_delimited(
    path: str, lines: Sequence[str], settings: FormatSettings, wanted: Sequence[str], plain_text: bool
) -> Table:
    dialect = choose_dialect(lines, settings, wanted, plain_text)
    last_lines: dict[int, int] = {}
    stray_quotes: set[int] = set()

    def numbered_rows() -> Iterator[tuple[int, list[str]]]:
        for fields, first_line, last_line, stray_quote in dialect.records(lines):
            if last_line > first_line:
                last_lines[first_line] = last_line
            if stray_quote:
                stray_quotes.add(first_line)
            yield first_line, fields

    grid = Grid(numbered_rows())
    table = tabulate(path, grid, str(dialect), settings.header, wanted, ragged=dialect.separator == "\t")

    def explain(line: int, reason: str) -> str:
        if line in stray_quotes:
            return f"a quote is not closed properly, which leaves {reason}"
        return f"{reason}, in quotes up to line {last_lines[line]}" if line in last_lines else reason

    notes = list(table.notes)
    if kept := sorted(stray_quotes - {row.line for row in table.skipped}):
        notes.append(f"{path}: a stray quote was kept as text in line {listed(kept)}.")
    if last_lines and settings.quoting is None:
        notes += _check_quoted_lines(table, lines, last_lines, dialect)
    skipped = [replace(row, reason=explain(row.line, row.reason)) for row in table.skipped]
    advice = " A text that holds the separator needs quotes." if skipped else ""
    advice += " If the file was misread, use --set separator=, --set quoting= or --set header=."
    return replace(table, skipped=skipped, notes=notes, advice=advice)


def _check_quoted_lines(
    table: Table, lines: Sequence[str], last_lines: dict[int, int], dialect: Dialect
) -> list[str]:
    """Stop where two stray quotes happen to pair up, so that valid CSV hides the rows between them:

        "great value,positive
        broke in a week,negative
        fits my 27",positive

    The lines of a real text do not each have a label in the label's place.
    """
    labels = {}
    for index, column in enumerate(table.columns.columns):
        if column.nbytes > _LONGEST_LABEL * len(column):
            continue
        values = pc.unique(column)
        if len(values) <= len(column) / 2:
            labels[index] = {value.strip() for value in values.to_pylist()} - {""}
    labels = {index: values for index, values in labels.items() if values}
    width = table.columns.num_columns

    doubtful = []
    for first, last in last_lines.items():
        inside = [line for line in lines[first - 1 : last] if line.strip()]
        rows = [
            dialect.split_literally(line) for line in inside if line.count(dialect.separator) + 1 >= width
        ]
        labelled = sum(any(row[index].strip('" ') in labels[index] for index in labels) for row in rows)
        if labelled >= max(2, len(inside) / 2):
            raise InputError(
                f"{table.path}, line {first}: a quote opens here and closes in line {last}, but the lines "
                f"between look like rows of their own: {lines[first - 1][:80]!r}. Remove the stray quote, or "
                f"add --set quoting={dialect.quoting} if they really are one text."
            )
        if not labels and len(rows) == len(inside):
            doubtful.append(first)
    if not doubtful:
        return []
    return [
        f"{table.path}: quotes join several lines in {counted(len(doubtful), 'row')}, from line "
        f"{listed(doubtful)}. If each line is a row, add --set quoting=none."
    ]
