"""Compares this week's labels with those that the live version was trained on."""

from __future__ import annotations

import collections
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from evaluation.data_gate.finding import Finding
from evaluation.data_gate.label_record import NO_CLASS, LabelRecord
from preprocessing.label_names import label_key
from preprocessing.reading.rows import counted, listed

# A class is relabelled if this share of the texts that it had, and at least this many, have left it.
_RELABELLED_SHARE, _FEWEST_RELABELLED = 0.3, 5
# The labels are scrambled if this share of all known texts has other classes than before.
_SCRAMBLED_SHARE = 0.2
# A class has collapsed if both its rows and its share of the rows have fallen to this fraction.
_COLLAPSE = 0.1
# A rare class drops out of a window by chance. It is one with under this fraction of the mean class's rows,
# and with so few that the probability of finding none is above this level.
_RARE, _CHANCE_LEVEL = 0.25, 0.01
_SHOWN = 10


@dataclass(frozen=True)
class Relabelling:
    """What became of one class's texts among those that both weeks have."""

    name: str
    texts: int
    moved: int
    destination: str | None  # the class that most of them gained


def relabellings(before: LabelRecord, now: LabelRecord) -> tuple[list[Relabelling], int, int]:
    """Returns the relabelled classes, the number of texts in both records, and how many of those changed.

    `before` must number its classes as `now` does; see `LabelRecord.renamed`.
    """
    shared = np.intersect1d(before.keys, now.keys)
    width = len(before.classes)

    def pairs(record: LabelRecord) -> np.ndarray:
        kept = np.isin(record.keys, shared) & (record.codes != NO_CLASS)
        return np.searchsorted(shared, record.keys[kept]) * width + record.codes[kept]

    old, new = pairs(before), pairs(now)
    lost, gained = np.setdiff1d(old, new), np.setdiff1d(new, old)
    # Labelling old texts for a class that did not exist, beside the classes that they had, changes nothing.
    added = gained[np.isin(gained % width, before.codes)]
    had, moved = (np.bincount(values % width, minlength=width) for values in (old, lost))
    found = []
    for code in np.flatnonzero(
        moved >= np.maximum(_RELABELLED_SHARE * had, np.clip(had, 2, _FEWEST_RELABELLED))
    ):
        texts = lost[lost % width == code] // width
        arrivals = np.bincount(gained[np.isin(gained // width, texts)] % width, minlength=width)
        destination = before.classes[arrivals.argmax()] if arrivals.max() > len(texts) / 2 else None
        # With very few texts, one or two corrections are a large share.
        if moved[code] >= _FEWEST_RELABELLED or destination:
            found.append(Relabelling(before.classes[code], int(had[code]), len(texts), destination))
    return found, len(shared), len(np.union1d(lost // width, added // width))


def check_known_texts(before: LabelRecord, now: LabelRecord, missing: set[str]) -> Iterator[Finding]:
    """Yields findings on texts whose label has changed. `check_classes` speaks for the `missing` classes."""
    found, shared, changed = relabellings(before, now)
    by_name = {one.name: one for one in found}
    for one in found[:_SHOWN]:
        other = by_name.get(one.destination or "")
        if one.name in missing:
            if one.destination:
                yield Finding(
                    f"{one.moved:,} of the texts that were labelled {one.name!r} are now labelled "
                    f"{one.destination!r}. If that is a rename or a merge, declare it with "
                    f"{declaration(one.name, one.destination)}.",
                    severe=True,
                )
        elif other and other.destination == one.name:
            if found.index(one) < found.index(other):
                yield Finding(
                    f"The labels {one.name!r} and {other.name!r} seem to be swapped: {one.moved:,} of "
                    f"{one.texts:,} and {other.moved:,} of {other.texts:,} texts that the live version knows "
                    "have changed from one to the other. Correct the labels.",
                    severe=True,
                )
        else:
            fate = (
                f"most are now labelled {one.destination!r}" if one.destination else "they go to no one class"
            )
            yield Finding(
                f"{one.moved:,} of {one.texts:,} texts that the live version knows as {one.name!r} have lost "
                f"that label; {fate}. Correct the labels, or declare a merge in label_map.",
                severe=True,
            )
    if changed:
        scrambled = changed > max(_SCRAMBLED_SHARE * shared, _FEWEST_RELABELLED)
        yield Finding(
            f"The label has changed on {changed:,} of the {shared:,} texts that the live version knows."
            + " Check that the labels have not slipped against the texts." * scrambled,
            scrambled,
        )


def missing_classes(before: Mapping[str, int], trained: Mapping[str, int]) -> set[str]:
    """Returns the live version's classes that have no training row now."""
    present = {label_key(name) for name, count in trained.items() if count}
    return {name for name, count in before.items() if count and label_key(name) not in present}


def check_classes(before: Mapping[str, int], now: Mapping[str, int], missing: set[str]) -> Iterator[Finding]:
    """Yields findings on classes that are new, missing or nearly gone. The mappings count rows by class."""
    served = {label_key(name): name for name, count in before.items() if count}
    if new := sorted(name for name, count in now.items() if count and label_key(name) not in served):
        yield Finding(f"New classes: {', '.join(new)}.")
    if not served:
        return
    counts = collections.Counter({label_key(name): count for name, count in now.items()})
    total = sum(before.values())
    expected = {name: count * min(counts.total() / total, 1) for name, count in before.items() if count}
    by_chance = {
        name
        for name in missing
        if before[name] < _RARE * total / len(served) and math.exp(-expected[name]) > _CHANCE_LEVEL
    }
    if by_chance:
        yield Finding(
            f"Rare classes that have no training rows any more: {listed(sorted(by_chance), _SHOWN)}."
        )
    if gone := sorted(missing - by_chance):
        yield Finding(
            f"The data lacks {counted(len(gone), 'class')} of the live version: {listed(gone, _SHOWN)}. "
            "Check that the export is complete. Declare a rename or merge with "
            f"{declaration(gone[0], 'NEW_NAME')}, and a removal with {declaration(gone[0], 'null')}.",
            severe=True,
        )
    for name in sorted(set(expected) - missing):
        if counts[label_key(name)] < _COLLAPSE * expected[name] - 1:
            yield Finding(
                f"The class {name!r} has {counted(counts[label_key(name)], 'row')}, down from "
                f"{before[name]:,}. Check that the export is complete.",
                severe=True,
            )
    for name in now:
        if (old := served.get(label_key(name), name)) != name:
            yield Finding(
                f"The class {old!r} is now mostly spelt {name!r}, and clients would break. Choose a "
                f"spelling, as with {declaration(name, old)}.",
                severe=True,
            )


def declaration(old: str, new: str) -> str:
    return f"--set {shlex.quote(f'label_map.{old}={new}')}"
