"""Which columns hold the text, the label and the group."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.reading.names import LABEL_NAMES, PAIR_NAMES, TEXT_NAMES, name_key
from preprocessing.reading.rows import Table, counted

# Two words, or a run of a script that is written without spaces (Thai, kana, Han).
_PROSE = re.compile(r"[^\W\d_]\W*\s\W*[^\W\d_]|[\u0e00-\u0eff\u3040-\u30ff\u4e00-\u9fff]{5}")
_SAMPLE_ROWS, _SAMPLE_CHARACTERS = 500, 10_000


def text_columns(
    table: Table, named: Sequence[str], count: int | None, taken: Collection[str] = ()
) -> list[str]:
    """The text columns. With no `count` they are a pair only if the user or the header says so.

    `taken` are columns that have another use.
    """
    if named:
        if count not in (None, len(named)):
            raise InputError(
                f"The task or model takes {counted(count or 0, 'text')}, but --text names {len(named)}. "
                "Give it once for each."
            )
        return [named_column(table, name, "--text") for name in named]

    free = [name for name in table.columns.column_names if name not in taken]
    if count != 1:
        by_key = {name_key(name): name for name in free}
        for pair in PAIR_NAMES:
            if all(key in by_key for key in pair):
                return [by_key[key] for key in pair]
    count = count or 1
    prose = _prose_columns(table, free)
    for candidates in (
        columns_called(free, {"text"}),
        columns_called(prose or free, TEXT_NAMES),
        prose,
        free,
    ):
        if len(candidates) == count:
            return candidates
    wanted = "the text column with --text" if count == 1 else "both text columns, with --text twice"
    raise InputError(f"{table.path}: name {wanted}. {describe_columns(table)}")


def label_column(table: Table, taken: Collection[str], guess: bool = True) -> str:
    """The label column, where it is obvious. With `guess`, the one whose values repeat is."""
    free = [name for name in table.columns.column_names if name not in taken]
    if not free:
        raise InputError(f"{table.path} has no column left for the label. {describe_columns(table)}")
    repeating = [name for name in free if 1 < distinct_values(table, name) <= table.columns.num_rows / 2]
    for candidates in (
        columns_called(free, {"label"}),
        columns_called(free, LABEL_NAMES),
        repeating * guess,
        free,
    ):
        if len(candidates) == 1:
            return candidates[0]
    raise InputError(f"{table.path}: name the label column with --label. {describe_columns(table)}")


def find_column(table: Table, given: str) -> str | None:
    """The column with this name, or else with this number."""
    names = table.columns.column_names
    matches = [given] if given in names else columns_called(names, {name_key(given)})
    if len(matches) == 1:
        return matches[0]
    if given.strip().isdecimal() and 1 <= int(given) <= len(names):
        return names[int(given) - 1]
    return None


def named_column(table: Table, given: str, option: str) -> str:
    name = find_column(table, given)
    if name is None:
        raise InputError(f"{table.path} has no column {given!r} for {option}. {describe_columns(table)}")
    return name


def distinct_values(table: Table, name: str) -> int:
    return pc.count_distinct(table.columns[name]).as_py()


def describe_columns(table: Table) -> str:
    shown = table.columns.column_names[:40]
    columns = ", ".join(f"{name!r} (as in {table.columns[name][0].as_py()[:30]!r})" for name in shown)
    more = ", and more" if len(shown) < table.columns.num_columns else ""
    return f"Read as {table.dialect}, its columns are {columns}{more}.{table.advice}"


def columns_called(names: Sequence[str], keys: Collection[str]) -> list[str]:
    return [name for name in names if name_key(name) in keys]


def _prose_columns(table: Table, names: Sequence[str]) -> list[str]:
    rows = table.columns.num_rows
    sample = range(0, rows, max(1, rows // _SAMPLE_ROWS))
    variety = {}
    for name in names:
        values = [table.columns[name][row].as_py()[:_SAMPLE_CHARACTERS] for row in sample]
        if sum(_PROSE.search(value) is not None for value in values) > len(values) / 2:
            variety[name] = len(set(values))
    # Labels may have several words too, but they repeat.
    return [name for name, count in variety.items() if count > max(variety.values()) / 2]
