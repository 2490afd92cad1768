"""Parses one data file: chooses its columns, skips its bad rows and hashes its texts."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.features import SLICE_PREFIX, TEXT_COLUMNS
from preprocessing.hashing import BLANK, text_keys, value_keys
from preprocessing.label_names import LabelMap
from preprocessing.labels.base import LabelReader
from preprocessing.labels.plain import TextOnlyReader
from preprocessing.reading.columns import count_distinct, find_column, require_column
from preprocessing.reading.rows import SkippedRow, Table, filter_rows
from preprocessing.reading.sources import Source
from preprocessing.settings import DataSettings

# The gate tests each slice separately, so slicing by a column of ids would only add noise.
_MAX_SLICE_VALUES = 500
_MAX_GROUP_CANDIDATES = 10


@dataclass(frozen=True)
class Columns:
    text: tuple[str, ...]
    labels: tuple[str, ...]
    group: str | None


@dataclass(frozen=True)
class ParsedFile:
    """The usable rows of one file. Each array of keys holds one hash per row."""

    source: Source
    digest: str
    dialect: str
    columns: Columns
    rows: pa.Table
    text_keys: np.ndarray
    group_keys: np.ndarray
    # Hashes the text of a pair that several rows may share, such as a question's context.
    shared_keys: np.ndarray
    # Unused columns whose values repeat. One may be suggested as --group if texts leak between splits.
    group_candidates: dict[str, np.ndarray]
    skipped: Sequence[SkippedRow]
    notes: Sequence[str]


def read_source(source: Source, settings: DataSettings, label_reader: LabelReader) -> ParsedFile:
    if source.role == "unlabelled":
        settings, label_reader = settings.model_copy(update={"label": ()}), TextOnlyReader(label_reader)
    max_label_columns = label_reader.max_label_columns
    if max_label_columns is not None and len(settings.label) > max_label_columns:
        raise InputError(
            f"--label was given {len(settings.label)} times, and this task takes one column. For columns of "
            "0 and 1, add --task multilabel."
            if max_label_columns
            else "This task takes no --label."
        )
    requested_columns = [*settings.text, *settings.label, *filter(None, [settings.group]), *settings.slices]
    table = label_reader.read(source.path, settings, requested_columns)
    columns = _choose_columns(table, settings, source, label_reader)

    texts = [label_reader.trim_texts(table.columns[name]) for name in columns.text]
    keys = [text_keys(column) for column in texts]
    labels, label_errors = label_reader.read_labels(table, columns.text, columns.labels)
    skipped, usable = list(table.skipped), np.ones(len(table.lines), dtype=bool)

    def skip(mask: np.ndarray, reason: str) -> None:
        skipped.extend(SkippedRow(source.path, int(line), reason) for line in table.lines[usable & mask])
        usable[mask] = False

    for name, key in zip(columns.text, keys, strict=True):
        skip(key == BLANK, f"no text in column {name!r}")
    for reason, has_error in label_errors.items():
        skip(has_error, reason)
    skipped.sort(key=lambda row: row.line)
    _check_skipped(table, skipped, int(usable.sum()), settings.max_skipped_share)

    if settings.label_map and source.role != "unlabelled":
        if not label_reader.has_classes:
            raise InputError("label_map: this task has no classes. Leave the setting out.")
        labels = label_reader.rename_labels(labels, LabelMap(settings.label_map))
        skip(np.asarray(labels.is_null()), "label_map removes its class")

    notes = list(table.notes)
    if settings.group and not columns.group:
        notes.append(f"{source.path} has no column {settings.group!r}, so its groups may be in training too.")
    rows = pa.table({**dict(zip(TEXT_COLUMNS, texts, strict=False)), "label": labels, "line": table.lines})
    has_test_rows = source.role == ("test" if settings.test_data else "data")
    for name in settings.slices:
        rows = rows.append_column(SLICE_PREFIX + name, _slice_values(table, name, has_test_rows))
    blank_keys = np.full_like(keys[0], BLANK)
    group_keys = value_keys(table.columns[columns.group]) if columns.group else blank_keys
    shared_index = label_reader.grouping_text_index
    shared_keys = blank_keys if shared_index is None else keys[shared_index]
    return ParsedFile(
        source=source,
        digest=table.digest,
        dialect=table.dialect,
        columns=columns,
        rows=filter_rows(rows, usable),
        # A sum, so that the pairs (a, b) and (b, a) land in the same split.
        text_keys=np.sum(keys, axis=0, dtype=np.uint64)[usable],
        group_keys=(group_keys if settings.group else shared_keys)[usable],
        shared_keys=shared_keys[usable],
        group_candidates=_group_candidates(table, columns, usable),
        skipped=skipped,
        notes=notes,
    )


def _choose_columns(
    table: Table, settings: DataSettings, source: Source, label_reader: LabelReader
) -> Columns:
    labels = [require_column(table, name, "--label") for name in settings.label]
    if settings.group and source.role == "data":
        require_column(table, settings.group, "--group")
    group = find_column(table, settings.group) if settings.group else None
    slice_columns = [find_column(table, name) for name in settings.slices]
    reserved = [name for name in (*labels, group, *slice_columns) if name]
    text = label_reader.text_columns(table, settings.text, reserved)
    labels = labels or label_reader.label_columns(table, [*text, *reserved])

    name, uses = Counter([*text, *labels, group]).most_common(1)[0]
    if uses > 1:
        raise InputError(
            f"{table.path}: column {name!r} is named twice. --text, --label and --group must all differ."
        )
    return Columns(tuple(text), tuple(labels), group)


def _slice_values(table: Table, name: str, has_test_rows: bool) -> pa.ChunkedArray:
    """Returns each row's slice. Only test rows are sliced, so a file without any may lack the column."""
    if not has_test_rows and not find_column(table, name):
        return pa.chunked_array([pa.repeat("", table.columns.num_rows)])
    column = require_column(table, name, "slices")
    if count_distinct(table, column) > _MAX_SLICE_VALUES:
        raise InputError(f"{table.path}: slices: column {column!r} has more than {_MAX_SLICE_VALUES} values.")
    return pc.utf8_lower(pc.utf8_trim_whitespace(table.columns[column]))


def _group_candidates(table: Table, columns: Columns, usable: np.ndarray) -> dict[str, np.ndarray]:
    used = {*columns.text, *columns.labels, columns.group}
    counts = {name: count_distinct(table, name) for name in table.columns.column_names if name not in used}
    repeating = [name for name, count in counts.items() if 2 < count < 0.9 * len(table.lines)]
    names = sorted(repeating, key=counts.__getitem__)[-_MAX_GROUP_CANDIDATES:]
    return {name: value_keys(table.columns[name])[usable] for name in names}


def _check_skipped(
    table: Table, skipped: Sequence[SkippedRow], usable_count: int, max_fraction: float
) -> None:
    row_count = usable_count + len(skipped)
    if usable_count and len(skipped) <= math.ceil(max_fraction * row_count):
        return
    examples = "".join(f"\n  line {row.line}: {row.reason}" for row in skipped[:5])
    needed_fraction = math.ceil(100 * len(skipped) / row_count) / 100
    override = f" To continue without these rows, add --set max_skipped_share={needed_fraction:g}."
    raise InputError(
        f"{table.path}: {len(skipped):,} of {row_count:,} rows cannot be used, and the limit is "
        f"{100 * max_fraction:g}%.{examples}\nThe file was read as {table.dialect}. Correct these rows, or "
        f"check --text and --label.{table.advice}{override if usable_count else ''}"
    )
