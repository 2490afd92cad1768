"""From files to three splits and an account of every row."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from common.errors import InputError
from preprocessing.datasets import label_leakage
from preprocessing.datasets.ingestion_report import FileReport, IngestionReport
from preprocessing.datasets.leaks import check_fragments
from preprocessing.datasets.near_copies import distinct_rows
from preprocessing.datasets.parsed_file import ParsedFile, read_source
from preprocessing.datasets.sampling import sample_for_profile
from preprocessing.datasets.splits import SPLIT_OF_ROLE, AllRows, apart_from_held_out, split_rows
from preprocessing.features import LABEL, NEAR_COPY_KEY, TEXTS
from preprocessing.hashing import LEFT_OUT, SPLITS, TRAIN, encode, iterate, text_bytes
from preprocessing.label_names import LabelMap
from preprocessing.labels.base import LabelReader
from preprocessing.labels.classes import check_coverage, spell_alike
from preprocessing.reading.files import MAX_BYTES
from preprocessing.reading.names import name_key
from preprocessing.reading.rows import Skipped, counted, listed
from preprocessing.reading.sources import Source, find_files, find_sources
from preprocessing.settings import DataSettings

__all__ = [
    "Dataset",
    "IngestionReport",
    "ParsedFile",
    "Skipped",
    "build_dataset",
    "read_dataset",
    "read_source",
]

# With fewer different texts than this, or than two a class, near copies cannot be kept in one split.
_FEWEST_TEXTS = 10


@dataclass(frozen=True)
class Dataset:
    splits: dict[str, pa.Table]
    account: IngestionReport
    # Of the training split.
    label_counts: dict[str, int]
    label_statistics: dict[str, Any]

    def sample_texts(self) -> list[list[str]]:
        """Returns each text column of the training rows that the token profile is made from."""
        train = self.splits["train"]
        sample = sample_for_profile(train[NEAR_COPY_KEY].to_numpy(), self.account.training_bytes)
        return [list(iterate(train[name], sample)) for name in TEXTS if name in train.column_names]


def read_dataset(
    settings: DataSettings,
    label_reader: LabelReader,
    beam_args: Sequence[str] = (),
    split_by: str = NEAR_COPY_KEY,
) -> Dataset:
    with tempfile.TemporaryDirectory() as staging_folder:
        sheets = [
            read_source(source, settings, label_reader)
            for source in find_sources(settings, beam_args, staging_folder)
        ]
    return build_dataset(sheets, settings, label_reader, split_by)


def read_held_out(
    pattern: str, settings: DataSettings, label_reader: LabelReader
) -> tuple[pa.Table, list[Skipped], list[str]]:
    """Returns the usable rows of labelled files that are only to be scored, the skipped rows, and notes."""
    settings = settings.model_copy(update={"test_data": pattern})
    sheets = [read_source(Source(path, "test"), settings, label_reader) for path in find_files(pattern)]
    _check_compatible(sheets, LabelMap(settings.label_map))
    rows = AllRows(sheets)
    labels = rows.table["label"].combine_chunks()
    if label_reader.has_classes:
        usual, _ = spell_alike(
            label_reader.count(rows.table["label"]), sheets[0].columns.labels[0], settings.max_classes
        )
        labels = label_reader.mapped(labels, usual.__getitem__)
    if settings.near_copies:
        rows.find_near_copies(label_reader.codes(labels.to_pylist()))
    skipped = [row for sheet in sheets for row in sheet.skipped]
    return rows.select(np.ones(len(labels), bool), labels), skipped, _describe_sheets(sheets)


def build_dataset(
    sheets: Sequence[ParsedFile],
    settings: DataSettings,
    label_reader: LabelReader,
    split_by: str = NEAR_COPY_KEY,
) -> Dataset:
    # Workers finish in any order.
    sheets = sorted(sheets, key=lambda sheet: (SPLIT_OF_ROLE[sheet.source.role], sheet.source.path))
    unlabelled = [sheet for sheet in sheets if sheet.source.role == "unlabelled"]
    sheets = [*sheets[len(unlabelled) :], *unlabelled]
    label_map = LabelMap(settings.label_map)
    _check_compatible(sheets, label_map)
    rows = AllRows(sheets[: len(sheets) - len(unlabelled)])
    columns = sheets[0].columns
    labels = label_reader.finalize(rows.table["label"], columns.labels, settings.max_classes)
    classes = labels.classes

    label_codes = label_reader.codes(labels.values.to_pylist())
    fewest_groups = max(_FEWEST_TEXTS, 2 * len(classes.names))
    copy_notes = rows.find_near_copies(label_codes, fewest_groups) if settings.near_copies else []
    splits, left_out, split_notes = split_rows(rows, classes, settings.longest_of_group, split_by)
    repeats = _describe_repeats(rows, encode(labels.values)[1], splits)
    notes = _describe_sheets(sheets) + classes.notes + copy_notes + repeats + split_notes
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
    label_columns = _label_columns(sheets[0], label_map)
    counts = label_reader.count(labels.values.filter(pa.array(splits != LEFT_OUT)), label_columns)
    trained = label_reader.count(tables["train"]["label"], label_columns)
    distinct = distinct_rows(rows.near_copy_keys[splits == TRAIN], label_codes[splits == TRAIN])
    if untrained := [name for name in counts if not trained.get(name)]:
        notes.append(f"No training row has {listed(untrained)}, which the model will therefore miss.")
    if unlabelled:
        more = AllRows(unlabelled)
        if settings.near_copies:
            more.find_near_copies(np.zeros(len(more.lines), np.int64))
        tables["unlabelled"] = apart_from_held_out(more, rows, splits > TRAIN, left_out)
    skipped = [row for sheet in sheets for row in sheet.skipped] + left_out
    account = IngestionReport(
        files=[_file_account(sheet) for sheet in sheets],
        columns=columns,
        split_rows={name: table.num_rows for name, table in tables.items()},
        labels=counts,
        skipped=sorted(skipped, key=lambda row: (row.file, row.line)),
        notes=notes,
        distinct_training_texts=len(distinct),
        training_bytes=int(text_bytes(tables["train"]).sum()),
        split_by=split_by,
        giveaway=_giveaway(tables["train"], distinct, label_reader, len(counts)),
    )
    return Dataset(tables, account, trained, label_reader.statistics(tables["train"]["label"]))


def _giveaway(train: pa.Table, distinct: np.ndarray, label_reader: LabelReader, classes: int) -> str | None:
    if not label_reader.has_classes:
        return None
    chosen = np.sort(np.random.default_rng(0).permutation(distinct)[: label_leakage.sample_size(classes)])
    sample = {
        name: list(map(label_leakage.shortened, iterate(train[name], chosen)))
        for name in TEXTS
        if name in train.column_names
    } | train.select([LABEL, "file", "line"]).take(chosen).to_pydict()
    return label_leakage.find_label_leakage(sample, label_reader)


def _label_columns(sheet: ParsedFile, label_map: LabelMap) -> list[str]:
    """Where there are several columns, each is named after a class."""
    names = sheet.columns.labels
    return list(filter(None, map(label_map, names)) if len(names) > 1 else names)


def _check_compatible(sheets: Sequence[ParsedFile], label_map: LabelMap) -> None:
    first = sheets[0]
    for sheet in sheets:
        own, usual = (set(map(name_key, _label_columns(one, label_map))) for one in (sheet, first))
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


def _file_account(sheet: ParsedFile) -> FileReport:
    read = sheet.rows.num_rows + len(sheet.skipped)
    return FileReport(sheet.source.path, sheet.source.role, sheet.digest, sheet.dialect, read)


def _describe_sheets(sheets: Sequence[ParsedFile]) -> list[str]:
    choices: dict[str, str] = {}
    for sheet in sheets:
        columns = sheet.columns
        choice = f"text {' and '.join(map(repr, columns.text))}"
        choice += f", label {listed(sorted(columns.labels), 20)}" if columns.labels else ""
        choice += f", group {columns.group!r}" if columns.group else ""
        where = f" in {sheet.source.path}" if choices else ""
        choices.setdefault(name_key(choice), f"Columns{where}: {choice}.")
    left_out = dict.fromkeys(note for sheet in sheets for note in sheet.source.notes)
    notes = [*choices.values(), *left_out, *(note for sheet in sheets for note in sheet.notes)]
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
    if near := len(firsts) - len(np.unique(rows.near_copy_keys[used])):
        notes.append(
            f"Kept {counted(near, 'text')} with a near copy, which differs only in numbers or punctuation. "
            "Near copies share a split, and count once in validation and test."
        )
    differing = np.flatnonzero(labels[used] != labels[originals])
    if len(differing):
        texts = np.unique(text_of_row[differing])
        notes.append(
            f"Conflicting labels on {counted(len(texts), 'text')}, first at "
            f"{rows.place(originals[differing[0]])} and {rows.place(used[differing[0]])}."
        )
    return notes
