"""The one training loop: a schedule, validation after each epoch, early stopping and the best checkpoint."""

from __future__ import annotations

import collections
import math
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from common.progress import log, progress
from models.settings import TrainingSettings
from models.split import Split
from models.tasks.base import Metrics
from models.training.learner import Learner, MicroBatches

# Reading a loss makes the host wait for the device, so losses are read together, at each logged step.
_LOGGED_STEPS = 20
# Where steps are slow, the progress bar and the checkpoints must not wait for that many.
_LOGGED_SECONDS = 2.0
_PREFETCHED_BATCHES = 4


@dataclass(frozen=True)
class Candidate:
    origin: str
    weights: dict[str, np.ndarray]
    validation: Metrics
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
    figures: dict[int, Metrics] = field(default_factory=dict)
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
    after_logged_step: Callable[[], None] = lambda: None,
) -> None:
    """Carries `attempt` on to its end, writing scalars to the default summary writer."""
    size, first_step = settings.batch_size, attempt.step
    per_epoch = math.ceil(len(data.rows) / size)
    steps = attempt.schedule.epochs * per_epoch

    def rate(step: int) -> float:
        return learning_rate(attempt.schedule.peak_rate, step, steps, settings.warmup)

    def epoch_batches(epoch: int, start: int) -> Iterator[tuple[MicroBatches, int]]:
        # Order and dropout follow from the seed and the step alone, so that a resumed run repeats them.
        random = np.random.default_rng([settings.seed, epoch])
        order = random.permutation(len(data.rows))
        drawn = data.redraw(random) if data.redraw else data
        for step in range(start, (epoch + 1) * per_epoch):
            indices = order[step % per_epoch * size :][:size]
            yield learner.prepare(drawn, indices, rate(step), step), len(indices)

    while not attempt.finished:
        unread, examples, started = [], 0, time.perf_counter()
        for parts, rows in _prefetched(epoch_batches(attempt.epochs, attempt.step)):
            unread.append(learner.update(parts))
            examples, step = examples + rows, attempt.step + len(unread)
            is_due = step == first_step + 1 or step % _LOGGED_STEPS == 0 or step % per_epoch == 0
            if not is_due and time.perf_counter() - started < _LOGGED_SECONDS:
                continue
            attempt.losses += tf.stack(unread).numpy().tolist()
            if attempt.step > first_step:  # the first step is mostly tracing
                attempt.timed_examples += examples
                attempt.timed_seconds += time.perf_counter() - started
            attempt.step = step
            tf.summary.scalar(f"{attempt.name}/loss", np.mean(attempt.losses[-len(unread) :]), step)
            tf.summary.scalar(f"{attempt.name}/learning_rate", rate(step - 1), step)
            if step % per_epoch == 0:
                _end_epoch(learner, validation, attempt)
            after_logged_step()
            progress(attempt.name, step, steps)
            unread, examples, started = [], 0, time.perf_counter()


def _prefetched[Item](items: Iterable[Item]) -> Iterator[Item]:
    """Makes the next few items in another thread, while the caller works on this one."""
    source = iter(items)
    with ThreadPoolExecutor(1) as thread:
        ahead: collections.deque[Future[Item | None]] = collections.deque()
        while True:
            while len(ahead) < _PREFETCHED_BATCHES:
                ahead.append(thread.submit(next, source, None))
            if (item := ahead.popleft().result()) is None:
                return
            yield item


def write_metrics(stage: str, figures: Metrics, step: int) -> None:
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
        write_metrics(attempt.name, figures, attempt.step)
        if attempt.best is None or figures["loss"] < attempt.best.validation["loss"]:
            attempt.best = Candidate(
                f"{attempt.name}, epoch {attempt.epochs}", learner.weights(), figures, outputs, targets
            )
            attempt.best_epoch = attempt.epochs
    stale = attempt.epochs - attempt.best_epoch >= attempt.schedule.patience
    attempt.finished = bool(attempt.collapse) or stale or attempt.epochs == attempt.schedule.epochs
