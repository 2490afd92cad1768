"""Reads entity labels from CoNLL files or from lists of spans.

A stored label is `{"spans": [[start, end, type], ...], "words": true}`, with character offsets. `words`
means that the text came already split into words, which were then joined with single spaces.
"""

import collections
import functools
import itertools
import json
import re
from collections.abc import Sequence
from typing import Any

from preprocessing.labels.base import BadLabel, ClassListReader, ParsedLabels, Rename, convert_rows
from preprocessing.reading.rows import SkippedRow, Table, table_from_rows
from preprocessing.reading.tables import read_table
from preprocessing.settings import FormatSettings

type Span = tuple[int, int, str]

_TAG = re.compile(r"O|[BIESLU][-_]\S+", re.IGNORECASE)
_SAMPLE_LINES, _MIN_TAGGED_LINES = 200, 3


class SpanReader(ClassListReader):
    text_count = 1
    has_offsets = True
    usual_label_names = ("spans", "entities")

    def read(self, path: str, settings: FormatSettings, requested: Sequence[str]) -> Table:
        return read_table(path, settings, requested, functools.partial(_read_conll, path))

    def read_labels(self, table: Table, texts: Sequence[str], columns: Sequence[str]) -> ParsedLabels:
        return convert_rows(_stored_label, table.columns[texts[0]], table.columns[columns[0]])

    def class_names(self, label: str) -> list[str]:
        return [entity_type for _, _, entity_type in spans_in(label)]

    def rename_label(self, label: str, rename: Rename) -> str:
        spans = [(start, end, new) for start, end, old in spans_in(label) if (new := rename(old))]
        return json.dumps(json.loads(label) | {"spans": spans})


def spans_in(label: str) -> list[Span]:
    return [(start, end, entity_type) for start, end, entity_type in json.loads(label)["spans"]]


def is_pretokenized(label: str) -> bool:
    return bool(json.loads(label)["words"])


def spans_from_tags(words: Sequence[str], tags: Sequence[str]) -> list[Span]:
    """Returns character spans in the space-joined words: "Ana Lim" tagged B-PER I-PER gives (0, 7, "PER").

    As in conlleval, an I tag starts an entity unless it continues one, so IOB1 and BIO both work.
    """
    spans: list[Span] = []
    start, open_type = 0, None
    for word, tag in zip(words, tags, strict=True):
        prefix, entity_type = tag[0].upper(), tag[2:]
        if prefix in "IEL" and entity_type == open_type:
            spans[-1] = (spans[-1][0], start + len(word), entity_type)
        elif prefix != "O":
            spans.append((start, start + len(word), entity_type))
        start, open_type = start + len(word) + 1, entity_type if prefix in "BI" else None
    return spans


def _read_conll(path: str, name: str, lines: Sequence[str]) -> Table | None:
    """Returns a row for each sentence of a CoNLL file, or None if the file is in another format.

    Each line has a word and its tag, in the last column that holds tags. A blank line ends a sentence.
    """
    sample = [_fields(line) for line in itertools.islice(filter(str.strip, lines), _SAMPLE_LINES)]
    # Columns are counted from the right, so -1 is the last.
    tag_counts = collections.Counter(
        index - len(fields)
        for fields in sample
        for index, field in enumerate(fields)
        if len(fields) > 1 and _TAG.fullmatch(field)
    )
    # In a few lines of prose, words that look like tags ("O", "U-Bahn") can line up by accident.
    threshold = max(len(sample) / 2, _MIN_TAGGED_LINES)
    tag_column = max((index for index, count in tag_counts.items() if count > threshold), default=None)
    if tag_column is None:
        return None

    def move_tag_last(fields: list[str]) -> list[str]:
        if len(fields) >= -tag_column and _TAG.fullmatch(fields[tag_column]):
            fields.append(fields.pop(tag_column))
        return fields

    rows, skipped = {}, []
    for blank, numbered_lines in itertools.groupby(enumerate(lines, 1), lambda pair: not pair[1].strip()):
        if blank:
            continue
        sentence = [(number, move_tag_last(_fields(line))) for number, line in numbered_lines]
        sentence = [(number, fields) for number, fields in sentence if not _is_comment(fields)]
        invalid = [number for number, fields in sentence if len(fields) < 2 or not _TAG.fullmatch(fields[-1])]
        if invalid:
            reason = "a sentence with a line that lacks a word or a tag like B-person"
            skipped.append(SkippedRow(path, invalid[0], reason))
        elif sentence:
            has_word_numbers = all(
                len(fields) > 2 and fields[0] == str(index) for index, (_, fields) in enumerate(sentence, 1)
            )
            words = [fields[int(has_word_numbers)] for _, fields in sentence]
            spans = spans_from_tags(words, [fields[-1] for _, fields in sentence])
            rows[sentence[0][0]] = [" ".join(words), json.dumps({"spans": spans, "words": True})]
    return table_from_rows(path, ["text", "spans"], rows, "CoNLL, a row for each sentence", skipped)


def _fields(line: str) -> list[str]:
    separator = "\t" if "\t" in line.strip() else " "
    return [field.strip(" ") for field in line.split(separator) if field.strip(" ")]


def _is_comment(fields: Sequence[str]) -> bool:
    return fields[0] == "-DOCSTART-" or (fields[0].startswith("#") and not _TAG.fullmatch(fields[-1]))


def _stored_label(text: str, cell: str) -> str:
    try:
        parsed: Any = json.loads(cell) if cell.strip() else []
        pretokenized = isinstance(parsed, dict) and "spans" in parsed
        parsed = parsed["spans"] if pretokenized else parsed
        # `cell_text` turns a list of one span into that span.
        is_single_span = isinstance(parsed, dict) or (parsed and not isinstance(parsed[0], list | dict))
        spans = sorted({_parse_span(text, item) for item in ([parsed] if is_single_span else parsed)})
    except (ValueError, KeyError, TypeError, RecursionError):
        raise BadLabel("its spans are not a list of start, end and label") from None
    if any(first[1] > second[0] for first, second in itertools.pairwise(spans)):
        raise BadLabel("two of its spans overlap")
    return json.dumps({"spans": spans, "words": pretokenized})


def _parse_span(text: str, item: Any) -> Span:
    """Returns a validated span, shrunk to leave out any whitespace at its ends."""
    stated_text = None
    if isinstance(item, dict):
        stated_text = item.get("text")
        item = (
            item.get("start", item.get("start_offset")),
            item.get("end", item.get("end_offset")),
            item.get("label") or item["type"],
        )
    start, end, entity_type = item
    start, end, entity_type = int(start), int(end), str(entity_type).strip()
    covered = text[start:end]
    if not (0 <= start < end <= len(text) and covered.strip() and entity_type):
        raise BadLabel("a span is empty or lies outside the text")
    if stated_text is not None and stated_text.strip() != covered.strip():
        raise BadLabel("a span's offsets do not match its text field; they must count characters")
    return start + len(covered) - len(covered.lstrip()), start + len(covered.rstrip()), entity_type
