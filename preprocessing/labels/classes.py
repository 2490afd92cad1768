"""What is particular to labels that are classes."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from common.errors import InputError
from preprocessing.hashing import LEFT_OUT, SPLITS, TRAIN, encode
from preprocessing.label_names import label_key, tidy_label
from preprocessing.reading.rows import counted, listed

# With fewer training rows than this, a class is reported as rare.
RARE_ROWS = 5


@dataclass(frozen=True)
class Classes:
    names: list[str]
    # Each row's index in `names`.
    codes: np.ndarray
    notes: list[str]

    def counts(self, rows: np.ndarray) -> np.ndarray:
        return np.bincount(self.codes[rows], minlength=len(self.names))


def spell_alike(uses: Mapping[str, int], column: str, limit: int) -> tuple[dict[str, str], list[str]]:
    """Each spelling's class, and notes. Those that differ in case or spaces go under the most frequent."""
    alike: dict[str, list[str]] = defaultdict(list)
    for spelling in uses:
        alike[label_key(spelling)].append(spelling)
        if len(alike) > limit:
            raise InputError(
                f"Column {column!r} has more than {limit:,} different labels, such as "
                f"{_examples(list(uses))}. Check --label; if it is right, raise --set max_classes={limit}."
            )
    members = {tidy_label(min(group, key=lambda one: (-uses[one], one))): group for group in alike.values()}
    names, notes = sorted(members), []
    if merged := [name for name in names if len(members[name]) > 1]:
        notes.append(f"Labels that differ only in case or spaces were merged into {listed(merged)}.")
    if twins := [name for name in names if f"{name}.0" in members]:
        notes.append(f"The labels {twins[0]!r} and '{twins[0]}.0' are two classes. Spell them alike if not.")
    return {spelling: name for name, group in members.items() for spelling in group}, notes


def find_classes(labels: pa.ChunkedArray, column: str, limit: int) -> Classes:
    distinct, codes = encode(labels)
    spellings = distinct.to_pylist()
    usual, notes = spell_alike(dict(zip(spellings, np.bincount(codes), strict=True)), column, limit)
    names = sorted(set(usual.values()))
    numbers = {name: number for number, name in enumerate(names)}
    codes = np.array([numbers[usual[spelling]] for spelling in spellings], np.int32)[codes]

    if len(names) < 2:
        raise InputError(
            f"Every row has the label {_examples(names)} in column {column!r}, and a classifier needs two "
            "classes. Check --label, or add rows of another class."
        )
    if (np.bincount(codes) == 1).sum() > len(codes) / 2:
        raise InputError(
            f"Most labels in column {column!r} occur only once, such as {_examples(names)}. Check --label, "
            "or add more rows of each class."
        )
    return Classes(names, codes, notes)


def train_every_class(classes: Classes, splits: np.ndarray, units: np.ndarray, free: np.ndarray) -> list[str]:
    """Move one text or group to training, in `splits`, for each class that the hash left out of it.

    `units` are the keys that rows were split by, and `free` marks the rows that no file holds out.
    """
    movable = free & (splits != LEFT_OUT)
    moved = []
    for code in np.flatnonzero(classes.counts(splits == TRAIN) == 0):
        rows = movable & (classes.codes == code)
        if rows.any() and not (splits[rows] == TRAIN).any():
            splits[movable & (units == units[rows].min())] = TRAIN
            moved.append(classes.names[code])
    return [f"Rows were moved to training, which had none labelled {listed(moved)}."] if moved else []


def can_spare(classes: Classes, splits: np.ndarray) -> Callable[[np.ndarray], bool]:
    """A test of whether training keeps all its classes without some rows."""
    trained = classes.counts(splits == TRAIN)
    return lambda rows: bool((classes.counts(rows) < trained)[trained > 0].all())


def check_coverage(classes: Classes, splits: np.ndarray, place: Callable[[int], str]) -> list[str]:
    """Stop at a held-out class that training lacks, and report the rare ones."""
    trained = classes.counts(splits == TRAIN)
    untrained = np.flatnonzero((splits != LEFT_OUT) & (trained[classes.codes] == 0))
    if len(untrained):
        row = int(untrained[0])
        missing = [classes.names[code] for code in dict.fromkeys(classes.codes[untrained])]
        known = [name for name, count in zip(classes.names, trained, strict=True) if count]
        raise InputError(
            f"{place(row)}: the {SPLITS[splits[row]]} data has labels with no training row: "
            f"{_examples(missing)}. Training has {_examples(known)}. Add rows with these labels and other "
            "texts to --data, correct their spelling, or remove them from this file."
        )
    rare = [name for name, count in zip(classes.names, trained, strict=True) if 0 < count < RARE_ROWS]
    if not rare or len(classes.names) == 1:
        return []
    return [f"Fewer than {RARE_ROWS} training rows in {counted(len(rare), 'class')}: {listed(rare)}."]


def _examples(labels: list[str]) -> str:
    return listed([label[:40] for label in labels[:5]]) + (", ..." if len(labels) > 5 else "")
