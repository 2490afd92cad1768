"""From files to three splits and an account of every row."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from preprocessing.account import Account, FileAccount
from preprocessing.assignment import SPLIT_OF_ROLE, AllRows, apart_from_held_out, split_rows
from preprocessing.classes import check_coverage
from preprocessing.errors import InputError
from preprocessing.labels.base import Labelling
from preprocessing.leaks import check_fragments
from preprocessing.reading.files import MAX_BYTES
from preprocessing.reading.names import name_key
from preprocessing.reading.rows import Skipped, counted, listed
from preprocessing.reading.sources import find_sources
from preprocessing.settings import DataSettings
from preprocessing.sheets import Sheet, read_source
from preprocessing.splits import LEFT_OUT, SPLITS, TRAIN, encode

__all__ = ["Account", "Dataset", "Sheet", "Skipped", "build_dataset", "read_dataset", "read_source"]


@dataclass(frozen=True)
class Dataset:
    splits: dict[str, pa.Table]
    account: Account
    # Of the training split.
    label_counts: dict[str, int]
    label_statistics: dict[str, Any]


def read_dataset(settings: DataSettings, labelling: Labelling, beam_args: Sequence[str] = ()) -> Dataset:
    with tempfile.TemporaryDirectory() as staging_folder:
        sheets = [
            read_source(source, settings, labelling)
            for source in find_sources(settings, beam_args, staging_folder)
        ]
    return build_dataset(sheets, settings, labelling)


def build_dataset(sheets: Sequence[Sheet], settings: DataSettings, labelling: Labelling) -> Dataset:
    # Workers finish in any order.
    sheets = sorted(sheets, key=lambda sheet: (SPLIT_OF_ROLE[sheet.source.role], sheet.source.path))
    unlabelled = [sheet for sheet in sheets if sheet.source.role == "unlabelled"]
    sheets = [*sheets[len(unlabelled) :], *unlabelled]
    _check_compatible(sheets)
    rows = AllRows(sheets[: len(sheets) - len(unlabelled)])
    columns = sheets[0].columns
    labels = labelling.settle(rows.table["label"], columns.labels, settings.max_classes)
    classes = labels.classes

    splits, left_out, split_notes = split_rows(rows, classes, settings.longest_of_group)
    repeats = _describe_repeats(rows, encode(pa.chunked_array([labels.values]))[1], splits)
    notes = _describe_sheets(sheets) + classes.notes + repeats + split_notes
    notes += check_coverage(classes, splits, rows.place)
    if len(columns.text) == 1:
        notes += check_fragments(
            rows.table["text"],
            rows.text_keys,
            splits,
            rows.group_candidates,
            rows.place,
            settings.allow_leaks,
        )

    tables = {name: rows.select(splits == split, labels.values) for split, name in enumerate(SPLITS)}
    counts = labelling.count(labels.values.filter(pa.array(splits != LEFT_OUT)), columns.labels)
    trained = labelling.count(tables["train"]["label"], columns.labels)
    if untrained := [name for name in counts if not trained.get(name)]:
        notes.append(f"No training row has {listed(untrained)}, which the model will therefore miss.")
    if unlabelled:
        tables["unlabelled"] = apart_from_held_out(AllRows(unlabelled), rows, splits > TRAIN, left_out)
    skipped = [row for sheet in sheets for row in sheet.skipped] + left_out
    account = Account(
        files=[_file_account(sheet) for sheet in sheets],
        columns=columns,
        split_rows={name: table.num_rows for name, table in tables.items()},
        labels=counts,
        skipped=sorted(skipped, key=lambda row: (row.file, row.line)),
        notes=notes,
    )
    return Dataset(tables, account, trained, labelling.statistics(tables["train"]["label"]))


def _check_compatible(sheets: Sequence[Sheet]) -> None:
    first = sheets[0]
    for sheet in sheets:
        own, usual = ({name_key(name) for name in one.columns.labels} for one in (sheet, first))
        if own != usual and own and max(len(own), len(usual)) > 1:
            raise InputError(
                f"{first.source.path} and {sheet.source.path} differ in the label columns "
                f"{listed(sorted(own ^ usual))}. Name those that both have with --label."
            )
        if len(sheet.columns.text) != len(first.columns.text):
            raise InputError(
                f"{first.source.path} has the text columns {list(first.columns.text)} and "
                f"{sheet.source.path} has {list(sheet.columns.text)}. Name the same ones with --text."
            )
    if sum(sheet.rows.nbytes for sheet in sheets) > MAX_BYTES:
        raise InputError(f"The files hold more than the limit of {MAX_BYTES:,} bytes of text. Give fewer.")


def _file_account(sheet: Sheet) -> FileAccount:
    read = sheet.rows.num_rows + len(sheet.skipped)
    return FileAccount(sheet.source.path, sheet.source.role, sheet.digest, sheet.dialect, read)


def _describe_sheets(sheets: Sequence[Sheet]) -> list[str]:
    choices: dict[str, str] = {}
    for sheet in sheets:
        columns = sheet.columns
        choice = f"text {' and '.join(map(repr, columns.text))}"
        choice += f", label {listed(sorted(columns.labels), 20)}" if columns.labels else ""
        choice += f", group {columns.group!r}" if columns.group else ""
        where = f" in {sheet.source.path}" if choices else ""
        choices.setdefault(name_key(choice), f"Columns{where}: {choice}.")
    notes = [*choices.values(), *(note for sheet in sheets for note in sheet.notes)]
    if skipped := [row for sheet in sheets for row in sheet.skipped]:
        first = skipped[0]
        notes.append(
            f"Skipped {counted(len(skipped), 'row')}, first {first.file}, line {first.line}: {first.reason}."
        )
    return notes


def _describe_repeats(rows: AllRows, labels: np.ndarray, splits: np.ndarray) -> list[str]:
    used = np.flatnonzero(splits != LEFT_OUT)
    _, firsts, text_of_row = np.unique(rows.text_keys[used], return_index=True, return_inverse=True)
    originals = used[firsts[text_of_row]]
    notes = []
    if repeats := len(used) - len(firsts):
        notes.append(f"Kept {counted(repeats, 'repeat')} of earlier texts, each in the split of the first.")
    differing = np.flatnonzero(labels[used] != labels[originals])
    if len(differing):
        texts = np.unique(text_of_row[differing])
        notes.append(
            f"Conflicting labels on {counted(len(texts), 'text')}, first at "
            f"{rows.place(originals[differing[0]])} and {rows.place(used[differing[0]])}."
        )
    return notes
