"""How a model is trained: fit the head on frozen features, then fine-tune, and keep what validates best."""

from __future__ import annotations

import dataclasses
import math
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from models.bodies import CachedBody, EncoderBody
from models.hardware import Hardware, from_chief
from models.head import fit_linear_head, is_head, standardization
from models.learner import Learner
from models.loop import Attempt, Candidate, Schedule, train, write_figures
from models.settings import TrainingSettings
from models.snapshots import Snapshots
from models.split import Split
from models.tasks.base import Task
from preprocessing.progress import log

# Before fine-tuning the head needs only a good start, so a large set lends it a sample.
_MOST_HEAD_ROWS, _MOST_HEAD_UNITS = 20_000, 100_000
# A frozen encoder lends it every row, but not every word.
_MOST_FROZEN_WORDS = 500_000
_HIDDEN_HEAD = Schedule(epochs=30, peak_rate=1e-3, patience=10)
_MOST_ATTEMPTS = 3
_RETRY_DIVISOR = 5


@dataclass(frozen=True)
class Trained:
    best: Candidate
    summary: dict[str, Any]


@dataclass
class _History:
    frozen: Candidate  # its weights are the head's alone
    encoding_rate: float
    attempts: list[Attempt] = field(default_factory=list)


def default_schedule(body: EncoderBody, rows: int, settings: TrainingSettings, warm: bool) -> Schedule:
    architecture = body.architecture
    # Wider and deeper encoders need smaller steps: 1e-4 for MiniLM-L6, 3.5e-5 for base, 1.9e-5 for large.
    rate = 1e-4 * (384 / architecture.width) * math.sqrt(6 / architecture.layers)
    # A small set needs more passes, the more so for a narrow encoder, and a large one is learnt in fewer.
    epochs = 5 if rows < 2_000 * 768 / architecture.width else 3 if rows < 100_000 else 2
    if settings.teacher:
        # A student's steps are cheap, and lessons keep it from learning the labels by heart.
        epochs, rate = 2 * epochs, 2 * rate
    elif epochs == 3 and body.task.learns_quickly and not warm:
        epochs, rate = 2, 1.5 * rate
    if warm:
        epochs, rate = math.ceil(epochs / 3), rate / 2
    return Schedule(settings.epochs or epochs, settings.learning_rate or min(rate, 1e-3), settings.patience)


def fit(
    body: EncoderBody,
    encoder: dict[str, np.ndarray],
    splits: tuple[Split, Split],
    hardware: Hardware,
    settings: TrainingSettings,
    snapshots: Snapshots,
    *,
    warm: bool = False,
    fresh_head: bool = False,
) -> Trained:
    """`splits` are training and validation. `warm` says that `encoder` was fine-tuned for this job before.

    A head that comes with `encoder` is a trained one, and is kept. With `fresh_head`, fine-tuning does not
    start from the head that was fitted to the frozen encoder.
    """
    inherited = any(map(is_head, encoder))
    initial, seen, (data, validation) = compact(body, encoder, splits, settings)
    learner = Learner(body, body.task, initial, hardware, settings)
    if saved := from_chief(hardware.strategy, snapshots.load):
        history, state = saved
    else:
        history, state = _start(learner, data, validation, hardware, settings, inherited), None
        snapshots.save((history, None))
    _announce(body.task, history.frozen)
    resumed = history.attempts[-1].step if history.attempts else 0
    if resumed:
        log.info("resuming from step %d", resumed)
    if state:
        learner.restore(state)

    schedule = default_schedule(body, len(data.rows), settings, warm)
    start = {} if fresh_head else history.frozen.weights
    while not settings.freeze_encoder and (attempt := _next_attempt(history.attempts, schedule)):
        if attempt.step == 0:
            learner.assign(initial | start)
            learner.optimizer.reset()
        train(
            learner,
            data,
            validation,
            attempt,
            settings,
            lambda: snapshots.offer(lambda: (history, learner.state())),
        )
        snapshots.save((history, None))
        if attempt.best:
            _announce(body.task, attempt.best)
        if attempt.collapse:
            log.warning("%s", _collapse(attempt))

    candidates = [history.frozen, *(attempt.best for attempt in history.attempts if attempt.best)]
    best = min(candidates, key=lambda candidate: candidate.validation["loss"])
    weights = initial | best.weights
    words = encoder["words"].copy()
    words[seen] = weights["words"]
    summary = {"hardware": str(hardware), "resumed_from_step": resumed, **_summary(history, best)}
    return Trained(dataclasses.replace(best, weights=weights | {"words": words}), summary)


def compact(
    body: EncoderBody, encoder: dict[str, np.ndarray], splits: tuple[Split, ...], settings: TrainingSettings
) -> tuple[dict[str, np.ndarray], np.ndarray, list[Split]]:
    """Weights with only the embedding rows that the splits use, those rows' ids, and the splits renumbered.

    The table is half of a small encoder's weights, and the optimizer would sweep all of it at every step.
    """
    used = np.full(len(encoder["words"]), body.task.scores_every_word)
    for split in splits:
        used[split.rows.token_ids] = True
    numbers = np.cumsum(used, dtype=np.int32) - 1
    renumbered = [
        split._replace(rows=dataclasses.replace(split.rows, token_ids=numbers[split.rows.token_ids]))
        for split in splits
    ]
    head = body.task.new_head(body.architecture, splits[0], settings)

    def is_used(name: str) -> bool:
        """A checkpoint may have more layers than this run, or more parts to its head."""
        layer = name.partition("/")[0]
        return int(layer) < body.architecture.layers if layer.isdigit() else name in head or not is_head(name)

    encoder = {name: value for name, value in encoder.items() if is_used(name)}
    return head | encoder | {"words": encoder["words"][used]}, np.flatnonzero(used), renumbered


def _next_attempt(attempts: list[Attempt], schedule: Schedule) -> Attempt | None:
    """The unfinished attempt, or a new one at a lower rate after a collapse."""
    if not attempts:
        attempts.append(Attempt("fine-tuning", schedule))
    elif attempts[-1].collapse and len(attempts) < _MOST_ATTEMPTS:
        slower = dataclasses.replace(schedule, peak_rate=attempts[-1].schedule.peak_rate / _RETRY_DIVISOR)
        attempts.append(Attempt(f"fine-tuning, retry {len(attempts)}", slower))
    return None if attempts[-1].finished else attempts[-1]


def _start(
    learner: Learner,
    data: Split,
    validation: Split,
    hardware: Hardware,
    settings: TrainingSettings,
    inherited: bool,
) -> _History:
    """The best model that leaves the encoder as it is."""
    task, head, started = learner.task, learner.head(), time.perf_counter()
    if inherited or "head/output/kernel" not in head:
        origin, outputs = "the model as it came", learner.outputs(validation)
        rate = len(validation.rows) / (time.perf_counter() - started)
    else:
        origin = "head on the frozen encoder"
        sample, rows = _encoded(learner, data, settings, "encoding")
        rate = rows / (time.perf_counter() - started)
        held_out, rows = _encoded(learner, validation, settings)
        encoded = time.perf_counter()
        head = from_chief(hardware.strategy, lambda: _solve_head(task, head, sample, held_out, settings))
        log.info(
            "encoding took %.1f s, and the head %.1f s", encoded - started, time.perf_counter() - encoded
        )
        learner.assign(head)
        if rows == len(validation.rows):
            outputs = from_chief(hardware.strategy, lambda: learner.body.outputs(head, held_out.rows).numpy())
        else:
            outputs = learner.outputs(validation)
    figures = task.validate(*validation.merged(outputs))
    write_figures("frozen", figures, 0)
    return _History(Candidate(origin, head, figures), rate)


def _encoded(
    learner: Learner, split: Split, settings: TrainingSettings, activity: str | None = None
) -> tuple[Split, int]:
    """The features of a split, or of a sample of a large one, and the rows that gave them."""
    chosen = np.random.default_rng(settings.seed).permutation(split.labelled_rows or len(split.rows))
    units = np.cumsum(learner.body.unit_counts(split.rows, chosen))
    if not settings.freeze_encoder:
        chosen = chosen[units <= _MOST_HEAD_UNITS][:_MOST_HEAD_ROWS]
    elif split.rows.wanted is not None:
        chosen = chosen[units <= _MOST_FROZEN_WORDS]
    chosen = np.sort(chosen)
    own = learner.body.units(split.rows, chosen)
    owners = None if split.owners is None else split.owners[own]
    return Split(learner.features(split.rows, chosen, activity), split.targets[own], owners), len(chosen)


def _solve_head(
    task: Task, head: dict[str, np.ndarray], data: Split, validation: Split, settings: TrainingSettings
) -> dict[str, np.ndarray]:
    """The splits hold features."""
    head = head | standardization(data.rows)
    if settings.hidden_layers:
        schedule = _HIDDEN_HEAD
        if settings.freeze_encoder:
            epochs, rate = settings.epochs or schedule.epochs, settings.learning_rate or schedule.peak_rate
            schedule = Schedule(epochs, rate, max(schedule.patience, settings.patience))
        alone, attempt = (
            Hardware(tf.distribute.get_strategy(), tf.float32, False, ""),
            Attempt("head", schedule),
        )
        learner = Learner(CachedBody(data.rows.shape[1]), task, head, alone, settings)
        train(learner, data, validation, attempt, settings)
        return attempt.best.weights if attempt.best else head
    return fit_linear_head(task, head, data, validation)


def _summary(history: _History, best: Candidate) -> dict[str, Any]:
    attempts = history.attempts
    seconds = sum(attempt.timed_seconds for attempt in attempts)
    rate = sum(attempt.timed_examples for attempt in attempts) / seconds if seconds else history.encoding_rate
    return {
        "kept": best.origin,
        "validation": best.validation,
        "validation_before_fine_tuning": history.frozen.validation,
        "epochs": attempts[-1].epochs if attempts else 0,
        "learning_rate": attempts[-1].schedule.peak_rate if attempts else None,
        "collapses": [_collapse(attempt) for attempt in attempts if attempt.collapse],
        "examples_per_second": round(rate, 1),
    }


def _collapse(attempt: Attempt) -> str:
    return f"Fine-tuning at learning rate {attempt.schedule.peak_rate:.2g} collapsed: {attempt.collapse}."


def _announce(task: Task, candidate: Candidate) -> None:
    log.info("%s: validation %s", candidate.origin, task.describe(candidate.validation))
