"""How a model is trained: fit the head on frozen features, then fine-tune, and keep what validates best."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from common.progress import log
from models.hardware import Hardware, from_chief
from models.settings import TrainingSettings
from models.split import Split
from models.tasks.base import Task
from models.tasks.head import is_head
from models.training.backbones import EncoderBackbone
from models.training.checkpointing import TrainingCheckpoints
from models.training.frozen import FrozenStart, OutOfFoldPredictions, frozen_start
from models.training.layer_cache import LayerCache
from models.training.learner import Learner
from models.training.loop import Attempt, Candidate, Schedule, train

_MOST_ATTEMPTS = 3
_RETRY_DIVISOR = 5
_CURVE_POINTS = 60


@dataclass(frozen=True)
class TrainingResult:
    best: Candidate
    summary: dict[str, Any]
    # Outputs for rows of the training and validation splits, from heads that had not learnt those rows.
    out_of_fold: tuple[OutOfFoldPredictions, ...] = ()


def fit(
    backbone: EncoderBackbone,
    encoder: dict[str, np.ndarray],
    splits: tuple[Split, Split],
    hardware: Hardware,
    settings: TrainingSettings,
    schedule: Schedule,
    snapshots: TrainingCheckpoints,
    *,
    fresh_head: bool = False,
    start_file: str | None = None,
    watch: Callable[[Attempt], None] = lambda attempt: None,
) -> TrainingResult:
    """`splits` are training and validation.

    A head that comes with `encoder` is a trained one, and is kept. With `fresh_head`, fine-tuning does not
    start from the head that was fitted to the frozen encoder. Fits that differ only in their schedule may
    share that head through `start_file`. `watch` is called after each logged step.
    """
    inherited, began = any(map(is_head, encoder)), time.perf_counter()
    initial, seen, (data, validation) = compact(backbone, encoder, splits, settings)
    start, attempts, state = from_chief(hardware.strategy, snapshots.load) or (None, [], None)
    done = settings.freeze_encoder or any(one.finished and not one.collapse for one in attempts)
    if not done and LayerCache.suits(backbone, splits, hardware.dtype):
        cache = LayerCache(backbone, initial, hardware, settings)
        backbone, data, validation = cache.backbone, cache.fill(data), cache.fill(validation)
    learner = Learner(backbone, backbone.task, initial, hardware, settings)
    if not start:
        shared = TrainingCheckpoints(start_file)
        if not (start := shared.load()):
            start = frozen_start(learner, data, validation, hardware, settings, inherited)
            shared.save(start)
        snapshots.save((start, attempts, None))
    _announce(backbone.task, start.model)
    resumed = attempts[-1].step if attempts else 0
    if resumed:
        log.info("resuming from step %d", resumed)
    if state:
        learner.restore(state)

    head = {} if fresh_head else start.model.weights

    def after_logged_step() -> None:
        snapshots.offer(lambda: (start, attempts, learner.state()))
        watch(attempts[-1])

    while not settings.freeze_encoder and (attempt := _next_attempt(attempts, schedule)):
        if attempt.step == 0:
            learner.assign(initial | head)
            learner.optimizer.reset()
        train(learner, data, validation, attempt, settings, after_logged_step)
        snapshots.save((start, attempts, None))
        if attempt.best:
            _announce(backbone.task, attempt.best)
        if attempt.collapse:
            log.warning("%s", _collapse(attempt))

    candidates = [start.model, *(attempt.best for attempt in attempts if attempt.best)]
    best = min(candidates, key=lambda candidate: candidate.validation["loss"])
    weights = initial | best.weights
    words = encoder["words"].copy()
    words[seen] = weights["words"]
    summary = {"hardware": str(hardware), "resumed_from_step": resumed, **_summary(start, attempts, best)}
    summary["seconds"] = round(time.perf_counter() - began, 1)
    return TrainingResult(
        dataclasses.replace(best, weights=weights | {"words": words}), summary, start.out_of_fold
    )


def compact(
    backbone: EncoderBackbone,
    encoder: dict[str, np.ndarray],
    splits: tuple[Split, ...],
    settings: TrainingSettings,
) -> tuple[dict[str, np.ndarray], np.ndarray, list[Split]]:
    """Weights with only the embedding rows that the splits use, those rows' ids, and the splits renumbered.

    The table is half of a small encoder's weights, and the optimizer would sweep all of it at every step.
    """
    used = np.full(len(encoder["words"]), backbone.task.scores_every_word)
    for split in splits:
        used[split.rows.token_ids] = True
    numbers = np.cumsum(used, dtype=np.int32) - 1
    renumbered = [
        split._replace(rows=dataclasses.replace(split.rows, token_ids=numbers[split.rows.token_ids]))
        for split in splits
    ]
    head = backbone.task.new_head(backbone.architecture, splits[0], settings)

    def is_used(name: str) -> bool:
        """A checkpoint may have more layers than this run, or more parts to its head."""
        layer = name.partition("/")[0]
        return (
            int(layer) < backbone.architecture.layers
            if layer.isdigit()
            else name in head or not is_head(name)
        )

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


def _summary(start: FrozenStart, attempts: list[Attempt], best: Candidate) -> dict[str, Any]:
    seconds = sum(attempt.timed_seconds for attempt in attempts)
    rate = sum(attempt.timed_examples for attempt in attempts) / seconds if seconds else start.encoding_rate
    return {
        "kept": best.origin,
        "validation": best.validation,
        "validation_before_fine_tuning": start.model.validation,
        "epochs": attempts[-1].epochs if attempts else 0,
        "learning_rate": attempts[-1].schedule.peak_rate if attempts else None,
        "collapses": [_collapse(attempt) for attempt in attempts if attempt.collapse],
        "examples_per_second": round(rate, 1),
        "second_opinion_seconds": round(start.opinion_seconds, 1),
        "curves": [_curves(start, attempt) for attempt in attempts],
    }


def _curves(start: FrozenStart, attempt: Attempt) -> dict[str, Any]:
    """Pairs of an epoch and a loss. Losses that are not numbers have no place in JSON, and are left out."""
    stretches = np.array_split(np.arange(attempt.step), min(_CURVE_POINTS, attempt.step))
    losses, per_epoch = np.array(attempt.losses), attempt.step / attempt.epochs
    training = np.array([[(steps[-1] + 1) / per_epoch, losses[steps].mean()] for steps in stretches])
    by_epoch = {0: start.model.validation} | attempt.figures
    return {
        "name": attempt.name,
        "training": training[np.isfinite(training[:, 1])].round(4).tolist(),
        "validation": [[epoch, figures["loss"]] for epoch, figures in by_epoch.items()],
    }


def _collapse(attempt: Attempt) -> str:
    return f"Fine-tuning at learning rate {attempt.schedule.peak_rate:.2g} collapsed: {attempt.collapse}."


def _announce(task: Task, candidate: Candidate) -> None:
    log.info("%s: validation %s", candidate.origin, task.describe(candidate.validation))
