import collections
import dataclasses
import os
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf

from models.encoders.checkpoint import open_checkpoint
from models.hardware import Hardware, best_precision, detect_hardware
from models.settings import TrainingSettings
from models.split import Split
from models.tasks.classification import Classification
from models.tasks.tagging.task import Tagging
from models.training.backbones import EncoderBackbone
from models.training.batch_source import InMemoryBatches
from models.training.checkpointing import TrainingCheckpoints
from models.training.interpolation import better_interpolations
from models.training.layer_cache import LayerCache
from models.training.learner import Learner
from models.training.loop import Attempt, Candidate, Schedule, learning_rate, train
from models.training.optimizer import AdamW
from models.training.recipe import Recipe, compact_embeddings, fit
from models.training.schedule import plan_training
from preprocessing.batching.packing import TokenRows
from preprocessing.tokenization.tokenizer import Tokenizer
from tests.toys import VOCABULARY, messages, toy_weights, write_encoder


class ClassifierJob:
    def __init__(self, encoder, rows=None, dropout=0.0):
        checkpoint, rows = open_checkpoint(str(encoder)), rows or messages(260)
        self.task = Classification(collections.Counter(label for _, label in rows))
        self.weights, tokenizer = checkpoint.weights(), Tokenizer(checkpoint.vocabulary)
        architecture = dataclasses.replace(
            checkpoint.architecture, dropout=dropout, attention_dropout=dropout
        )
        self.backbone = EncoderBackbone(architecture, self.task, "mean", 16)

        def split(part):
            texts, labels = zip(*part, strict=True)
            token_ids, segment_ids = tokenizer.encode([tf.constant(texts)], 16)
            tokens = TokenRows(
                token_ids.values.numpy(), segment_ids.values.numpy(), token_ids.row_splits.numpy()
            )
            return Split(tokens, self.task.objective.targets(labels))

        self.splits = split(rows[60:]), split(rows[:60])

    def learner(self, hardware=None, backbone=None, **options):
        settings = TrainingSettings(**options)
        weights, _, splits = compact_embeddings(self.backbone, self.weights, self.splits, settings)
        weights["head/output/kernel"] = np.random.default_rng(0).normal(size=(32, 3)).astype(np.float32)
        return Learner(
            backbone or self.backbone, self.task, weights, hardware or detect_hardware(settings, 32), settings
        ), splits

    def fit(self, checkpoints=None, **options):
        settings = TrainingSettings(**options)
        _, schedule = plan_training(
            self.backbone.architecture, self.task, 16, len(self.splits[0].rows), settings
        )
        recipe = Recipe(self.backbone, self.weights, self.splits, settings, schedule)
        return fit(recipe, detect_hardware(settings, 32), checkpoints or TrainingCheckpoints(None, 1e9))


@pytest.fixture(scope="module")
def job(encoder):
    return ClassifierJob(encoder)


def train_on_uneven_batches(learner, data):
    # An even batch, an odd one, and one so small that a replica gets nothing.
    losses = [learner.step(data, np.arange(*rows), 1e-3, 0) for rows in ((0, 32), (32, 39), (39, 40))]
    # The key's bias has no true gradient, and Adam turns its rounding noise into full steps.
    weights = {name: value for name, value in learner.weights().items() if "attention_in/bias" not in name}
    return weights | {"losses": np.array(losses), "features": learner.features(data.rows, np.arange(33))}


@pytest.fixture(scope="module")
def reference_update(job):
    learner, (data, _) = job.learner()
    return train_on_uneven_batches(learner, data)


def assert_same_update(learner, splits, expected):
    for name, value in train_on_uneven_batches(learner, splits[0]).items():
        np.testing.assert_allclose(value, expected[name], atol=2e-5, err_msg=name)


@pytest.mark.parametrize("xla", [False, True])
def test_two_devices_give_the_same_update_as_one(job, reference_update, two_devices, xla):
    assert two_devices.num_replicas_in_sync == 2
    assert_same_update(*job.learner(Hardware(two_devices, tf.float32, xla, "2 CPUs")), reference_update)


@pytest.mark.parametrize(("devices", "xla"), [(1, False), (1, True), (2, False), (2, True)])
def test_micro_batches_give_the_same_update_as_a_whole_batch(
    job, reference_update, two_devices, devices, xla
):
    strategy = two_devices if devices == 2 else tf.distribute.get_strategy()
    learner, splits = job.learner(Hardware(strategy, tf.float32, xla, "", gpu_memory=800_000))
    assert len(learner.prepare(splits[0], np.arange(32), 1e-3, 0)) > 2
    assert_same_update(learner, splits, reference_update)


def train_compiled(encoder, precision):
    job = ClassifierJob(encoder, dropout=0.1)
    learner, (data, validation) = job.learner(precision=precision, xla=True)
    before = job.task.objective.validate(learner.outputs(validation), validation.targets)
    attempt = Attempt("compiled", Schedule(epochs=6, peak_rate=1e-2, patience=6))
    train(learner, InMemoryBatches(data, 32, seed=0), validation, attempt)
    assert attempt.step == 42
    assert before["accuracy"] < 0.7 and attempt.best.validation["accuracy"] > 0.9
    assert {value.dtype for value in attempt.best.weights.values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize(("precision", "type_name"), [("bfloat16", "bf16["), ("float16", " f16[")])
@pytest.mark.long
def test_the_mixed_precision_xla_step_trains_with_few_compilations(encoder, tmp_path, precision, type_name):
    # XLA reads its flags once, and then writes out each program that it compiles.
    script = f"from {__name__} import train_compiled; train_compiled({str(encoder)!r}, {precision!r})"
    environment = os.environ | {"XLA_FLAGS": f"--xla_dump_to={tmp_path} --xla_dump_hlo_as_text"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
    programs = list(tmp_path.glob("*before_optimizations.txt"))
    steps = [path for path in programs if "gradients" in path.name]
    assert 1 <= len(steps) <= 3 and len(programs) <= 8
    assert type_name in steps[0].read_text()


def test_adamw_matches_its_formula_with_clipping_and_no_decay_on_biases():
    start = {"kernel": np.array([[1.0, -2.0]]), "bias": np.array([3.0])}
    variables = {name: tf.Variable(value, dtype=tf.float32) for name, value in start.items()}
    optimizer = AdamW(variables, rate_factors={}, weight_decay=0.25, clip_norm=1.0, scale_loss=False)
    expected, first, second = np.array([1.0, -2.0, 3.0]), 0, 0
    for step, gradient in enumerate(np.array([[3.0, 0.1, 4.0], [0.1, -0.2, 0.3]] * 5, np.float32), 1):
        optimizer.apply(
            {"kernel": tf.constant(gradient[None, :2]), "bias": tf.constant(gradient[2:])}, tf.constant(0.1)
        )
        gradient = gradient / max(np.linalg.norm(gradient), 1)
        first, second = 0.9 * first + 0.1 * gradient, 0.999 * second + 0.001 * gradient**2
        # The weight decay of eight steps is applied at once.
        expected = expected * ([0.8, 0.8, 1] if step == 8 else 1) - 0.1 * first / (1 - 0.9**step) / np.sqrt(
            second / (1 - 0.999**step)
        )
    np.testing.assert_allclose(
        [*variables["kernel"].numpy()[0], *variables["bias"].numpy()], expected, atol=1e-4
    )


def test_a_float16_overflow_skips_the_step_and_halves_the_scale():
    variable = tf.Variable([1.0])
    optimizer = AdamW({"bias": variable}, rate_factors={}, weight_decay=0, clip_norm=1.0, scale_loss=True)
    scale = float(optimizer.loss_scale)
    optimizer.apply({"bias": tf.constant([np.inf])}, tf.constant(0.1))
    assert (float(variable[0]), float(optimizer.loss_scale)) == (1.0, scale / 2)
    for _ in range(200):
        optimizer.apply({"bias": tf.constant([np.nan])}, tf.constant(0.1))
    optimizer.apply({"bias": tf.constant([1.0])}, tf.constant(0.1))
    assert float(variable[0]) == pytest.approx(0.9, abs=1e-4)


@pytest.mark.parametrize(
    ("capabilities", "precision"),
    [
        ([], "float32"),
        ([(6, 1)], "float32"),
        ([(7, 5)], "float16"),
        ([(9, 0), (7, 0)], "float16"),
        ([(8, 0)], "bfloat16"),
    ],
)
def test_precision_suits_the_oldest_gpu(capabilities, precision):
    assert best_precision(capabilities) == precision


@pytest.mark.parametrize(
    ("width", "rows", "options", "expected"),
    [
        (384, 3_000, {}, (0, 5, 1e-4)),
        (384, 9_000, {}, (2, 2, 3e-4)),
        (384, 9_000, {"frozen_layers": 0}, (0, 2, 1.5e-4)),
        (384, 9_000, {"frozen_layers": 0, "epochs": 3, "learning_rate": 1e-4}, (0, 3, 1e-4)),
        (384, 9_000, {"teacher": "large"}, (0, 6, 2e-4)),
        (768, 9_000, {}, (0, 3, 5e-5)),
    ],
)
def test_the_default_schedule(job, width, rows, options, expected):
    architecture = dataclasses.replace(job.backbone.architecture, width=width, layers=6)
    backbone, schedule = plan_training(architecture, job.task, 16, rows, TrainingSettings(**options))
    assert (backbone.frozen_layers, schedule.epochs, schedule.peak_rate) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("pairs", "width", "layers", "options", "expected"),
    [
        ("together", 384, 6, {}, (2, 5, 2e-4)),
        ("together", 384, 6, {"frozen_layers": 0}, (0, 5, 1e-4)),
        ("together", 384, 12, {}, (4, 3, 2e-4 / 2**0.5)),
        ("together", 768, 6, {}, (2, 3, 5e-5)),
        ("apart", 384, 6, {}, (0, 5, 1e-4)),
    ],
)
def test_the_default_schedule_for_pairs(job, pairs, width, layers, options, expected):
    architecture = dataclasses.replace(job.backbone.architecture, width=width, layers=layers)
    task = Classification(job.task.label_counts, {"pairs": pairs})
    backbone, schedule = plan_training(architecture, task, 16, 3_000, TrainingSettings(**options))
    assert (backbone.frozen_layers, schedule.epochs, schedule.peak_rate) == pytest.approx(expected)


def test_the_rate_warms_up_and_decays():
    rates = [learning_rate(1.0, step, 100, 0.1) for step in range(100)]
    assert (rates[0], rates[9], max(rates)) == (0.1, 1.0, 1.0)
    assert rates[9:] == sorted(rates[9:], reverse=True) and 0 < rates[-1] < 0.02


def test_fine_tuning_keeps_the_best_and_leaves_unseen_tokens_as_they_were(tmp_path):
    job = ClassifierJob(write_encoder(tmp_path, toy_weights(word_scale=0)))
    frozen, tuned = job.fit(freeze_encoder=True), job.fit(learning_rate=1e-2)
    assert frozen.best.origin == "head on the frozen encoder" and tuned.best.origin.startswith("fine-tuning")
    assert tuned.best.validation["loss"] < frozen.best.validation["loss"]
    for name, value in job.weights.items():
        np.testing.assert_array_equal(frozen.best.weights[name], value)
    changed = (tuned.best.weights["words"] != job.weights["words"]).any(axis=1)
    assert changed[VOCABULARY.index("refund")] and not changed[VOCABULARY.index("zebra")]


def test_frozen_layers_and_the_embeddings_stay_as_they_were(job):
    learner, (data, _) = job.learner(backbone=dataclasses.replace(job.backbone, frozen_layers=1))
    before = learner.weights()
    learner.step(data, np.arange(32), 1e-3, 0)
    changed = {
        name.split("/")[0] for name, value in learner.weights().items() if (value != before[name]).any()
    }
    assert changed == {"1", "head"}


def test_a_head_with_hidden_layers_learns_from_cached_features(job):
    best = job.fit(freeze_encoder=True, hidden_layers=(24, 16), epochs=60).best
    assert best.weights["head/1/kernel"].shape == (24, 16)
    assert best.validation["accuracy"] > 0.85


def test_a_collapse_is_retried_at_a_lower_rate(job):
    trained = job.fit(learning_rate=1.0, epochs=2)
    assert "learning rate 1 collapsed: it predicts" in trained.summary["collapses"][0]
    assert trained.summary["learning_rate"] < 1.0
    assert trained.best.validation["accuracy"] > 0.85


def test_training_stops_when_validation_stops_improving(job):
    learner, (data, validation) = job.learner()
    attempt = Attempt("idle", Schedule(epochs=9, peak_rate=0.0, patience=2))
    train(learner, InMemoryBatches(data, 32, seed=0), validation, attempt)
    assert (attempt.epochs, attempt.best_epoch) == (3, 1)


@pytest.mark.parametrize(
    ("best_epochs", "restarts", "last_epoch"),
    [
        (range(1, 99), 0, 5),
        (range(1, 99), 2, 15),
        ([1, 2], 2, 4),
        ([1, 2, 3], 2, 5),
        ([1, 2, 3, 4], 2, 10),
        ([1, 2, 3, 4, 5, 6], 2, 10),
        ([1, 2, 3, 4, 5, 9], 3, 15),
    ],
)
def test_the_schedule_restarts_while_validation_improves(best_epochs, restarts, last_epoch):
    schedule = Schedule(epochs=5, peak_rate=1.0, patience=2, max_restarts=restarts)
    stops = (
        epoch
        for epoch in range(1, 99)
        if schedule.stops_after(epoch, max(best for best in best_epochs if best <= epoch), False)
    )
    assert next(stops) == last_epoch


def test_a_perfect_validation_score_prevents_a_restart_but_does_not_shorten_the_schedule():
    schedule = Schedule(epochs=3, peak_rate=1.0, patience=2, max_restarts=3)
    assert [epoch for epoch in range(1, 7) if schedule.stops_after(epoch, epoch, True)] == [3, 6]


def test_a_restart_repeats_the_learning_rates_on_newly_shuffled_batches(job, monkeypatch):
    learner, (data, validation) = job.learner()
    prepare, steps = learner.prepare, []

    def recording(split, rows, rate, step):
        steps.append((rate, rows.tolist()))
        return prepare(split, rows, rate, step)

    monkeypatch.setattr(learner, "prepare", recording)
    attempt = Attempt("restarted", Schedule(epochs=2, peak_rate=1e-3, patience=2, max_restarts=1))
    train(learner, InMemoryBatches(data, 32, seed=0), validation, attempt)
    rates, batches = zip(*steps, strict=True)
    assert attempt.best_epoch == 4 and rates[:14] == rates[14:] and batches[:14] != batches[14:]


@pytest.mark.parametrize(
    ("rows", "options", "restarts"),
    [(50, {}, 3), (1_000, {}, 2), (2_000, {}, 0), (50, {"epochs": 5}, 0), (50, {"teacher": "large"}, 0)],
)
def test_only_a_small_tagging_job_without_epochs_may_restart(job, rows, options, restarts):
    schedules = [
        plan_training(job.backbone.architecture, task, 16, rows, TrainingSettings(**options))[1]
        for task in (Tagging({"person": 9}), job.task)
    ]
    assert [schedule.max_restarts for schedule in schedules] == [restarts, 0]


def test_an_update_that_overshoots_is_interpolated_back(job):
    learner, (_, validation) = job.learner()
    start, objective = learner.weights(), job.task.objective

    def candidate(weights):
        learner.assign(weights)
        return Candidate(
            "tuned", weights, objective.validate(learner.outputs(validation), validation.targets)
        )

    good = start | job.fit(freeze_encoder=True).best.weights | {"words": start["words"]}
    # The other end has a head that favours one class, so the loss falls all the way back to `good`.
    biased = candidate(good | {"head/output/bias": good["head/output/bias"] + np.float32([8, 0, 0])})
    found = list(better_interpolations(learner, good, biased, validation))
    assert [item.origin for item in found] == [
        f"tuned, interpolated with {share} of the starting weights" for share in ("25%", "50%")
    ]
    for name, value in found[-1].weights.items():
        np.testing.assert_allclose(value, good[name] + ([4, 0, 0] if name == "head/output/bias" else 0), 1e-6)
    assert found[-1].validation == candidate(found[-1].weights).validation
    assert not list(better_interpolations(learner, biased.weights, candidate(good), validation))


class InterruptedCheckpoints(TrainingCheckpoints):
    def __init__(self, path, last_step):
        super().__init__(path)
        self.last_step = last_step

    def save_if_due(self, get_state):
        self.save(state := get_state())
        if state.attempts[-1].step == self.last_step:
            raise KeyboardInterrupt


def test_a_resumed_run_matches_an_uninterrupted_one_and_the_seed_matters(tmp_path):
    encoder = write_encoder(tmp_path, toy_weights(word_scale=0))
    job, options = ClassifierJob(encoder, dropout=0.1), {"learning_rate": 2e-3, "epochs": 3}
    for last_step in (1, 14):  # within the first epoch, and at the end of the second
        with pytest.raises(KeyboardInterrupt):
            job.fit(InterruptedCheckpoints(str(tmp_path / "state"), last_step), **options)
    resumed, uninterrupted = (
        job.fit(TrainingCheckpoints(str(tmp_path / "state"), 1e9), **options),
        job.fit(**options),
    )
    assert (resumed.summary["resumed_from_step"], uninterrupted.summary["resumed_from_step"]) == (14, 0)
    assert uninterrupted.best.origin in ("fine-tuning, epoch 2", "fine-tuning, epoch 3")  # after the stop
    for name, value in uninterrupted.best.weights.items():
        np.testing.assert_array_equal(resumed.best.weights[name], value)
    assert resumed.summary["curves"] == uninterrupted.summary["curves"]
    assert job.fit(seed=1, **options).best.validation != uninterrupted.best.validation


@pytest.mark.parametrize("devices", [1, 2])
def test_caching_the_frozen_layers_does_not_change_the_update(job, two_devices, devices):
    hardware = Hardware(two_devices, tf.float32, True, "2 CPUs") if devices == 2 else None
    backbone = dataclasses.replace(job.backbone, frozen_layers=1)
    inline, (data, _) = job.learner(backbone=backbone)
    settings = TrainingSettings()
    cache = LayerCache(backbone, inline.weights(), hardware or detect_hardware(settings, 32), settings)
    cached, _ = job.learner(hardware, cache.backbone)
    assert_same_update(cached, [cache.fill(data)], train_on_uneven_batches(inline, data))


def test_the_cache_is_bounded(job):
    backbone = dataclasses.replace(job.backbone, frozen_layers=1)
    assert LayerCache.can_hold(backbone, job.splits, tf.float32)
    assert not LayerCache.can_hold(backbone, job.splits * 10_000, tf.float32)
    assert not LayerCache.can_hold(job.backbone, job.splits, tf.float32)
