"""Tests the data gate's label checks, for each task that has classes, against a perfect live model."""

import json

import numpy as np
import pyarrow as pa
import pytest

from evaluation.data_gate.checks import LabelledRows, check_data
from evaluation.data_gate.label_changes import check_classes, missing_classes
from evaluation.evaluated_model import EvaluatedModel
from preprocessing.label_names import LabelMap
from preprocessing.labels.by_task import label_reader_for
from tests.records import SCORES, toy_manifest

CLASSES = ["alpha", "beta", "gamma", "delta"]
OLD, NEW = range(400), range(400, 560)
LABEL_ENCODERS = {
    "classification": str,
    "multilabel": lambda name: json.dumps([name]),
    "tagging": lambda name: json.dumps({"spans": [[0, 1, name]], "words": False}),
}


class Job:
    def __init__(self, task, confidence=0.98):
        self.task, self._confidence = task, confidence
        profile, rows = self._profile_and_rows(self.rows(OLD))
        _, record = check_data(profile, rows, None, False)
        slices = [SCORES | {"by": "class", "value": name} for name in CLASSES]
        self.manifest = profile.to_json() | {"gate": {"slices": slices}}
        self.record = record

    def rows(self, numbers, renames=(), file="rows.csv"):
        """Returns (number, label, file) rows. The number is the text, and its true class is number % 4."""
        renames = dict(renames)
        return [(number, renames.get(CLASSES[number % 4], CLASSES[number % 4]), file) for number in numbers]

    def severe_messages(self, rows, label_map=(), old_release=False):
        confusions = None if old_release else [[name, name, 10] for name in CLASSES]
        manifest = toy_manifest(**self.manifest, confusions=confusions)
        trained = np.array([number for number in OLD if number % 10 != 9])
        live = EvaluatedModel(
            manifest,
            self._call_signature,
            trained,
            None if old_release else self.record,
            LabelMap(dict(label_map)),
        )
        findings, _ = check_data(*self._profile_and_rows(rows), live, allow_leaks=False)
        return " ".join(finding.message for finding in findings if finding.severe)

    def _profile_and_rows(self, rows):
        numbers, names, files = zip(*rows, strict=True)
        table = pa.table(
            {"file": files, "line": numbers, "label": list(map(LABEL_ENCODERS[self.task], names))}
            | dict.fromkeys(("key", "near_copy_key"), numbers)
        )
        last_digit = np.array(numbers) % 10
        tables = {
            "train": table.filter(last_digit < 8),
            "validation": table.filter(last_digit == 8),
            "test": table.filter(last_digit == 9),
        }
        profile = toy_manifest(
            task=self.task,
            label_counts=label_reader_for(self.task).count_classes(tables["train"]["label"]),
            data={"distinct_training_texts": len(rows)},
        )

        def read_texts(split, indices):
            return {"text": list(map(str, tables[split]["line"].take(indices).to_pylist()))}

        return profile, LabelledRows.of(tables, read_texts)

    def _call_signature(self, texts, signature):
        codes, count = np.array(list(map(int, texts["text"]))) % 4, len(texts["text"])
        names, score = np.array(CLASSES, object), np.full(count, self._confidence)
        if self.task == "tagging":
            spans = {"starts": np.zeros(count, int), "ends": np.ones(count, int), "types": names[codes]}
            spans |= {"entities": names[codes], "scores": score}
            return {name: values[:, None] for name, values in spans.items()} | {"count": np.ones(count, int)}
        selected = np.eye(4, dtype=bool)[codes]
        return {
            "label": names[codes],
            "score": score,
            "labels": np.tile(names, (count, 1)),
            "probabilities": np.where(selected, self._confidence, (1 - self._confidence) / 3),
            "selected": selected,
        }


@pytest.fixture(params=LABEL_ENCODERS)
def job(request):
    return Job(request.param)


SWAP = {"alpha": "beta", "beta": "alpha"}


@pytest.mark.parametrize("old_release", [False, True])
def test_a_swap_is_stopped_wherever_it_is_and_names_both_classes(job, old_release):
    assert not job.severe_messages(job.rows([*OLD, *NEW]), old_release=old_release)
    for rows in (job.rows(OLD, SWAP), job.rows(OLD) + job.rows(NEW, SWAP), job.rows(range(400, 800), SWAP)):
        message = job.severe_messages(rows, old_release=old_release)
        assert all(word in message for word in ("swapped", "'alpha'", "'beta'")) and "gamma" not in message


def test_a_bad_file_is_not_hidden_by_later_good_ones(job):
    rows = job.rows(OLD) + job.rows(NEW, SWAP, "week-2.csv") + job.rows(range(600, 2600), file="week-3.csv")
    assert "swapped in the new rows of week-2.csv" in job.severe_messages(rows)


@pytest.mark.parametrize("target", ["omega", "beta"])
def test_a_rename_or_merge_must_be_declared(job, target):
    change = {"alpha": target}
    assert f"--set label_map.alpha={target}" in job.severe_messages(job.rows([*OLD, *NEW], change))
    assert f"'{target}'" in job.severe_messages(job.rows(OLD) + job.rows(NEW, change))
    for old_release in (False, True):
        assert not job.severe_messages(job.rows([*OLD, *NEW], change), change, old_release)


def test_a_missing_class_must_be_declared(job):
    rows = [row for row in job.rows([*OLD, *NEW]) if row[1] != "gamma"]
    assert "lacks 1 class of the live version: 'gamma'" in job.severe_messages(rows)
    assert not job.severe_messages(rows, {"gamma": None})
    assert "'gamma' has 2 rows, down from 100" in job.severe_messages(rows + job.rows([2, 6]))


def test_labels_that_are_shifted_by_a_row_are_stopped(job):
    assert "aligned" in job.severe_messages([(number, CLASSES[(number + 1) % 4], "") for number in OLD])


def test_corrections_and_a_new_class_pass(job):
    assert not job.severe_messages(job.rows(OLD[:20], SWAP) + job.rows(OLD[20:]) + job.rows(NEW))
    # The live model predicts "alpha" for the new class, but "alpha" still has its own rows.
    assert not job.severe_messages(
        job.rows([*OLD, *NEW]) + job.rows(range(1000, 1400, 4), {"alpha": "omega"})
    )


def test_hard_examples_that_the_live_model_gets_wrong_are_not_a_swap():
    job = Job("classification", confidence=0.55)
    assert not job.severe_messages(job.rows(OLD) + job.rows(NEW, SWAP))


def test_a_rare_class_may_drop_out_of_a_window():
    before, now = {"a": 500, "b": 500, "rare": 2}, {"A": 500, "b": 500}
    findings = list(check_classes(before, now, missing_classes(before, now)))
    assert [finding.severe for finding in findings] == [False, True]
    assert "'rare'" in findings[0].message and "now mostly spelled 'A'" in findings[1].message
