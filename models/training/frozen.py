"""The best model that leaves the encoder as it is, and second opinions on the labels."""

from __future__ import annotations

import time
import zlib
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from common.progress import log
from models.hardware import Hardware, from_chief
from models.settings import TrainingSettings
from models.split import Split
from models.tasks.base import Task
from models.tasks.head import LinearFit, standardization
from models.tasks.label_noise import LIKELY_WRONG, probability_wrong
from models.tasks.pooled import PooledTask
from models.training.backbones import CachedBackbone
from models.training.learner import Learner
from models.training.loop import Attempt, Candidate, Schedule, train, write_metrics
from preprocessing.batching.packing import TokenRows

# Before fine-tuning the head needs only a good start, so a large set lends it a sample.
_MOST_HEAD_ROWS, _MOST_HEAD_UNITS = 20_000, 100_000
# A frozen encoder lends it every row, but not every word.
_MOST_FROZEN_WORDS = 500_000
_HIDDEN_HEAD = Schedule(epochs=30, peak_rate=1e-3, patience=10)
_FOLDS = 4
# From this much label noise, a head gains from being fitted without the rows that are probably wrong.
_NOISY_SHARE, _NOISY_ROWS = 0.01, 10


class OutOfFoldPredictions(NamedTuple):
    rows: np.ndarray  # places among a split's texts
    outputs: np.ndarray
    targets: np.ndarray


@dataclass(frozen=True)
class FrozenStart:
    model: Candidate  # its weights are the head's alone
    encoding_rate: float
    out_of_fold: tuple[OutOfFoldPredictions, ...] = ()
    opinion_seconds: float = 0.0


class EncodedSplit(NamedTuple):
    split: Split  # of features
    chosen: np.ndarray  # the rows that gave them
    tokens: TokenRows  # of the whole split

    @property
    def texts(self) -> np.ndarray:
        return self.chosen if self.split.example_index is None else self.split.example_index

    def out_of_fold(self, outputs: np.ndarray, kept: Any = slice(None)) -> OutOfFoldPredictions:
        texts = self.texts[kept]
        return OutOfFoldPredictions(
            np.unique(texts), *Split(None, self.split.targets[kept], texts).merged(outputs[kept])
        )

    def without(self, texts: np.ndarray) -> Split:
        kept = ~np.isin(self.texts, texts)
        if not kept.any():
            return self.split
        example_index = None if self.split.example_index is None else self.split.example_index[kept]
        return Split(self.split.rows[kept], self.split.targets[kept], example_index)

    def folds(self) -> np.ndarray:
        """By each text's first tokens, so that its copies and its windows stay together."""
        _, firsts, texts = np.unique(self.texts, return_index=True, return_inverse=True)
        edges, ids = self.tokens.row_splits, self.tokens.token_ids
        hashes = [zlib.crc32(ids[edges[row] : edges[row + 1]].tobytes()) for row in self.chosen[firsts]]
        return np.array(hashes)[texts] % _FOLDS


def frozen_start(
    learner: Learner,
    data: Split,
    validation: Split,
    hardware: Hardware,
    settings: TrainingSettings,
    inherited: bool,
) -> FrozenStart:
    task, head, started = learner.task, learner.head(), time.perf_counter()
    out_of_fold: tuple[OutOfFoldPredictions, ...] = ()
    seconds = 0.0
    if inherited or "head/output/kernel" not in head:
        origin, outputs = "the model as it came", learner.outputs(validation)
        rate = len(validation.rows) / (time.perf_counter() - started)
    else:
        origin, sample = "head on the frozen encoder", _encoded(learner, data, settings, "encoding")
        rate = len(sample.chosen) / (time.perf_counter() - started)
        held_out = _encoded(learner, validation, settings)
        encoded = time.perf_counter()
        head, out_of_fold, seconds = from_chief(
            hardware.strategy, lambda: solve_head(task, head, sample, held_out, settings)
        )
        log.info(
            "encoding took %.1f s, and the head %.1f s", encoded - started, time.perf_counter() - encoded
        )
        learner.assign(head)
        if len(held_out.chosen) == len(validation.rows):
            outputs = from_chief(
                hardware.strategy, lambda: learner.backbone.outputs(head, held_out.split.rows).numpy()
            )
        else:
            outputs = learner.outputs(validation)
    outputs, targets = validation.merged(outputs)
    figures = task.validate(outputs, targets)
    write_metrics("frozen", figures, 0)
    return FrozenStart(Candidate(origin, head, figures, outputs, targets), rate, out_of_fold, seconds)


def _encoded(
    learner: Learner, split: Split, settings: TrainingSettings, activity: str | None = None
) -> EncodedSplit:
    """The features of a split, or of a sample of a large one."""
    chosen = np.random.default_rng(settings.seed).permutation(split.labelled_rows or len(split.rows))
    units = np.cumsum(learner.backbone.unit_counts(split.rows, chosen))
    if not settings.freeze_encoder:
        chosen = chosen[units <= _MOST_HEAD_UNITS][:_MOST_HEAD_ROWS]
    elif split.rows.output_positions is not None:
        chosen = chosen[units <= _MOST_FROZEN_WORDS]
    chosen = np.sort(chosen)
    own = learner.backbone.units(split.rows, chosen)
    example_index = None if split.example_index is None else split.example_index[own]
    return EncodedSplit(
        Split(learner.features(split.rows, chosen, activity), split.targets[own], example_index),
        chosen,
        split.rows,
    )


def solve_head(
    task: Task,
    head: dict[str, np.ndarray],
    data: EncodedSplit,
    validation: EncodedSplit,
    settings: TrainingSettings,
) -> tuple[dict[str, np.ndarray], tuple[OutOfFoldPredictions, ...], float]:
    """Returns the head, the second opinions, and the seconds that they added."""
    scaling = standardization(data.split.rows)
    linear = LinearFit(task, scaling)

    def fit(training: Split, held_out: Split) -> dict[str, np.ndarray]:
        if settings.hidden_layers:
            return _train_head(task, head | scaling, training, held_out, settings)
        return linear.best(training, held_out)

    fitted = fit(data.split, validation.split)
    if not isinstance(task, PooledTask):
        return fitted, (), 0.0
    started = time.perf_counter()
    out_of_fold = _second_opinions(linear, data, validation)
    if out_of_fold:
        _, outputs, targets = map(np.concatenate, zip(*out_of_fold, strict=True))
        is_wrong = probability_wrong(task.label_likelihoods(outputs, targets)) > LIKELY_WRONG
        by_split = np.split(is_wrong, [len(out_of_fold[0].rows)])
        # If the heads dispute half of a split, it is they that are wrong, and those rows are what shows it.
        is_minority = all(2 * wrong.sum() < len(wrong) for wrong in by_split)
        if is_minority and is_wrong.sum() >= max(_NOISY_SHARE * len(is_wrong), _NOISY_ROWS):
            log.info("fitting the head again without %d rows whose labels are probably wrong", is_wrong.sum())
            fitted = fit(
                *(
                    own.without(one.rows[wrong])
                    for own, one, wrong in zip((data, validation), out_of_fold, by_split, strict=True)
                )
            )
    return fitted, out_of_fold, time.perf_counter() - started


def _second_opinions(
    linear: LinearFit, data: EncodedSplit, validation: EncodedSplit
) -> tuple[OutOfFoldPredictions, ...]:
    """Each fold is answered by a head that has learnt the other folds, and validation by their mean."""
    features, targets, folds = data.split.rows, data.split.targets, data.folds()
    if len(np.unique(folds)) < _FOLDS:
        return ()
    sampled = np.random.default_rng(0).permutation(len(folds)) < _MOST_HEAD_ROWS
    own, judged = np.zeros((len(folds), linear.width), np.float32), np.ones(len(folds), bool)
    held_out = np.zeros((len(validation.split.rows), linear.width), np.float32)
    for fold in range(_FOLDS):
        inside, learnt = folds == fold, (folds != fold) & sampled
        head = linear.quick(Split(features[learnt], targets[learnt]))
        own[inside] = linear.outputs(head, features[inside])
        held_out += linear.outputs(head, validation.split.rows) / _FOLDS
        if targets.dtype.kind == "i":
            # A head that has never met a class would dispute every row of it.
            judged[inside] = np.isin(targets[inside], targets[learnt])
    return (data.out_of_fold(own, judged), validation.out_of_fold(held_out)) if judged.any() else ()


def _train_head(
    task: Task, head: dict[str, np.ndarray], data: Split, validation: Split, settings: TrainingSettings
) -> dict[str, np.ndarray]:
    schedule = _HIDDEN_HEAD
    if settings.freeze_encoder:
        epochs, rate = settings.epochs or schedule.epochs, settings.learning_rate or schedule.peak_rate
        schedule = Schedule(epochs, rate, max(schedule.patience, settings.patience))
    alone, attempt = Hardware(tf.distribute.get_strategy(), tf.float32, False, ""), Attempt("head", schedule)
    train(
        Learner(CachedBackbone(data.rows.shape[1]), task, head, alone, settings),
        data,
        validation,
        attempt,
        settings,
    )
    return attempt.best.weights if attempt.best else head
