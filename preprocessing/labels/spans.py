"""Entities in a text, from CoNLL files or lists of spans.

A stored label is `{"spans": [[start, end, type], ...], "words": true}`, counting characters. `words` says
that the text was given as words, which now have one space between them.
"""

from __future__ import annotations

import collections
import functools
import itertools
import json
import re
from collections.abc import Collection, Sequence
from typing import Any

from preprocessing.labels.base import BadLabel, Faults, MultipleClasses, Rename, row_by_row
from preprocessing.reading.columns import columns_called
from preprocessing.reading.rows import Skipped, Table, table_of
from preprocessing.reading.tables import read_table
from preprocessing.settings import FormatSettings

type Span = tuple[int, int, str]

_TAG = re.compile(r"O|[BIESLU][-_]\S+", re.IGNORECASE)
_SAMPLE_LINES, _FEWEST_LINES = 200, 3


class Spans(MultipleClasses):
    texts = 1
    has_offsets = True

    def read(self, path: str, settings: FormatSettings, wanted: Sequence[str]) -> Table:
        return read_table(path, settings, wanted, functools.partial(_read_conll, path))

    def label_columns(self, table: Table, taken: Collection[str]) -> list[str]:
        called = columns_called(table.columns.column_names, {"spans", "entities"})
        return called if len(called) == 1 else super().label_columns(table, taken)

    def labels(self, table: Table, texts: Sequence[str], columns: Sequence[str]) -> tuple[Any, Faults]:
        return row_by_row(_checked, table.columns[texts[0]], table.columns[columns[0]])

    def names(self, label: str) -> list[str]:
        return [kind for _, _, kind in spans_in(label)]

    def renamed(self, label: str, rename: Rename) -> str:
        spans = [(start, end, name) for start, end, kind in spans_in(label) if (name := rename(kind))]
        return json.dumps(json.loads(label) | {"spans": spans})


def spans_in(label: str) -> list[Span]:
    return [(start, end, kind) for start, end, kind in json.loads(label)["spans"]]


def is_in_words(label: str) -> bool:
    return json.loads(label)["words"]


def spans_of_tags(words: Sequence[str], tags: Sequence[str]) -> list[Span]:
    """As in conlleval, I opens an entity unless it continues one, so IOB1 and BIO need not be told apart."""
    spans: list[Span] = []
    start, open_type = 0, None
    for word, tag in zip(words, tags, strict=True):
        place, kind = tag[0].upper(), tag[2:]
        if place in "IEL" and kind == open_type:
            spans[-1] = (spans[-1][0], start + len(word), kind)
        elif place != "O":
            spans.append((start, start + len(word), kind))
        start, open_type = start + len(word) + 1, kind if place in "BI" else None
    return spans


def _read_conll(path: str, name: str, lines: Sequence[str]) -> Table | None:
    """A word and its tag on each line, in the last column that has tags. A blank line ends a sentence."""
    sample = [_fields(line) for line in itertools.islice(filter(str.strip, lines), _SAMPLE_LINES)]
    tagged = collections.Counter(
        place - len(fields)
        for fields in sample
        for place, field in enumerate(fields)
        if len(fields) > 1 and _TAG.fullmatch(field)
    )
    # In a few lines of prose, words such as "O" and "U-Bahn" may line up by chance.
    least = max(len(sample) / 2, _FEWEST_LINES)
    column = max((place for place, count in tagged.items() if count > least), default=None)
    if column is None:
        return None

    def tag_last(fields: list[str]) -> list[str]:
        if len(fields) >= -column and _TAG.fullmatch(fields[column]):
            fields.append(fields.pop(column))
        return fields

    rows, skipped = {}, []
    for blank, numbered in itertools.groupby(enumerate(lines, 1), lambda pair: not pair[1].strip()):
        sentence = [] if blank else [(number, tag_last(_fields(line))) for number, line in numbered]
        sentence = [(number, fields) for number, fields in sentence if not _is_remark(fields)]
        bad = [number for number, fields in sentence if len(fields) < 2 or not _TAG.fullmatch(fields[-1])]
        if bad:
            skipped.append(
                Skipped(path, bad[0], "a sentence with a line that lacks a word or a tag like B-person")
            )
        elif sentence:
            counted = all(
                len(fields) > 2 and fields[0] == str(place) for place, (_, fields) in enumerate(sentence, 1)
            )
            words = [fields[int(counted)] for _, fields in sentence]
            spans = spans_of_tags(words, [fields[-1] for _, fields in sentence])
            rows[sentence[0][0]] = [" ".join(words), json.dumps({"spans": spans, "words": True})]
    return table_of(path, ["text", "spans"], rows, "CoNLL, a row for each sentence", skipped)


def _fields(line: str) -> list[str]:
    return [
        field.strip(" ") for field in line.split("\t" if "\t" in line.strip() else " ") if field.strip(" ")
    ]


def _is_remark(fields: Sequence[str]) -> bool:
    return fields[0] == "-DOCSTART-" or (fields[0].startswith("#") and not _TAG.fullmatch(fields[-1]))


def _checked(text: str, cell: str) -> str:
    try:
        given: Any = json.loads(cell) if cell.strip() else []
        in_words = isinstance(given, dict) and "spans" in given
        given = given["spans"] if in_words else given
        # The readers give a list of one item as that item.
        alone = isinstance(given, dict) or (given and not isinstance(given[0], list | dict))
        spans = sorted({_span(text, item) for item in ([given] if alone else given)})
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadLabel("its spans are not a list of start, end and label") from None
    if any(first[1] > second[0] for first, second in itertools.pairwise(spans)):
        raise BadLabel("two of its spans overlap")
    return json.dumps({"spans": spans, "words": in_words})


def _span(text: str, item: Any) -> Span:
    quoted = None
    if isinstance(item, dict):
        quoted = item.get("text")
        item = (
            item.get("start", item.get("start_offset")),
            item.get("end", item.get("end_offset")),
            item.get("label") or item["type"],
        )
    start, end, kind = item
    start, end, kind = int(start), int(end), str(kind).strip()
    inside = text[start:end]
    if not (0 <= start < end <= len(text) and inside.strip() and kind):
        raise BadLabel("a span is empty or lies outside the text")
    if quoted is not None and quoted.strip() != inside.strip():
        raise BadLabel("a span's offsets do not select its own text; they must count characters")
    return start + len(inside) - len(inside.lstrip()), start + len(inside.rstrip()), kind
