"""Suspect labels, from the frozen encoder's features to the list."""

import collections
import io
import random

import numpy as np
import pytest
import scipy.special
import tensorflow as tf

from common.spreadsheet import write_rows
from evaluation.suspect_labels import suspects
from models.encoders.checkpoint import open_checkpoint
from models.settings import TrainingSettings
from models.tasks import TASKS
from models.tasks.label_noise import LIKELY_WRONG, probability_wrong
from models.training.job import Job
from preprocessing.tokenization.sequences import Layout
from preprocessing.tokenization.tokenizer import Tokenizer
from tests.toys import messages


def doubted(encoder, task, rows, max_length=16, unseen=True):
    """The last 60 rows validate."""
    checkpoint, parts = open_checkpoint(str(encoder)), (rows[:-60], rows[-60:])
    layout, tokenizer = Layout(checkpoint.vocabulary, max_length), Tokenizer(checkpoint.vocabulary)
    texts, labels = ([[row[side] for row in part] for part in parts] for side in (0, 1))
    splits = [
        task.examples(layout, [tokenizer.pieces(tf.constant(own))], given)
        for own, given in zip(texts, labels, strict=True)
    ]
    trained = Job.of(checkpoint, task, max_length, splits, TrainingSettings(freeze_encoder=True)).run(None)
    return suspects(task, trained.out_of_fold, labels, [np.full(len(part), unseen) for part in parts])


def test_copies_do_not_vouch_for_each_other_and_a_lone_class_is_not_doubted(encoder):
    rows = [("zebra walrus", "zoo"), *[("refund invoice charge card price", "bug")] * 30, *messages(400)]
    task = TASKS["classification"](collections.Counter(label for _, label in rows))
    found = doubted(encoder, task, rows)
    listed = {one["row"]: one["suggested"] for one in found["rows"] if one["split"] == "train"}
    assert 0 not in listed and {listed.get(row) for row in range(1, 31)} == {"billing"}
    assert found["checked"] == len(rows) - 1
    assert doubted(encoder, task, rows, unseen=False) == {"checked": 0, "rows": []}


@pytest.mark.parametrize("options", [{}, {"class_weights": "balanced"}])
@pytest.mark.parametrize("rare_share", [0.5, 0.05])
def test_a_weak_model_s_mistakes_are_not_listed_but_planted_labels_are(rare_share, options):
    random, rows = np.random.default_rng(0), 4000
    task = TASKS["classification"](
        {"common": round(rows * (1 - rare_share)), "rare": round(rows * rare_share)}, options
    )

    def listed(spread, planted):
        logits = random.normal(np.log(rare_share / (1 - rare_share)), spread, rows)
        targets = ((random.random(rows) < scipy.special.expit(logits)) ^ planted).astype(np.int32)
        outputs = np.column_stack([np.zeros(rows), logits]) + np.log(task.weights(np.arange(2)))
        return probability_wrong(task.label_likelihoods(outputs, targets)) > LIKELY_WRONG

    assert not listed(1.5, np.zeros(rows, bool)).any()
    planted = random.random(rows) < 0.04
    found = listed(12, planted)
    assert planted[found].mean() > 0.7 and found[planted].mean() > 0.5


def test_only_a_wild_number_is_doubted(encoder):
    chance = random.Random(0)
    rows = [(text, str(10 * (label == "bug") + chance.gauss(0, 3))) for text, label in messages(400)]
    rows[5] = (rows[5][0], "60")
    found = doubted(encoder, TASKS["regression"]({}, {"mean": 3, "spread": 5}), rows)["rows"]
    assert found[0]["row"] == 5 and len(found) < 10


@pytest.mark.parametrize("task", ["classification", "multilabel"])
def test_a_text_in_windows_is_doubted_once_and_by_its_own_row(encoder, task):
    spell = (lambda name: name) if task == "classification" else (lambda name: f'["{name}"]')
    rows = [(f"{text} {text}", spell(label)) for text, label in messages(400)]
    rows[200] = ("crash error freeze slow blank " * 4, spell("billing"))
    task = TASKS[task](dict.fromkeys(("billing", "bug", "delivery"), 1), {"windows": True})
    found = [(one["split"], one["row"]) for one in doubted(encoder, task, rows, max_length=10)["rows"]]
    assert ("train", 200) in found[:3] and len(set(found)) == len(found)


def test_any_text_can_be_written_to_a_table():
    write_rows(file := io.StringIO(), [["a\0b", "@x", "-1"]])
    assert file.getvalue() == "a\ufffdb,'@x,-1\r\n"
