"""All checks on a week's data that need no training."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from common.errors import InputError
from evaluation.data_gate.drift import drift
from evaluation.data_gate.finding import Finding
from evaluation.data_gate.label_agreement import AgreementCheck
from evaluation.data_gate.label_changes import check_classes, check_known_texts, missing_classes
from evaluation.data_gate.label_record import LabelRecord
from evaluation.judged_model import JudgedModel
from evaluation.settings import GateSettings
from models.tasks import task_for
from models.tasks.base import Task
from preprocessing.datasets import label_leakage
from preprocessing.datasets.near_copies import distinct_rows
from preprocessing.features import INDEX_COLUMNS, KEY, LABEL, NEAR_COPY_KEY
from preprocessing.hashing import SPLITS, TEST
from preprocessing.label_names import label_key
from preprocessing.labels.base import Rows, take

# The live model answers at most this many rows of each kind.
_SAMPLE_ROWS, _ROWS_PER_CLASS = 3000, 30
# A bad file is tested alone too, since good rows from later weeks would hide it.
_FEWEST_FILE_ROWS = 30


@dataclass(frozen=True)
class LabelledRows:
    """The rows of all splits end to end, without their texts."""

    table: pa.Table  # the columns in INDEX_COLUMNS
    splits: np.ndarray
    # Given a split and ascending row numbers in it, returns their text columns.
    read_texts: Callable[[str, np.ndarray], Rows]

    @classmethod
    def of(
        cls, tables: Mapping[str, pa.Table], read_texts: Callable[[str, np.ndarray], Rows]
    ) -> LabelledRows:
        parts = [tables[split].select(INDEX_COLUMNS) for split in SPLITS]
        return cls(pa.concat_tables(parts), np.repeat(range(len(parts)), list(map(len, parts))), read_texts)

    def sample(self, rows: np.ndarray, most: int) -> dict[str, list[Any]]:
        """Returns at most `most` of the given rows, with their texts."""
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:most])
        columns: dict[str, list[Any]] = collections.defaultdict(list, self.table.take(rows).to_pydict())
        for split in np.unique(self.splits[rows]):
            numbers = rows[self.splits[rows] == split] - np.searchsorted(self.splits, split)
            for name, texts in self.read_texts(SPLITS[split], numbers).items():
                columns[name] += texts
        return dict(columns)


def check_gate_settings(task: Task, settings: GateSettings) -> None:
    """Raises InputError for a limit that could never be checked, before any time is spent on training."""
    names = task.with_positive_class(settings.positive_class).metric_names()
    for setting in ("floors", "ceilings"):
        for name in (name for name in getattr(settings, setting) if name not in names):
            raise InputError(
                f"{setting}.{name}: this job has no such metric. It has {', '.join(names)}."
                + task.how_to_get_metric(name)
            )
    if settings.class_floor is not None and not task.label_reader.has_classes:
        raise InputError("class_floor: this task has no classes. Leave the setting out.")


def check_data(
    profile: Mapping[str, Any], rows: LabelledRows, live: JudgedModel | None, allow_leaks: bool
) -> tuple[list[Finding], LabelRecord]:
    """Returns the findings, and the record of these rows that the candidate will keep."""
    task, labels = task_for(profile), rows.table[LABEL].to_pylist()
    keys = rows.table[NEAR_COPY_KEY].to_numpy()
    distinct = distinct_rows(keys, task.label_reader.codes(labels))
    record = LabelRecord.of(keys[distinct], [labels[row] for row in distinct], task.label_reader)
    findings = [Finding(profile["data"]["giveaway"], not allow_leaks)] if profile["data"]["giveaway"] else []
    if not live:
        return findings, record
    if not live.does_same_job(dict(profile)):
        then, now = (f"{one['task']} on {' and '.join(one['inputs'])}" for one in (live.manifest, profile))
        message = f"The live model does {then}, and this data is for {now}, so its clients would break."
        return [*findings, Finding(f"{message} Give this job another --out.", severe=True)], record
    if task.label_reader.has_classes:
        findings += _check_labels(profile, record, live)
        # One cause is enough, and the live model's answers take time.
        if not any(finding.severe for finding in findings):
            findings += _check_new_rows(task, rows, distinct, live, allow_leaks)
    return findings + drift(profile, live.manifest, live.label_map), record


def _check_labels(profile: Mapping[str, Any], record: LabelRecord, live: JudgedModel) -> Iterator[Finding]:
    before = _class_counts(live)
    missing = missing_classes(before, profile["label_counts"])
    if live.label_record:
        yield from check_known_texts(
            live.label_record.renamed(live.label_map, record.classes), record, missing
        )
    yield from check_classes(
        before, record.counts() if live.label_record else profile["label_counts"], missing
    )


def _class_counts(live: JudgedModel) -> dict[str, int]:
    """Returns the size of each class that the live version was trained on, under its current name."""
    counts = live.manifest["label_counts"]
    if live.label_record:
        counts = {name: count for name, count in live.label_record.counts().items() if counts.get(name)}
    spelling: dict[str, str] = {}
    renamed: collections.Counter[str] = collections.Counter()
    for old, count in counts.items():
        if name := live.label_map(old):
            renamed[spelling.setdefault(label_key(name), name)] += count
    return dict(renamed)


def _check_new_rows(
    task: Task, rows: LabelledRows, distinct: np.ndarray, live: JudgedModel, allow_leaks: bool
) -> Iterator[Finding]:
    """Asks the live model about the rows that its record does not cover, whichever split they are in."""
    keys = {name: rows.table[name].to_numpy() for name in (KEY, NEAR_COPY_KEY)}
    seen = live.has_seen(keys)
    if live.label_record:
        known = np.isin(keys[NEAR_COPY_KEY], live.label_record.keys)
    else:
        # Release 0.3 kept no labels, so the model's answers stand in for them. Nor did it list its test rows,
        # which would outnumber the new ones.
        known, seen = np.zeros_like(seen), seen | ((rows.splits == TEST) & seen.any())
    most = max(_SAMPLE_ROWS, _ROWS_PER_CLASS * len(task.labels))
    is_new = ~(known | seen)[distinct]
    new = rows.sample(distinct[is_new], most)
    if not allow_leaks and is_new.any() and not is_new.all():
        earlier = rows.sample(distinct[~is_new], label_leakage.sample_size(len(task.labels)))
        if message := label_leakage.find_label_leakage(new, task.label_reader, earlier):
            yield Finding(message, severe=True)
            return
    samples = {
        "new rows": new,
        "rows that it was trained on": rows.sample(distinct[(seen & ~known)[distinct]], most),
    }
    sets = []
    for what, sample in ((what, sample) for what, sample in samples.items() if sample[LABEL]):
        predictions, files = live.predict(sample), np.array(sample["file"])
        sets.append((task.prediction_records(predictions, sample), what))
        for file, count in collections.Counter(sample["file"]).items():
            if sample is new and _FEWEST_FILE_ROWS <= count < len(files):
                own = np.flatnonzero(files == file)
                sets.append(
                    (task.prediction_records(take(predictions, own), take(sample, own)), f"{what} of {file}")
                )
    check = AgreementCheck(live, _class_counts(live), max(len(sets), 1))
    for calls, what in sets:
        yield from check.check(calls, what)
