"""Runs the data gate's checks, which compare new data with the live model's and need no training."""

import collections
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from common.errors import InputError
from evaluation.data_gate.drift import check_drift
from evaluation.data_gate.finding import Finding
from evaluation.data_gate.label_agreement import AgreementCheck
from evaluation.data_gate.label_changes import check_classes, check_known_texts, missing_classes
from evaluation.data_gate.label_record import LabelRecord
from evaluation.evaluated_model import PushedModel
from evaluation.settings import GateSettings
from models.tasks import task_for
from models.tasks.base import Task
from preprocessing.datasets import label_leakage
from preprocessing.datasets.near_copies import distinct_rows
from preprocessing.features import INDEX_COLUMNS, KEY, LABEL, NEAR_COPY_KEY
from preprocessing.hashing import SPLITS, TEST
from preprocessing.label_names import label_key
from preprocessing.labels.base import Rows, take_rows
from registry.records import JobProfile

# The live model scores samples of up to this many rows, or this many for each class if that is more.
_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CLASS = 3000, 30
# A file with this many sampled rows is also tested alone, because good files could hide a bad one.
_MIN_FILE_ROWS = 30


@dataclass(frozen=True)
class LabelledRows:
    """The rows of all splits, concatenated. Their texts are read only on demand."""

    table: pa.Table  # the columns in INDEX_COLUMNS
    splits: np.ndarray  # each row's index into SPLITS
    # Takes a split and ascending row numbers in it, and returns those rows' text columns.
    read_texts: Callable[[str, np.ndarray], Rows]

    @classmethod
    def of(cls, tables: Mapping[str, pa.Table], read_texts: Callable[[str, np.ndarray], Rows]) -> Self:
        parts = [tables[split].select(INDEX_COLUMNS) for split in SPLITS]
        return cls(pa.concat_tables(parts), np.repeat(range(len(parts)), list(map(len, parts))), read_texts)

    def sample(self, rows: np.ndarray, max_rows: int) -> dict[str, list[Any]]:
        """Returns a random sample of the rows at the indices `rows`, with their texts."""
        rows = np.sort(np.random.default_rng(0).permutation(rows)[:max_rows])
        columns: dict[str, list[Any]] = collections.defaultdict(list, self.table.take(rows).to_pydict())
        for split in np.unique(self.splits[rows]):
            numbers = rows[self.splits[rows] == split] - np.searchsorted(self.splits, split)
            for name, texts in self.read_texts(SPLITS[split], numbers).items():
                columns[name] += texts
        return dict(columns)


def check_gate_settings(task: Task, settings: GateSettings) -> None:
    """Raises InputError for a floor or ceiling that does not apply to the task, before training starts."""
    names = task.with_positive_class(settings.positive_class).metrics.metric_names()
    for setting in ("floors", "ceilings"):
        for name in (name for name in getattr(settings, setting) if name not in names):
            raise InputError(
                f"{setting}.{name}: this job has no such metric. It has {', '.join(names)}."
                + task.metrics.how_to_get_metric(name)
            )
    if settings.class_floor is not None and not task.label_reader.has_classes:
        raise InputError("class_floor: this task has no classes. Leave the setting out.")


def check_data(
    profile: JobProfile, rows: LabelledRows, live: PushedModel | None, allow_leaks: bool
) -> tuple[list[Finding], LabelRecord]:
    """Returns the findings, and the record of these rows' labels that is stored with the candidate."""
    task, labels = task_for(profile), rows.table[LABEL].to_pylist()
    keys = rows.table[NEAR_COPY_KEY].to_numpy()
    distinct = distinct_rows(keys, task.label_reader.label_codes(labels))
    record = LabelRecord.of(keys[distinct], [labels[row] for row in distinct], task.label_reader)
    leakage = profile.data.giveaway
    findings = [Finding(leakage, severe=not allow_leaks)] if leakage else []
    if not live:
        return findings, record
    if not live.has_same_task_and_inputs(profile):
        before, now = (f"{job.task} on {' and '.join(job.inputs)}" for job in (live.manifest, profile))
        message = f"The live model does {before}, and this data is for {now}, so its clients would break."
        return [*findings, Finding(f"{message} Give this job another --out.", severe=True)], record
    if task.label_reader.has_classes:
        findings += _check_labels(profile, record, live)
        # Running the live model is slow, so this is skipped if the run will stop anyway.
        if not any(finding.severe for finding in findings):
            findings += _check_new_rows(task, rows, distinct, live, allow_leaks)
    return findings + check_drift(profile, live.manifest, live.label_map), record


def _check_labels(profile: JobProfile, record: LabelRecord, live: PushedModel) -> Iterator[Finding]:
    before = _class_counts(live)
    missing = missing_classes(before, profile.label_counts)
    if live.label_record:
        live_record = live.label_record.renamed(live.label_map, record.classes)
        yield from check_known_texts(live_record, record, missing)
    now = record.counts() if live.label_record else profile.label_counts
    yield from check_classes(before, now, missing)


def _class_counts(live: PushedModel) -> dict[str, int]:
    """Returns the size of each class that the live version was trained on, under its current name."""
    counts = live.manifest.label_counts
    if live.label_record:
        counts = {name: count for name, count in live.label_record.counts().items() if counts.get(name)}
    spellings: dict[str, str] = {}
    renamed: collections.Counter[str] = collections.Counter()
    for old_name, count in counts.items():
        if name := live.label_map(old_name):
            renamed[spellings.setdefault(label_key(name), name)] += count
    return dict(renamed)


def _check_new_rows(
    task: Task, rows: LabelledRows, distinct: np.ndarray, live: PushedModel, allow_leaks: bool
) -> Iterator[Finding]:
    """Checks the rows that the live version's label record lacks, in any split, against its predictions."""
    keys = {name: rows.table[name].to_numpy() for name in (KEY, NEAR_COPY_KEY)}
    seen = live.has_seen(keys)
    if live.label_record:
        recorded = np.isin(keys[NEAR_COPY_KEY], live.label_record.keys)
    else:
        # Release 0.3 stored no labels, so the model's predictions stand in for them. It did not list its
        # test rows either. They would outnumber the new rows, so the test split counts as seen.
        recorded, seen = np.zeros_like(seen), seen | ((rows.splits == TEST) & seen.any())
    max_rows = max(_SAMPLE_ROWS, _SAMPLE_ROWS_PER_CLASS * len(task.labels))
    is_new = ~(recorded | seen)[distinct]
    new_rows = rows.sample(distinct[is_new], max_rows)
    if not allow_leaks and is_new.any() and not is_new.all():
        old_rows = rows.sample(distinct[~is_new], label_leakage.sample_size(len(task.labels)))
        if message := label_leakage.find_label_leakage(new_rows, task.label_reader, old_rows):
            yield Finding(message, severe=True)
            return
    unrecorded_rows = rows.sample(distinct[(seen & ~recorded)[distinct]], max_rows)
    subsets = []
    for description, sample in (("new rows", new_rows), ("rows that it was trained on", unrecorded_rows)):
        if not sample[LABEL]:
            continue
        predictions, files = live.predict(sample), np.array(sample["file"])
        subsets.append((task.metrics.prediction_records(predictions, sample), description))
        for file, count in collections.Counter(sample["file"]).items():
            if sample is new_rows and _MIN_FILE_ROWS <= count < len(files):
                in_file = np.flatnonzero(files == file)
                records = task.metrics.prediction_records(
                    take_rows(predictions, in_file), take_rows(sample, in_file)
                )
                subsets.append((records, f"{description} of {file}"))
    agreement = AgreementCheck(live, _class_counts(live), max(len(subsets), 1))
    for records, description in subsets:
        yield from agreement.check(records, description)
