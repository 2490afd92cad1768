"""Reads CSV, TSV and plain lines of text."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.reading.dialects import Dialect, choose_dialect
from preprocessing.reading.grids import Grid, tabulate
from preprocessing.reading.rows import Table, format_count, format_list
from preprocessing.settings import FormatSettings

_MAX_MEAN_LABEL_BYTES = 1000


def read_delimited(
    path: str, lines: Sequence[str], settings: FormatSettings, requested: Sequence[str], plain_text: bool
) -> Table:
    dialect = choose_dialect(lines, settings, requested, plain_text)
    last_lines: dict[int, int] = {}  # From the first line to the last, for rows that span several lines.
    stray_quotes: set[int] = set()

    def numbered_rows() -> Iterator[tuple[int, list[str]]]:
        for fields, first_line, last_line, stray_quote in dialect.records(lines):
            if last_line > first_line:
                last_lines[first_line] = last_line
            if stray_quote:
                stray_quotes.add(first_line)
            yield first_line, fields

    grid = Grid(numbered_rows())
    table = tabulate(path, grid, str(dialect), settings.header, requested, ragged=dialect.separator == "\t")

    def with_quote_details(line: int, reason: str) -> str:
        if line in stray_quotes:
            return f"a quote is not closed properly, which leaves {reason}"
        return f"{reason}; its quotes end in line {last_lines[line]}" if line in last_lines else reason

    notes = list(table.notes)
    if kept_lines := sorted(stray_quotes - {row.line for row in table.skipped}):
        notes.append(f"{path}: a stray quote was kept as text in line {format_list(kept_lines)}.")
    if last_lines and settings.quoting is None:
        notes += _check_quoted_lines(table, lines, last_lines, dialect)
    skipped = [replace(row, reason=with_quote_details(row.line, row.reason)) for row in table.skipped]
    advice = " A text that contains the separator must be in quotes." if skipped else ""
    advice += " If the file was misread, use --set separator=, --set quoting= or --set header=."
    return replace(table, skipped=skipped, notes=notes, advice=advice)


def _check_quoted_lines(
    table: Table, lines: Sequence[str], last_lines: dict[int, int], dialect: Dialect
) -> list[str]:
    """Raises if two stray quotes pair up and hide the rows between them. Returns notes on unclear cases.

    This is valid CSV with one row, but a real text would not have a label on each of its lines:

        "great value,positive
        broke in a week,negative
        fits my 27",positive
    """
    labels = {}  # By column index, the values of each column that could hold labels.
    for index, column in enumerate(table.columns.columns):
        is_short = column.nbytes <= _MAX_MEAN_LABEL_BYTES * len(column)
        if is_short and len(values := pc.unique(column)) <= len(column) / 2:
            labels[index] = {value.strip() for value in values.to_pylist()} - {""}
    labels = {index: values for index, values in labels.items() if values}
    width = table.columns.num_columns

    unclear = []
    for first, last in last_lines.items():
        quoted = [line for line in lines[first - 1 : last] if line.strip()]
        rows = [
            dialect.split_literally(line) for line in quoted if line.count(dialect.separator) + 1 >= width
        ]
        labelled = sum(any(row[index].strip('" ') in labels[index] for index in labels) for row in rows)
        if labelled >= max(2, len(quoted) / 2):
            raise InputError(
                f"{table.path}, line {first}: a quote opens here and closes in line {last}, but the lines "
                f"between look like separate rows: {lines[first - 1][:80]!r}. Remove the stray quote, or "
                f"add --set quoting={dialect.quoting} if they really are one text."
            )
        if not labels and len(rows) == len(quoted):
            unclear.append(first)
    if not unclear:
        return []
    return [
        f"{table.path}: quoted text spans several lines in {format_count(len(unclear), 'row')}, starting in "
        f"line {format_list(unclear)}. If each line is a separate row, add --set quoting=none."
    ]
