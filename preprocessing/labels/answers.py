"""Answers inside a context, from SQuAD's JSON or a table.

A stored label is a JSON list of `[start, text]`, counting characters. It is empty where there is no answer.
"""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.labels.base import BadLabel, Faults, LabelReader, row_by_row
from preprocessing.reading.columns import columns_called, describe_columns, find_column
from preprocessing.reading.records import cell_text
from preprocessing.reading.rows import Table, table_of
from preprocessing.reading.tables import read_table
from preprocessing.settings import FormatSettings


class Answers(LabelReader):
    texts = 2
    has_offsets = True
    grouping_text = 1

    def read(self, path: str, settings: FormatSettings, wanted: Sequence[str]) -> Table:
        return read_table(path, settings, wanted, functools.partial(_read_squad, path))

    def text_columns(self, table: Table, named: Sequence[str], taken: Collection[str]) -> list[str]:
        names = table.columns.column_names
        found = [*columns_called(names, {"question"}), *columns_called(names, {"context", "passage"})]
        if not named and len(found) != 2:
            raise InputError(
                f"{table.path}: name the question and then the context, with --text twice. "
                + describe_columns(table)
            )
        return super().text_columns(table, named or found, taken)

    def label_columns(self, table: Table, taken: Collection[str]) -> list[str]:
        called = columns_called(
            table.columns.column_names, {"answers", "answer", "answer text", "answers.text"}
        )
        return called if len(called) == 1 else super().label_columns(table, taken)

    def labels(self, table: Table, texts: Sequence[str], columns: Sequence[str]) -> tuple[Any, Faults]:
        beside = find_column(table, "answers.answer_start") or find_column(table, "answer_start")
        starts = table.columns[beside] if beside else pa.repeat("", table.columns.num_rows)
        return row_by_row(_located, table.columns[texts[1]], table.columns[columns[0]], starts)

    def statistics(self, labels: pa.ChunkedArray) -> dict[str, Any]:
        return {"may_abstain": pc.any(pc.equal(labels, "[]")).as_py()}


def _read_squad(path: str, name: str, lines: Sequence[str]) -> Table | None:
    if not any('"paragraphs"' in line for line in lines[:20]):
        return None
    try:
        rows = [
            [
                question.get("id"),
                article.get("title"),
                question["question"],
                paragraph["context"],
                question.get("answers"),
            ]
            for article in json.loads("\n".join(lines), strict=False)["data"]
            for paragraph in article["paragraphs"]
            for question in paragraph["qas"]
        ]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(
            f"{path} looks like SQuAD's JSON, but {cause}. Correct it, or export it again."
        ) from error
    cells = {number: [*map(cell_text, row[:-1]), json.dumps(row[-1])] for number, row in enumerate(rows, 1)}
    return table_of(
        path, ["id", "title", "question", "context", "answers"], cells, "SQuAD, lines count questions"
    )


def _listed(cell: str) -> list[Any]:
    """A cell that holds JSON, or else one plain value."""
    try:
        value = json.loads(cell) if cell.startswith(("[{", '["', "[]", '{"')) else cell
    except (ValueError, RecursionError):
        value = cell
    return value if isinstance(value, list) else [value] if cell.strip() else []


def _located(context: str, cell: str, starts: str) -> str:
    if cell == "null":
        raise BadLabel("it has no list of answers")
    first_start = starts.strip('[] "').split(",")[0].strip('" ').removesuffix(".0")
    answers = []
    for item in _listed(cell):
        text, start = (
            (item.get("text"), item.get("answer_start")) if isinstance(item, dict) else (item, first_start)
        )
        text, start = cell_text(text).strip(), int(str(start)) if str(start).isdecimal() else -1
        places = [match.start() for match in re.finditer(f"(?={re.escape(text)})", context)] if text else []
        if places:
            answers.append([_likeliest(context, places, len(text), start), text])
        elif not answers:
            raise BadLabel("its answer is not in its context")
    return json.dumps(answers)


def _likeliest(context: str, places: Sequence[int], length: int, start: int) -> int:
    """The given place, or else the nearest that cuts no word: an offset may be a little off, or absent."""

    def cuts_word(edge: int) -> bool:
        return edge > 0 and context[edge - 1].isalnum() and context[edge : edge + 1].isalnum()

    return min(
        places, key=lambda one: (one != start, cuts_word(one) or cuts_word(one + length), abs(one - start))
    )
