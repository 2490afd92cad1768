"""The choice of the exits and their threshold."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from models.early_exit.fitting import choose_exits, with_exits
from models.encoders.checkpoint import open_checkpoint
from models.settings import TrainingSettings
from models.tasks import TASKS
from models.training.job import Job
from preprocessing.tokenization.sequences import Layout
from preprocessing.tokenization.tokenizer import Tokenizer
from tests.toys import messages


@given(seed=st.integers(0, 1000), allowed=st.integers(0, 6), noise=st.floats(0, 1))
def test_no_more_answers_change_than_allowed(seed, allowed, noise):
    rng = np.random.default_rng(seed)
    confidence = rng.uniform(size=(3, 200)).round(2)
    differs = rng.uniform(size=(3, 200)) < noise * (1.05 - confidence)
    kept, threshold, exit_of_row = choose_exits(confidence, differs, allowed, 0.5)
    leaving = np.flatnonzero(exit_of_row < len(kept))
    taken = np.array(kept, int)[exit_of_row[leaving]]
    assert threshold >= 0.5 and differs[taken, leaving].sum() <= allowed
    assert (confidence[taken, leaving] >= threshold).all()


def test_the_threshold_lies_just_above_the_first_change_too_many():
    confidence = np.array([[0.99, 0.97, 0.95, 0.93, 0.91, 0.85]])
    differs = np.array([[False, True, False, True, False, False]])
    kept, threshold, exit_of_row = choose_exits(confidence, differs, 1, 0.8)
    assert (kept, threshold, exit_of_row.tolist()) == ([0], pytest.approx(0.94), [0, 0, 0, 1, 1, 1])


def fitted(encoder, task, rows):
    checkpoint, (texts, labels) = open_checkpoint(str(encoder)), zip(*rows, strict=True)
    task = TASKS[task]({name: 1 for label in labels for name in TASKS[task].label_reader.class_names(label)})
    columns = [Tokenizer(checkpoint.vocabulary).tokenize(tf.constant(texts))]
    split = task.objective.examples(Layout(checkpoint.vocabulary, 16), columns, labels)
    job = Job.of(checkpoint, task, 16, [split, split], TrainingSettings(freeze_encoder=True))
    best = job.run(None).best
    return task, best, *with_exits(job.backbone, best, split, split)


@pytest.mark.parametrize(("name", "label"), [("classification", "{}"), ("multilabel", '["{}"]')])
def test_easy_texts_leave_early_with_the_same_answers(encoder, name, label):
    task, full, model, early_exit = fitted(
        encoder, name, [(text, label.format(y)) for text, y in messages(600)]
    )
    before, after = (task.head.predictions(one.outputs, one.validation) for one in (full, model))
    changed = (before[task.head.answer_output] != after[task.head.answer_output]).reshape(600, -1).any(1)
    assert early_exit.mean_layers < 0.5 and early_exit.changed == changed.sum() <= 2
    assert all(model.weights[name] is value for name, value in full.weights.items())


@pytest.mark.parametrize(
    "rows",
    [messages(300), messages(900, topics=["billing"]) + messages(40, topics=["bug"])],
    ids=["few rows", "few rows of the rare class"],
)
def test_too_few_validation_rows_give_no_exits(encoder, rows):
    _, full, model, early_exit = fitted(encoder, "classification", rows)
    assert early_exit is None and model is full
