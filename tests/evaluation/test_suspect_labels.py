"""Tests the search for wrong labels, from the frozen encoder's features to the list of suspects."""

import collections
import io
import random

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from common.spreadsheet import write_rows
from evaluation.suspect_labels import find_suspects
from models.encoders.checkpoint import open_checkpoint
from models.settings import TrainingSettings
from models.tasks import TASKS
from models.tasks.label_noise import LIKELY_WRONG, probability_wrong
from models.training.job import Job
from preprocessing.features import KEY, LABEL, ROW
from preprocessing.tokenization.sequences import Layout
from preprocessing.tokenization.tokenizer import Tokenizer
from tests.toys import messages


def suspects_in(encoder, task, rows, max_length=16, seen=False):
    """Trains a frozen model and returns its suspects. The last 60 rows are the validation split."""
    checkpoint, parts = open_checkpoint(str(encoder)), (rows[:-60], rows[-60:])
    layout, tokenizer = Layout(checkpoint.vocabulary, max_length), Tokenizer(checkpoint.vocabulary)
    texts, labels = ([[row[side] for row in part] for part in parts] for side in (0, 1))
    splits = [
        task.objective.examples(layout, [tokenizer.tokenize(tf.constant(split_texts))], split_labels)
        for split_texts, split_labels in zip(texts, labels, strict=True)
    ]
    trained = Job.of(checkpoint, task, max_length, splits, TrainingSettings(freeze_encoder=True)).run(None)
    columns = [{LABEL: part, KEY: np.arange(len(part)), ROW: np.arange(len(part))} for part in labels]
    return find_suspects(task, trained.out_of_fold, columns, np.arange(len(rows) if seen else 0))


def test_mislabelled_duplicates_are_suspects_but_the_only_row_of_a_class_is_not(encoder):
    rows = [("zebra walrus", "zoo"), *[("refund invoice charge card price", "bug")] * 30, *messages(400)]
    task = TASKS["classification"](collections.Counter(label for _, label in rows))
    found = suspects_in(encoder, task, rows)
    listed = {
        suspect["row"]: suspect["suggested"] for suspect in found["rows"] if suspect["split"] == "train"
    }
    assert 0 not in listed and {listed.get(row) for row in range(1, 31)} == {"billing"}
    assert found["checked"] == len(rows) - 1
    assert suspects_in(encoder, task, rows, seen=True) == {"checked": 0, "rows": []}


@pytest.mark.parametrize("options", [{}, {"class_weights": "balanced"}])
@pytest.mark.parametrize("rare_fraction", [0.5, 0.05])
def test_a_weak_model_s_mistakes_are_not_listed_but_planted_labels_are(rare_fraction, options):
    rng, rows = np.random.default_rng(0), 4000
    task = TASKS["classification"](
        {"common": round(rows * (1 - rare_fraction)), "rare": round(rows * rare_fraction)}, options
    )

    def listed(std, planted):
        logits = rng.normal(np.log(rare_fraction / (1 - rare_fraction)), std, rows)
        targets = ((rng.random(rows) < scipy.special.expit(logits)) ^ planted).astype(np.int32)
        outputs = np.column_stack([np.zeros(rows), logits]) + np.log(
            task.objective.loss_weights(np.arange(2))
        )
        return probability_wrong(task.objective.label_likelihoods(outputs, targets)) > LIKELY_WRONG

    assert not listed(1.5, np.zeros(rows, bool)).any()
    planted = rng.random(rows) < 0.04
    found = listed(12, planted)
    assert planted[found].mean() > 0.7 and found[planted].mean() > 0.5


def test_only_an_outlier_is_a_suspect_in_regression(encoder):
    rng = random.Random(0)
    rows = [(text, str(10 * (label == "bug") + rng.gauss(0, 3))) for text, label in messages(400)]
    rows[5] = (rows[5][0], "60")
    found = suspects_in(encoder, TASKS["regression"]({}, {"mean": 3, "spread": 5}), rows)["rows"]
    assert found[0]["row"] == 5 and len(found) < 10


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_a_text_split_into_windows_is_listed_once_under_its_row_number(encoder, task):
    encode_label = (lambda name: name) if task == "classification" else (lambda name: f'["{name}"]')
    rows = [(f"{text} {text}", encode_label(label)) for text, label in messages(400)]
    rows[200] = ("crash error freeze slow blank " * 4, encode_label("billing"))
    task = TASKS[task](dict.fromkeys(("billing", "bug", "delivery"), 1), {"windows": True})
    found = [
        (suspect["split"], suspect["row"])
        for suspect in suspects_in(encoder, task, rows, max_length=10)["rows"]
    ]
    assert ("train", 200) in found[:3] and len(set(found)) == len(found)


def test_any_text_can_be_written_to_a_table():
    write_rows(file := io.StringIO(), [["a\0b", "@x", "-1"]])
    assert file.getvalue() == "a\ufffdb,'@x,-1\r\n"
