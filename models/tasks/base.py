"""The seam between the pipeline and a kind of problem."""

from __future__ import annotations

import abc
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf

from models.pooling import EncodeTokens, pool
from preprocessing.packing import PackedBatch

# What `serving_default` returns, as arrays with strings decoded. Rows are the first dimension.
Predictions = Mapping[str, np.ndarray]


class Task(abc.ABC):
    """Built from the training split's label counts, which are all that a version needs to store of it."""

    # The metric that is the mean of `row_scores`, and the name of the model that ignores the text.
    headline: str
    trivial_model: str

    def __init__(self, label_counts: Mapping[str, int]) -> None:
        self.label_counts = dict(label_counts)

    # Training

    @property
    @abc.abstractmethod
    def width(self) -> int:
        """The number of values that the head gives for each feature vector."""

    @abc.abstractmethod
    def targets(self, labels: Sequence[str]) -> np.ndarray:
        """The label column as the numbers that `losses` takes."""

    def features(self, pooling: str, batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor:
        """The vectors that the head reads."""
        return pool(pooling, batch, encode_tokens)

    @abc.abstractmethod
    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """One loss for each row."""

    @abc.abstractmethod
    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        """Validation figures: `loss`, which picks the checkpoint, the headline, and what `decode` needs."""

    @abc.abstractmethod
    def collapse(self, outputs: np.ndarray, targets: np.ndarray) -> str | None:
        """Says how a model has stopped depending on its input, if it has."""

    # Serving

    @abc.abstractmethod
    def decode(self, outputs: tf.Tensor, validation: Mapping[str, float]) -> dict[str, tf.Tensor]:
        """The signature's outputs."""

    @abc.abstractmethod
    def answers(self, predictions: Predictions) -> list[dict[str, object]]:
        """One JSON object for each row, for a person to read."""

    @abc.abstractmethod
    def columns(self, predictions: Predictions) -> dict[str, list[object]]:
        """The columns that bulk scoring adds to a table."""

    # Judging

    @abc.abstractmethod
    def row_scores(self, predictions: Predictions, labels: Sequence[str]) -> np.ndarray:
        """From 0 to 1 for each row, for predictions by any model, whatever labels it was trained on."""

    def knows(self, labels: Sequence[str]) -> np.ndarray:
        """Whether this model could get each row right at all."""
        return np.ones(len(labels), bool)

    @abc.abstractmethod
    def trivial_scores(self, labels: Sequence[str]) -> np.ndarray:
        """`row_scores` of the best model that ignores the text."""

    @abc.abstractmethod
    def metrics(self, predictions: Predictions, labels: Sequence[str]) -> dict[str, float]:
        """The figures reported for the test split."""
