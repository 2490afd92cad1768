"""Finds label leakage: a class's name, or a code for it, that appears in the texts themselves."""

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass

from preprocessing.features import LABEL, TEXT_COLUMNS, UNSPACED_LETTERS
from preprocessing.hashing import normalise
from preprocessing.labels.base import LabelReader, Rows

_SAMPLE_ROWS, _ROWS_PER_CLASS = 2000, 10
# In a long text, only this many characters at each end are searched.
_END_CHARACTERS = 4000
_MIN_ROWS = 5
# A class's name leaks if this fraction of its texts contains it, and the rate in others is this much lower.
_MIN_NAME_RATE, _MIN_NAME_GAP = 0.8, 0.6
# A tag is one of a text's first or last words that has a digit or symbol, such as "[17]" or "billing:". It
# leaks if this fraction of a class's texts contains it, and it is this many times rarer in other texts.
_TAG = re.compile(r"[\d_\[\](){}<>|:#=@]")
_TAG_WORDS, _MIN_TAG_RATE, _MIN_TAG_RATIO = 3, 0.2, 20
# Texts often name a class such as "weather" naturally, so this fraction of all classes must leak.
_MIN_LEAKING_FRACTION = 0.75
# With two classes, one marker is enough if it is nearly always in one class and nearly never in the other.
_NEARLY_ALWAYS, _NEARLY_NEVER = 0.95, 0.02
# This many leaking classes are enough if they did not leak in the earlier rows.
_MIN_NEWLY_LEAKING = 3
_SEPARATORS = re.compile(rf"[\W_]+|(?<=[{UNSPACED_LETTERS}])|(?=[{UNSPACED_LETTERS}])")
_MAX_SHOWN = 3


@dataclass(frozen=True)
class _Leak:
    class_name: str
    marker: str  # the class's name, or a tag
    rate: float  # the fraction of the class's texts that contain the marker
    rate_in_others: float
    example_row: int


def sample_size(class_count: int) -> int:
    return max(_SAMPLE_ROWS, _ROWS_PER_CLASS * class_count)


def searched_part(text: str) -> str:
    return text if len(text) <= 2 * _END_CHARACTERS else f"{text[:_END_CHARACTERS]} {text[-_END_CHARACTERS:]}"


def find_label_leakage(rows: Rows, label_reader: LabelReader, earlier: Rows | None = None) -> str | None:
    """Returns a message if the labels of a sample of rows leak into their texts.

    `rows` must include `file` and `line`. With `earlier`, a sample of older rows, only new leaks count. The
    message is stored with the model, so it quotes only what many rows have in common.
    """
    leaks, classes = _find_leaks(rows, label_reader)
    found = len(leaks) >= max(2, _MIN_LEAKING_FRACTION * len(classes))
    if len(classes) == 2 and earlier is None:
        found |= any(leak.rate >= _NEARLY_ALWAYS and leak.rate_in_others <= _NEARLY_NEVER for leak in leaks)
    if earlier is not None:
        old_leaks, old_classes = _find_leaks(earlier, label_reader, leniency=2)
        clean_before = old_classes - {leak.class_name for leak in old_leaks}
        leaks = [leak for leak in leaks if leak.class_name in clean_before]
        found = len(leaks) >= max(min(_MIN_NEWLY_LEAKING, len(old_classes) - 1), 1)
    if not found:
        return None
    examples = "; ".join(
        f"{leak.marker!r} is in {leak.rate:.0%} of the texts labelled {leak.class_name!r} and "
        f"{leak.rate_in_others:.0%} of the others"
        for leak in leaks[:_MAX_SHOWN]
    )
    return (
        f"The {'texts' if earlier is None else 'new texts'} give the label away in {len(leaks)} of "
        f"{len(classes)} classes: {examples} (see {rows['file'][leaks[0].example_row]}, line "
        f"{rows['line'][leaks[0].example_row]}). A model would rely on that and fail on texts without it. "
        "Remove it from the texts. If texts in production will contain it too, add --set allow_leaks=true."
    )


def _find_leaks(rows: Rows, label_reader: LabelReader, leniency: float = 1) -> tuple[list[_Leak], set[str]]:
    """Returns at most one leak per class, strongest first, and the classes with enough rows to check.

    A `leniency` above 1 relaxes the thresholds by that factor.
    """
    columns = [
        [normalise(searched_part(text)) for text in rows[name]] for name in TEXT_COLUMNS if name in rows
    ]
    texts = [_spaced_words(" ".join(row_texts)) for row_texts in zip(*columns, strict=True)]
    tags = [{tag for text in row_texts for tag in _tags(text)} for row_texts in zip(*columns, strict=True)]
    tag_counts = collections.Counter(tag for row_tags in tags for tag in row_tags)
    rows_by_class: dict[str, list[int]] = collections.defaultdict(list)
    for row, label in enumerate(rows[LABEL]):
        for name in set(label_reader.class_names(label)):
            rows_by_class[name].append(row)
    classes = {name for name in rows_by_class if _MIN_ROWS <= len(rows_by_class[name]) < len(texts)}

    def measure(name: str, marker: str, matches: Sequence[int], total_matches: int) -> _Leak:
        class_size = len(rows_by_class[name])
        rate_in_others = (total_matches - len(matches)) / (len(texts) - class_size)
        return _Leak(name, marker, len(matches) / class_size, rate_in_others, matches[0])

    leaks = []
    for name in sorted(classes):
        class_rows, spaced_name = rows_by_class[name], _spaced_words(normalise(name))
        matches = [row for row in class_rows if spaced_name in texts[row]] if spaced_name.strip() else []
        if len(matches) * leniency >= _MIN_NAME_RATE * len(class_rows):
            leak = measure(name, name, matches, sum(spaced_name in text for text in texts))
            if (leak.rate - leak.rate_in_others) * leniency >= _MIN_NAME_GAP:
                leaks.append(leak)
                continue
        class_tags = collections.Counter(tag for row in class_rows for tag in sorted(tags[row]))
        for tag, count in class_tags.most_common():
            if count * leniency < max(_MIN_TAG_RATE * len(class_rows), _MIN_ROWS):
                break
            leak = measure(name, tag, [row for row in class_rows if tag in tags[row]], tag_counts[tag])
            if leak.rate * leniency >= _MIN_TAG_RATIO * leak.rate_in_others:
                leaks.append(leak)
                break
    return sorted(leaks, key=lambda leak: leak.rate_in_others - leak.rate), classes


def _spaced_words(text: str) -> str:
    """Returns the words with one space around each, so that "card_arrival" matches "card arrival"."""
    return f" {' '.join(_SEPARATORS.sub(' ', text).split())} "


def _tags(text: str) -> list[str]:
    words = text.split()
    return [word for word in (*words[:_TAG_WORDS], *words[-_TAG_WORDS:]) if _TAG.search(word)]
