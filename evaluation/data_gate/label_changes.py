"""Compares the new data's labels with those that the live version was trained on."""

import collections
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from evaluation.data_gate.finding import Finding
from evaluation.data_gate.label_record import NO_CLASS, LabelRecord
from preprocessing.label_names import label_key
from preprocessing.reading.rows import format_count, format_list

# A class counts as relabelled if this fraction of its texts, and at least this many, have lost its label.
_RELABELLED_FRACTION, _MIN_RELABELLED = 0.3, 5
# The labels count as scrambled if they have changed on this fraction of all known texts.
_SCRAMBLED_FRACTION = 0.2
# A class has collapsed if both its row count and its proportion of the rows have fallen to this fraction.
_COLLAPSED_FRACTION = 0.1
# A rare class can drop out of the data window by chance. That is assumed if it had under this fraction of the
# mean class size, and the Poisson probability of no rows is above this level.
_RARE_FRACTION, _ALPHA = 0.25, 0.01
_MAX_LISTED = 10


@dataclass(frozen=True)
class _Relabelling:
    """How one class's labels have changed, on the texts that are in both the old and the new data."""

    name: str
    texts: int  # the number that had this class
    moved: int  # the number that have lost it
    destination: str | None  # the class that most of those gained


def _find_relabellings(before: LabelRecord, now: LabelRecord) -> tuple[list[_Relabelling], int, int]:
    """Returns the relabelled classes, the number of texts in both records, and how many of those changed.

    `before` must number its classes as `now` does; see `LabelRecord.renamed`.
    """
    shared, classes = np.intersect1d(before.keys, now.keys), len(before.classes)

    def encode_pairs(record: LabelRecord) -> np.ndarray:
        """Returns each (text, class) pair as one integer: `// classes` is its text, `% classes` its class."""
        kept = np.isin(record.keys, shared) & (record.codes != NO_CLASS)
        return np.asarray(np.searchsorted(shared, record.keys[kept]) * classes + record.codes[kept])

    old, new = encode_pairs(before), encode_pairs(now)
    lost, gained = np.setdiff1d(old, new), np.setdiff1d(new, old)
    # Adding a brand-new class to an old text, beside the classes that it had, does not count as a change.
    added = gained[np.isin(gained % classes, before.codes)]
    sizes, moved = (np.bincount(pairs % classes, minlength=classes) for pairs in (old, lost))
    thresholds = np.maximum(_RELABELLED_FRACTION * sizes, np.clip(sizes, 2, _MIN_RELABELLED))
    relabellings = []
    for code in np.flatnonzero(moved >= thresholds):
        texts = lost[lost % classes == code] // classes
        arrivals = np.bincount(gained[np.isin(gained // classes, texts)] % classes, minlength=classes)
        destination = before.classes[arrivals.argmax()] if arrivals.max() > len(texts) / 2 else None
        # In a tiny class a few corrections are a large fraction, so they count only if they agree.
        if moved[code] >= _MIN_RELABELLED or destination:
            relabellings.append(_Relabelling(before.classes[code], int(sizes[code]), len(texts), destination))
    return relabellings, len(shared), len(np.union1d(lost // classes, added // classes))


def check_known_texts(before: LabelRecord, now: LabelRecord, missing: set[str]) -> Iterator[Finding]:
    """Yields findings on texts whose label has changed. `check_classes` reports the `missing` classes."""
    relabellings, shared, changed = _find_relabellings(before, now)
    by_name = {change.name: change for change in relabellings}
    for change in relabellings[:_MAX_LISTED]:
        name, destination = change.name, change.destination
        reverse = by_name.get(destination or "")
        if name in missing:
            if destination:
                yield Finding(
                    f"{change.moved:,} of the texts that were labelled {name!r} are now labelled "
                    f"{destination!r}. If that is a rename or a merge, declare it with "
                    f"{label_map_option(name, destination)}.",
                    severe=True,
                )
        elif reverse and reverse.destination == name:
            if relabellings.index(change) < relabellings.index(reverse):
                yield Finding(
                    f"The labels {name!r} and {reverse.name!r} seem to be swapped: {change.moved:,} of "
                    f"{change.texts:,} and {reverse.moved:,} of {reverse.texts:,} texts in the live "
                    "version's data have changed from one to the other. Correct the labels.",
                    severe=True,
                )
        else:
            outcome = f"most are now labelled {destination!r}" if destination else "their new labels vary"
            yield Finding(
                f"{change.moved:,} of {change.texts:,} texts labelled {name!r} in the live version's data "
                f"have lost that label; {outcome}. Correct the labels, or declare a merge in label_map.",
                severe=True,
            )
    if changed:
        scrambled = changed > max(_SCRAMBLED_FRACTION * shared, _MIN_RELABELLED)
        yield Finding(
            f"The label has changed on {changed:,} of the {shared:,} texts that the live version's data also "
            "had." + " Check that the labels are still aligned with their texts." * scrambled,
            severe=scrambled,
        )


def missing_classes(before: Mapping[str, int], now: Mapping[str, int]) -> set[str]:
    """Returns the live version's classes that have no training row now."""
    present = {label_key(name) for name, count in now.items() if count}
    return {name for name, count in before.items() if count and label_key(name) not in present}


def check_classes(before: Mapping[str, int], now: Mapping[str, int], missing: set[str]) -> Iterator[Finding]:
    """Yields findings on classes that are new, missing, nearly gone or respelled, from their row counts."""
    live_names = {label_key(name): name for name, count in before.items() if count}
    if new := sorted(name for name, count in now.items() if count and label_key(name) not in live_names):
        yield Finding(f"New classes: {', '.join(new)}.")
    if not live_names:
        return
    counts = collections.Counter({label_key(name): count for name, count in now.items()})
    total = sum(before.values())
    expected = {name: count * min(counts.total() / total, 1) for name, count in before.items() if count}
    by_chance = {
        name
        for name in missing
        if before[name] < _RARE_FRACTION * total / len(live_names) and math.exp(-expected[name]) > _ALPHA
    }
    if by_chance:
        yield Finding(
            f"Rare classes with no training rows left: {format_list(sorted(by_chance), _MAX_LISTED)}."
        )
    if gone := sorted(missing - by_chance):
        rename, removal = label_map_option(gone[0], "NEW_NAME"), label_map_option(gone[0], "null")
        yield Finding(
            f"The data lacks {format_count(len(gone), 'class')} of the live version: "
            f"{format_list(gone, _MAX_LISTED)}. "
            f"Check that the export is complete. Declare a rename or merge with {rename}, and a removal with "
            f"{removal}.",
            severe=True,
        )
    for name in sorted(set(expected) - missing):
        if counts[label_key(name)] < _COLLAPSED_FRACTION * expected[name] - 1:
            yield Finding(
                f"The class {name!r} has {format_count(counts[label_key(name)], 'row')}, down from "
                f"{before[name]:,}. Check that the export is complete.",
                severe=True,
            )
    for name in now:
        if (old := live_names.get(label_key(name), name)) != name:
            yield Finding(
                f"The class {old!r} is now mostly spelled {name!r}, and clients would break. Choose a "
                f"spelling, as with {label_map_option(name, old)}.",
                severe=True,
            )


def label_map_option(old: str, new: str) -> str:
    """Returns the command-line option that declares a rename."""
    return f"--set {shlex.quote(f'label_map.{old}={new}')}"
