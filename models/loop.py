"""The one training loop: a schedule, validation after each epoch, early stopping and the best checkpoint."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from models.learner import Learner
from models.settings import TrainingSettings
from models.split import Split
from models.tasks.base import Figures
from preprocessing.progress import log, progress


@dataclass(frozen=True)
class Candidate:
    origin: str
    weights: dict[str, np.ndarray]
    validation: Figures
    # For the validation split, as the task's `validate` took them.
    outputs: Any = None
    targets: Any = None


@dataclass(frozen=True)
class Schedule:
    epochs: int
    peak_rate: float
    patience: int


@dataclass
class Attempt:
    """One pass through a schedule. With the learner's state, this is all that a resumed loop needs."""

    name: str
    schedule: Schedule
    step: int = 0
    epochs: int = 0
    finished: bool = False
    best: Candidate | None = None
    best_epoch: int = 0
    collapse: str | None = None
    # Each step's training loss, and by epoch the validation figures.
    losses: list[float] = field(default_factory=list)
    figures: dict[int, Figures] = field(default_factory=dict)
    timed_examples: int = 0
    timed_seconds: float = 0.0


def learning_rate(peak: float, step: int, steps: int, warmup: float) -> float:
    """Rises in a line over the warm-up share of the steps, then falls in a line towards zero."""
    rising = max(round(warmup * steps), 1)
    return peak * min((step + 1) / rising, (steps - step) / (steps - rising + 1))


def train(
    learner: Learner,
    data: Split,
    validation: Split,
    attempt: Attempt,
    settings: TrainingSettings,
    after_step: Callable[[], None] = lambda: None,
) -> None:
    """Carries `attempt` on to its end, writing scalars to the default summary writer."""
    size, first_step = settings.batch_size, attempt.step
    per_epoch = math.ceil(len(data.rows) / size)
    steps = attempt.schedule.epochs * per_epoch
    while not attempt.finished:
        # Order and dropout follow from the seed and the step alone, so that a resumed run repeats them.
        random = np.random.default_rng([settings.seed, attempt.epochs])
        order = random.permutation(len(data.rows))
        drawn = data.redraw(random) if data.redraw else data
        for start in range(attempt.step % per_epoch * size, len(order), size):
            indices = order[start : start + size]
            rate = learning_rate(attempt.schedule.peak_rate, attempt.step, steps, settings.warmup)
            started = time.perf_counter()
            loss = learner.step(drawn, indices, rate, attempt.step)
            if attempt.step > first_step:  # the first step is mostly tracing
                attempt.timed_examples += len(indices)
                attempt.timed_seconds += time.perf_counter() - started
            if attempt.step % 10 == 0:
                tf.summary.scalar(f"{attempt.name}/loss", loss, attempt.step)
                tf.summary.scalar(f"{attempt.name}/learning_rate", rate, attempt.step)
            attempt.step += 1
            attempt.losses.append(loss)
            if attempt.step % per_epoch == 0:
                _end_epoch(learner, validation, attempt)
            after_step()
            progress(attempt.name, attempt.step, steps)


def write_figures(stage: str, figures: Figures, step: int) -> None:
    for name, value in figures.items():
        if isinstance(value, float):
            tf.summary.scalar(f"{stage}/validation_{name}", value, step)


def _end_epoch(learner: Learner, validation: Split, attempt: Attempt) -> None:
    task, (outputs, targets) = learner.task, validation.merged(learner.outputs(validation))
    attempt.epochs += 1
    finite = np.isfinite(outputs).all()
    attempt.collapse = task.collapse(outputs, targets) if finite else "its outputs are not numbers"
    if not attempt.collapse:
        figures = attempt.figures[attempt.epochs] = task.validate(outputs, targets)
        log.debug("%s, epoch %d: %s", attempt.name, attempt.epochs, figures)
        write_figures(attempt.name, figures, attempt.step)
        if attempt.best is None or figures["loss"] < attempt.best.validation["loss"]:
            attempt.best = Candidate(
                f"{attempt.name}, epoch {attempt.epochs}", learner.weights(), figures, outputs, targets
            )
            attempt.best_epoch = attempt.epochs
    stale = attempt.epochs - attempt.best_epoch >= attempt.schedule.patience
    attempt.finished = bool(attempt.collapse) or stale or attempt.epochs == attempt.schedule.epochs
