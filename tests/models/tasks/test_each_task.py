"""What is particular to one task, without a pipeline."""

import collections
import dataclasses
import json
import random

import numpy as np
import pytest
import scipy.special
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from common.errors import InputError
from evaluation.gate import Evidence, judge
from evaluation.paired import PairedComparison
from evaluation.settings import GateSettings
from models.encoders.checkpoint import open_checkpoint
from models.hardware import Hardware
from models.settings import ModelSettings, TrainingSettings
from models.tasks import TASKS
from models.training.backbones import EncoderBackbone
from models.training.checkpointing import TrainingCheckpoints
from models.training.learner import Learner
from models.training.loop import Schedule
from models.training.recipe import compact, fit
from preprocessing.batching.masking import NEXT, WORD
from preprocessing.labels.spans import spans_of_tags
from preprocessing.tokenization.sequences import Layout, Pieces
from preprocessing.tokenization.tokenizer import Tokenizer
from tests.toys import messages, toy_weights, write_encoder

ALONE = Hardware(tf.distribute.get_strategy(), tf.float32, False, "")


@pytest.fixture(scope="module")
def checkpoint(encoder):
    return open_checkpoint(str(encoder))


def examples(checkpoint, task, columns, labels, max_length=16):
    tokenizer = Tokenizer(checkpoint.vocabulary)
    parts = [tokenizer.pieces(tf.constant(column), offsets=True) for column in columns]
    return task.examples(Layout(checkpoint.vocabulary, max_length), parts, labels)


@settings(max_examples=25)
@given(
    lengths=st.lists(st.tuples(st.integers(0, 30), st.integers(0, 90)), min_size=1), limit=st.integers(8, 24)
)
def test_windows_fit_and_each_piece_is_central_in_just_one(checkpoint, lengths, limit):
    parts = [
        Pieces(tf.ragged.range(list(column)) + 1000 * side)
        for side, column in enumerate(zip(*lengths, strict=True), 1)
    ]
    for used in (parts, parts[1:]):
        windows = Layout(checkpoint.vocabulary, limit).windows(used)
        assert max(windows.token_ids.row_lengths()) <= limit
        assert set(windows.example_index.numpy()) == set(range(len(lengths)))
        np.testing.assert_array_equal(windows.token_ids.values[windows.central], parts[1].ids.values)


def test_masks_are_fresh_and_follow_bert_s_shares(checkpoint):
    texts = [text for text, _ in messages(3000)]
    split = examples(checkpoint, TASKS["mlm"]({}), [texts], [""] * len(texts))
    again = split.redraw(np.random.default_rng(1))
    ids, _ = Tokenizer(checkpoint.vocabulary).encode([tf.constant(texts)], 16)
    true, output_positions, shown = ids.values.numpy(), again.rows.output_positions, again.rows.token_ids
    np.testing.assert_array_equal(again.targets[:, 0], true[output_positions])
    np.testing.assert_array_equal(shown[~output_positions], true[~output_positions])
    assert (
        true[output_positions].min() > 4
        and (output_positions & split.rows.output_positions).sum() < 0.2 * output_positions.sum()
    )
    assert output_positions.sum() / (len(true) - 2 * len(texts)) == pytest.approx(0.15, abs=0.005)
    masked, kept = (
        shown[output_positions] == checkpoint.vocabulary.mask_id,
        shown[output_positions] == true[output_positions],
    )
    assert (masked.mean(), kept.mean()) == pytest.approx((0.8, 0.1), abs=0.02)


def test_half_of_the_second_halves_are_strangers(checkpoint):
    texts = [f"{word} " * 6 for word in ("refund", "parcel", "crash", "login") for _ in range(300)]
    split = examples(checkpoint, TASKS["mlm"]({}, {"next_sentence": True}), [texts], [""] * len(texts))
    ids = split.rows.token_ids.copy()
    ids[np.flatnonzero(split.rows.output_positions)[split.targets[:, 1] == WORD]] = split.targets[
        split.targets[:, 1] == WORD, 0
    ]
    rows, strangers = ids.reshape(len(texts), 9), split.targets[split.targets[:, 1] == NEXT, 0] > 0
    assert strangers.mean() == pytest.approx(0.5, abs=0.04)
    assert (rows[~strangers, 1] == rows[~strangers, 7]).all()
    assert np.mean(rows[strangers, 1] == rows[strangers, 7]) == pytest.approx(0.25, abs=0.05)


def test_entity_scores_equal_seqeval_s():
    from seqeval import metrics as seqeval

    chance, words = random.Random(0), ["@ana", "met", "bo's", "u.s.", "cy", "!"]
    true, found = (
        [chance.choices(["O", "O", "B-a", "I-a", "B-b", "I-b"], k=6) for _ in range(300)] for _ in range(2)
    )
    # The model's own words are finer, so its entities may end within a word, or lie in a word's later pieces.
    spans = [
        [(start, end - (end == 4), kind) for start, end, kind in spans_of_tags(words, tags)] for tags in found
    ]
    spans = [[*row, (11, 13, "a")] for row in spans]
    padded = np.array([row + [(0, 0, "")] * (8 - len(row)) for row in spans], object)
    predictions = dict(zip(("starts", "ends", "types"), np.moveaxis(padded, 2, 0), strict=True))
    rows = {
        "text": [" ".join(words)] * len(true),
        "label": [json.dumps({"spans": spans_of_tags(words, tags), "words": True}) for tags in true],
    }
    ours = TASKS["tagging"]({"a": 1, "b": 1}).metrics(predictions | {"count": list(map(len, spans))}, rows)
    assert [ours[name] for name in ("f1", "precision", "recall", "macro_f1")] == pytest.approx(
        [
            *(
                score(true, found)
                for score in (seqeval.f1_score, seqeval.precision_score, seqeval.recall_score)
            ),
            seqeval.f1_score(true, found, average="macro"),
        ]
    )


def test_a_window_without_the_whole_answer_points_at_its_first_token(checkpoint):
    context = "my " * 7 + "late parcel" + " so" * 12
    split = examples(
        checkpoint, TASKS["qa"]({}), [["why"] * 2, [context] * 2], ['[[21, "late parcel"]]', "[]"], 12
    )
    tokens = np.array(checkpoint.vocabulary.tokens)[split.rows.token_ids[split.rows.output_positions]]
    spans = list(zip(tokens[split.targets[:, 0]], tokens[split.targets[:, 1]], strict=True))
    assert spans == [("[CLS]", "[CLS]"), ("late", "parcel"), *[("[CLS]", "[CLS]")] * 6]


def test_answers_are_compared_as_squad_does():
    answers = np.array(["The Eiffel Tower!", "tower of london", "", "x"], object)
    labels = ['[[0, "Paris"], [9, "eiffel  tower"]]', '[[0, "a tower"]]', "[]", "[]"]
    metrics = TASKS["qa"]({}).metrics({"answer": answers}, {"label": labels})
    assert metrics == pytest.approx({"exact_match": 0.5, "f1": (1 + 0.5 + 1 + 0) / 4})


def test_a_trained_head_is_kept(tmp_path):
    kernel = np.random.default_rng(0).normal(size=(2, 32)).astype("f")
    write_encoder(tmp_path, toy_weights() | {"qa_outputs.weight": kernel, "qa_outputs.bias": np.ones(2, "f")})
    checkpoint, task, options = (
        open_checkpoint(str(tmp_path)),
        TASKS["qa"]({}),
        TrainingSettings(freeze_encoder=True),
    )
    split = examples(checkpoint, task, [["why"], ["my late parcel"]], ['[[3, "late"]]'])
    backbone = EncoderBackbone(checkpoint.architecture, task, "mean", 16)
    best = fit(
        backbone,
        checkpoint.weights("spans"),
        (split, split),
        ALONE,
        options,
        Schedule(1, 1e-3, 1),
        TrainingCheckpoints(None),
    ).best
    np.testing.assert_array_equal(best.weights["head/output/kernel"], kernel.T)
    assert not any(name.startswith("head/") for name in checkpoint.weights("words") | checkpoint.weights())


def test_each_label_gets_its_own_threshold_and_a_rare_one_the_shared():
    random_state, task = np.random.default_rng(0), TASKS["multilabel"](dict.fromkeys("abc", 1))
    targets = random_state.random((2000, 3)) < [0.5, 0.1, 0.001]
    outputs = 3 * targets + random_state.normal([-1.5, -4, -3], 0.5, targets.shape)
    figures = task.validate(outputs, targets)
    common, timid, rare = scipy.special.logit(figures["thresholds"]) * figures["temperature"]
    assert (common, timid) == pytest.approx((0, -2.5), abs=0.6) and timid < rare <= common


def test_a_repeated_partner_is_no_negative():
    task, vectors = TASKS["embedding"]({}), np.eye(3, dtype="f")[[0, 0, 1, 2]]
    figures = task.validate(np.hstack([vectors, vectors]), np.array([[1, 1], [2, 1], [3, 2], [4, 3]]))
    assert figures == pytest.approx({"loss": 0, "recall": 1}, abs=1e-6)
    assert task.validate(np.ones((3, 4), "f"), np.array([[1, 1], [2, 2], [3, 3]]))["recall"] == 0


def test_class_weights_move_the_decision(checkpoint):
    chance = random.Random(0)
    rows = [
        (text, "rare" if topic == "bug" and chance.random() < 0.3 else "usual")
        for text, topic in messages(900)
    ]
    shares = []
    for weights in (None, "balanced", {"RARE": 10}):
        task = TASKS["classification"](
            collections.Counter(label for _, label in rows), {"class_weights": weights}
        )
        texts, labels = zip(*rows, strict=True)
        split, backbone = (
            examples(checkpoint, task, [texts], labels),
            EncoderBackbone(checkpoint.architecture, task, "mean", 16),
        )
        options = TrainingSettings(freeze_encoder=True)
        best = fit(
            backbone,
            checkpoint.weights(),
            (split, split),
            ALONE,
            options,
            Schedule(1, 1e-3, 1),
            TrainingCheckpoints(None),
        ).best
        shares.append(
            np.mean(Learner(backbone, task, best.weights, ALONE, options).outputs(split).argmax(1) == 0)
        )
    assert shares[0] < 0.1 and min(shares[1:]) > 0.25
    with pytest.raises(InputError, match="no class 'rar'"):
        TASKS["classification"]({"rare": 1, "usual": 9}, {"class_weights": {"rar": 2}})


def beats_the_trivial_model(task, predictions, rows):
    weights = task.row_weights(rows)
    scores = (
        score(predictions, rows) * weights / weights.mean()
        for score in (task.row_scores, task.trivial_scores)
    )
    return not judge(Evidence("score", {"score": 0}, "", PairedComparison.of(*scores)), GateSettings()).faults


def test_no_constant_passes_for_a_regression():
    true = np.random.default_rng(0).lognormal(size=2000)
    task, rows = (
        TASKS["regression"]({}, {"mean": true.mean(), "spread": true.std()}),
        {"label": list(map(str, true))},
    )
    assert not any(
        beats_the_trivial_model(task, {"value": np.full(2000, one)}, rows) for one in np.arange(0, 3, 0.1)
    )
    assert beats_the_trivial_model(task, {"value": true * 0.8}, rows)


def test_a_useful_model_of_rare_labels_passes_and_a_silent_one_does_not():
    task, rows = TASKS["multilabel"]({"spam": 50}), {"label": ['["spam"]'] * 50 + ["[]"] * 950}
    for selected, passes in ((np.roll(np.arange(1000) < 55, 25), True), (np.zeros(1000, bool), False)):
        predictions = {
            "labels": np.full((1000, 1), "spam"),
            "selected": selected[:, None],
            "probabilities": np.ones((1000, 1)),
        }
        assert beats_the_trivial_model(task, predictions, rows) == passes


def test_a_setting_of_another_task_is_refused(checkpoint):
    with pytest.raises(InputError, match="class_weights: this setting does not apply to the task regression"):
        TASKS["regression"].choose_options(
            ModelSettings(task="regression", class_weights="balanced"), checkpoint, 1
        )


@pytest.mark.parametrize(
    ("name", "columns", "label"),
    [
        ("tagging", 1, '{"spans": [[0, 2, "a"]], "words": false}'),
        ("qa", 2, '[[0, "my"]]'),
        ("mlm", 1, ""),
    ],
)
def test_devices_and_filler_do_not_change_a_loss_by_token(checkpoint, two_devices, name, columns, label):
    task, options = TASKS[name]({"a": 1}), TrainingSettings(dropout=0, batch_size=8)
    split = examples(checkpoint, task, [[f"my {text}" for text, _ in messages(7)]] * columns, [label] * 7, 24)
    size = dataclasses.replace(checkpoint.architecture, dropout=0, attention_dropout=0)
    backbone, results = EncoderBackbone(size, task, "mean", 24), []
    weights, _, [split] = compact(backbone, checkpoint.weights(), (split,), options)
    for hardware in (ALONE, Hardware(two_devices, tf.float32, True, "")):
        learner = Learner(backbone, task, weights, hardware, options)
        losses = [learner.step(split, np.arange(7), 1e-3, 0) for _ in range(2)]
        results.append([*losses, task.validate(learner.outputs(split), split.targets)["loss"]])
    np.testing.assert_allclose(*results, rtol=1e-4)
    assert results[0][1] < results[0][0]
