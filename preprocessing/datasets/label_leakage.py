"""Finds label leakage: a class's name, or a code for it, that has got into the texts."""

from __future__ import annotations

import collections
import re
from collections.abc import Sequence
from dataclasses import dataclass

from preprocessing.features import LABEL, TEXTS, UNSPACED_LETTERS
from preprocessing.hashing import normalise
from preprocessing.labels.base import LabelReader, Rows

_SAMPLE_ROWS, _ROWS_PER_CLASS = 2000, 10
# Of a longer text, only this much of each end is searched.
_END_CHARACTERS = 4000
_FEWEST_ROWS = 5
# A class is given away by its name if this share of its texts has it, and far fewer of the others do.
_NAME_SHARE, _NAME_CONTRAST = 0.8, 0.6
# A tag is one of a text's first or last words that is no plain word, such as "[17]" or "billing:". It gives a
# class away if this share of its texts has it, and other texts have it this many times less often.
_TAG = re.compile(r"[\d_\[\](){}<>|:#=@]")
_TAG_WORDS, _TAG_SHARE, _TAG_CONTRAST = 3, 0.2, 20
# Some classes are naturally named in their texts, such as "weather", but not this share of all classes.
_CLASS_SHARE = 0.75
# Of two classes, one that is always marked gives both away.
_ALWAYS, _NEVER = 0.95, 0.02
# A few classes are enough if their earlier texts were not marked.
_FEWEST_NEWLY_MARKED = 3
_SEPARATORS = re.compile(rf"[\W_]+|(?<=[{UNSPACED_LETTERS}])|(?=[{UNSPACED_LETTERS}])")
_SHOWN = 3


@dataclass(frozen=True)
class _Mark:
    name: str  # the class
    marker: str
    share: float  # of the class's texts
    share_of_others: float
    row: int  # an example


def sample_size(classes: int) -> int:
    return max(_SAMPLE_ROWS, _ROWS_PER_CLASS * classes)


def shortened(text: str) -> str:
    """Returns the part of a text that is searched."""
    return text if len(text) <= 2 * _END_CHARACTERS else f"{text[:_END_CHARACTERS]} {text[-_END_CHARACTERS:]}"


def find_label_leakage(rows: Rows, label_reader: LabelReader, earlier: Rows | None = None) -> str | None:
    """Returns a message if the texts of a sample of rows give their labels away.

    `rows` have their `file` and `line`. `earlier` is a sample of older rows to compare with. The message is
    stored with the model, so it quotes only what many rows have in common.
    """
    marks, classes = _marks(rows, label_reader)
    found = len(marks) >= max(2, _CLASS_SHARE * len(classes))
    if len(classes) == 2 and earlier is None:
        found |= any(mark.share >= _ALWAYS and mark.share_of_others <= _NEVER for mark in marks)
    if earlier is not None:
        old_marks, old_classes = _marks(earlier, label_reader, leniency=2)
        marks = [mark for mark in marks if mark.name in old_classes - {old.name for old in old_marks}]
        found = len(marks) >= max(min(_FEWEST_NEWLY_MARKED, len(old_classes) - 1), 1)
    if not found:
        return None
    shown = "; ".join(
        f"{mark.marker!r} is in {mark.share:.0%} of the texts labelled {mark.name!r} and "
        f"{mark.share_of_others:.0%} of the others"
        for mark in marks[:_SHOWN]
    )
    return (
        f"The {'texts' if earlier is None else 'new texts'} give the label away in {len(marks)} of "
        f"{len(classes)} classes: {shown} (see {rows['file'][marks[0].row]}, line "
        f"{rows['line'][marks[0].row]}). A model would learn to read that, and fail on texts without it. "
        "Remove it from the texts. If the texts that the model will answer have it too, add --set "
        "allow_leaks=true."
    )


def _marks(rows: Rows, label_reader: LabelReader, leniency: float = 1) -> tuple[list[_Mark], set[str]]:
    """Returns the strongest mark of each class that has one, and the classes with enough rows to tell."""
    columns = [[normalise(shortened(text)) for text in rows[name]] for name in TEXTS if name in rows]
    words = [_spaced(" ".join(texts)) for texts in zip(*columns, strict=True)]
    tags = [{tag for text in texts for tag in _tags(text)} for texts in zip(*columns, strict=True)]
    tag_counts = collections.Counter(tag for own in tags for tag in own)
    members: dict[str, list[int]] = collections.defaultdict(list)
    for row, label in enumerate(rows[LABEL]):
        for name in set(label_reader.names(label)):
            members[name].append(row)
    members = {name: own for name, own in sorted(members.items()) if _FEWEST_ROWS <= len(own) < len(words)}

    def mark(name: str, marker: str, inside: Sequence[int], everywhere: int) -> _Mark:
        size = len(members[name])
        return _Mark(
            name, marker, len(inside) / size, (everywhere - len(inside)) / (len(words) - size), inside[0]
        )

    marks = []
    for name, own in members.items():
        needle = _spaced(normalise(name))
        named = [row for row in own if needle in words[row]] if needle.strip() else []
        if len(named) * leniency >= _NAME_SHARE * len(own):
            found = mark(name, name, named, sum(needle in text for text in words))
            if (found.share - found.share_of_others) * leniency >= _NAME_CONTRAST:
                marks.append(found)
                continue
        for tag, count in collections.Counter(tag for row in own for tag in sorted(tags[row])).most_common():
            if count * leniency < max(_TAG_SHARE * len(own), _FEWEST_ROWS):
                break
            found = mark(name, tag, [row for row in own if tag in tags[row]], tag_counts[tag])
            if found.share * leniency >= _TAG_CONTRAST * found.share_of_others:
                marks.append(found)
                break
    return sorted(marks, key=lambda one: one.share_of_others - one.share), set(members)


def _spaced(text: str) -> str:
    """Returns the words with one space around each, so that "card_arrival" matches "card arrival"."""
    return f" {' '.join(_SEPARATORS.sub(' ', text).split())} "


def _tags(text: str) -> list[str]:
    words = text.split()
    return [word for word in (*words[:_TAG_WORDS], *words[-_TAG_WORDS:]) if _TAG.search(word)]
