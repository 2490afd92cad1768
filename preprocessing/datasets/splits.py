"""Gives each row of all files its split, or the reason for which it is left out."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.datasets.leaks import separate
from preprocessing.datasets.near_copies import has_near_copy, near_copy_keys
from preprocessing.datasets.parsed_file import ParsedFile
from preprocessing.features import KEY, NEAR_COPY_KEY, TEXTS
from preprocessing.hashing import BLANK, LEFT_OUT, SPLITS, TEST, TRAIN, VALIDATION, assign
from preprocessing.labels.classes import Classes, can_spare, train_every_class
from preprocessing.reading.rows import Skipped, counted, filter_rows
from preprocessing.reading.sources import Role

SPLIT_OF_ROLE: dict[Role, int] = {
    "data": TRAIN,
    "validation": VALIDATION,
    "test": TEST,
    "unlabelled": LEFT_OUT,
}


class AllRows:
    """The rows of all sheets, end to end."""

    def __init__(self, sheets: Sequence[ParsedFile]) -> None:
        sizes = [sheet.rows.num_rows for sheet in sheets]
        if not sum(sizes):
            raise InputError("label_map removes the class of every row. Check it.")
        self.table = pa.concat_tables([sheet.rows for sheet in sheets])
        self.paths = [sheet.source.path for sheet in sheets]
        self.files = np.repeat(np.arange(len(sheets)), sizes)
        self.lines = self.table["line"].to_numpy()
        self.given = np.repeat([SPLIT_OF_ROLE[sheet.source.role] for sheet in sheets], sizes)
        self.text_keys = np.concatenate([sheet.text_keys for sheet in sheets])
        # Until `find_near_copies` is called, a text's only near copies are its repeats.
        self.near_copy_keys = self.text_keys
        self.group_keys = np.concatenate([sheet.group_keys for sheet in sheets])
        self.shared_keys = np.concatenate([sheet.shared_keys for sheet in sheets])
        self.group_candidates = {
            name: np.concatenate(
                [sheet.group_candidates.get(name, np.full_like(sheet.text_keys, BLANK)) for sheet in sheets]
            )
            for name in sheets[0].group_candidates
        }

    def find_near_copies(self, label_codes: np.ndarray, fewest_groups: int = 0) -> list[str]:
        """Sets `near_copy_keys`, unless that would leave too few different texts to split. Returns notes."""
        columns = [self.table[name] for name in TEXTS if name in self.table.column_names]
        keys = near_copy_keys(columns, self.text_keys, label_codes)
        groups = len(np.unique(keys))
        if groups < min(fewest_groups, len(np.unique(self.text_keys))):
            return [
                f"Apart from numbers and punctuation, the data has only {counted(groups, 'different text')}. "
                "Their variants are split like different texts, so the scores hold only for more such "
                "variants."
            ]
        self.near_copy_keys = keys
        return []

    def place(self, row: int) -> str:
        return f"{self.paths[self.files[row]]}, line {self.lines[row]}"

    def skip(self, rows: np.ndarray, reason: str) -> list[Skipped]:
        return [Skipped(self.paths[self.files[row]], int(self.lines[row]), reason) for row in rows]

    def select(self, rows: np.ndarray, labels: pa.Array) -> pa.Table:
        texts = filter_rows(self.table.drop(["label", "line"]), rows)
        return (
            texts.append_column("label", labels.filter(pa.array(rows)))
            .append_column("file", pa.array(self.paths).take(self.files[rows]))
            .append_column("line", pa.array(self.lines[rows]))
            .append_column(KEY, pa.array(self.text_keys[rows].view(np.int64)))
            .append_column(NEAR_COPY_KEY, pa.array(self.near_copy_keys[rows].view(np.int64)))
        )


def split_rows(
    rows: AllRows, classes: Classes, longest_of_group: bool, split_by: str
) -> tuple[np.ndarray, list[Skipped], list[str]]:
    """Each row's split, the rows that would have leaked, and notes.

    `split_by` is the hash that splits a text with no near copy: NEAR_COPY_KEY, or KEY as in release 0.3.
    """
    free = rows.given == TRAIN
    given = [split for split in (TEST, VALIDATION) if (rows.given == split).any()]
    hashed = [split for split in (TEST, VALIDATION) if split not in given]
    units = rows.near_copy_keys
    if split_by == KEY:
        units = np.where(has_near_copy(units, rows.text_keys), units, rows.text_keys)
    units = np.where(rows.group_keys == BLANK, units, rows.group_keys)
    splits = rows.given.copy()
    left_out: list[Skipped] = []
    notes: list[str] = []

    def keep_apart(keys: np.ndarray, order: Sequence[int], what: str) -> None:
        for split, clashing in separate(splits, keys, order).items():
            if len(clashing):
                reason = f"its {what} is also in the {SPLITS[split]} {'file' if split in given else 'split'}"
                left_out.extend(rows.skip(clashing, reason))
                notes.append(f"Left out {counted(len(clashing), 'row')}, each because {reason}.")

    if longest_of_group:
        shorter = _shorter_of_groups(rows)
        splits[shorter] = LEFT_OUT
        left_out += rows.skip(shorter, "longest_of_group keeps another row of its group")
        notes.append(f"Left out {counted(len(shorter), 'row')}, keeping the longest text of each group.")
    keep_apart(rows.text_keys, [*given, TRAIN], "text")
    keep_apart(rows.near_copy_keys, [*given, TRAIN], "near copy")
    keep_apart(rows.group_keys, [*given, TRAIN], "group")
    keep_apart(rows.shared_keys, [*given, TRAIN], "shared text")
    for split in [TRAIN, *given]:
        if not (splits == split).any():
            raise InputError(
                f"No {SPLITS[split]} rows are left: each has its text or group in a held-out file, as in "
                f"{rows.place(int(np.argmax(rows.given == split)))}. Give files with different rows, or give "
                "--data alone to have it split." + _near_copy_advice(rows)
            )

    splits[splits == TRAIN] = assign(units[splits == TRAIN], hashed)
    notes += train_every_class(classes, splits, units, free)
    for split in hashed:
        if not _is_usable(splits == split, splits, rows.near_copy_keys):
            _fill(splits, split, units, rows, can_spare(classes, splits))
            notes.append(f"The hash left the {SPLITS[split]} split empty, so it was filled from training.")
    # Different groups may share a text. Training keeps it, since an earlier model may have learnt it.
    keep_apart(rows.text_keys, [TRAIN, *hashed], "text")
    keep_apart(rows.near_copy_keys, [TRAIN, *hashed], "near copy")
    keep_apart(rows.shared_keys, [TRAIN, *hashed], "shared text")
    if not all((splits == split).any() for split in hashed):
        raise InputError("Every held-out row shares a text with a row of another group. Leave out --group.")
    return splits, left_out, notes


def apart_from_held_out(
    own: AllRows, labelled: AllRows, held_out: np.ndarray, left_out: list[Skipped]
) -> pa.Table:
    """A student that had heard its teacher on the test texts would seem closer to it than it is."""
    clashing = np.zeros(len(own.lines), bool)
    for name in ("text_keys", "near_copy_keys", "group_keys", "shared_keys"):
        keys = getattr(own, name)
        clashing |= (keys != BLANK) & np.isin(keys, getattr(labelled, name)[held_out])
    left_out += own.skip(np.flatnonzero(clashing), "its text or group is also in a held-out split")
    return own.select(~clashing, own.table["label"].combine_chunks())


def _shorter_of_groups(rows: AllRows) -> np.ndarray:
    if (rows.group_keys == BLANK).all():
        raise InputError("longest_of_group needs --group.")
    order = np.lexsort((-pc.utf8_length(rows.table["text"]).to_numpy(), rows.group_keys, rows.given))
    keys, given = rows.group_keys[order], rows.given[order]
    return np.sort(order[1:][(keys[1:] == keys[:-1]) & (given[1:] == given[:-1]) & (keys[1:] != BLANK)])


def _is_usable(held_out: np.ndarray, splits: np.ndarray, text_keys: np.ndarray) -> bool:
    """Whether some of these rows have a text that no other split has."""
    return not np.isin(text_keys[held_out], text_keys[~held_out & (splits != LEFT_OUT)]).all()


def _fill(
    splits: np.ndarray,
    split: int,
    units: np.ndarray,
    rows: AllRows,
    is_spare: Callable[[np.ndarray], bool],
) -> None:
    """Move the first text or group that training can do without."""
    for unit in np.unique(units[splits == TRAIN])[:100]:
        moving = (splits == TRAIN) & (units == unit)
        if is_spare(moving) and _is_usable(moving, splits, rows.near_copy_keys):
            splits[moving] = split
            return
    grouped = (rows.group_keys != BLANK).any()
    raise InputError(
        f"There is too little data for a {SPLITS[split]} split: "
        f"{counted(len(np.unique(units)), 'group' if grouped else 'different text')} in "
        f"{counted(len(units), 'row')}, and training needs every class. Add more rows of each class"
        + (", or choose a --group with more values that share fewer texts." if grouped else ".")
        + _near_copy_advice(rows)
    )


def _near_copy_advice(rows: AllRows) -> str:
    if not has_near_copy(rows.near_copy_keys, rows.text_keys).any():
        return ""
    return (
        " Texts that differ only in numbers or punctuation count as one. If those decide the label, add "
        "--set near_copies=false."
    )
