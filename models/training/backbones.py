"""What turns rows into the head's feature vectors: the encoder, or vectors that it computed earlier."""

from __future__ import annotations

import functools
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import tensorflow as tf

from models.encoders.blocks import Dropout, Weights
from models.encoders.families import Architecture
from models.encoders.forward import Below, encode
from models.encoders.pooling import split_pair
from models.settings import TrainingSettings
from models.tasks.base import Task
from models.tasks.head import head_outputs, is_head
from preprocessing.batching.packing import (
    PackedBatch,
    StaticShapes,
    TokenRows,
    batch_signature,
    members,
    most_static_tokens,
    padded,
)

# Upper layers must unlearn their pretraining task, and lower ones have only to keep what they know.
_BOTTOM_RATE, _TOP_RATE = 0.3, 2.0


class Backbone(Protocol):
    def signature(self) -> Any:
        """The tensor specs of a batch."""

    def batch(self, rows: Any, indices: np.ndarray, static_rows: int | None) -> Any:
        """The given rows, filled up to at least one, or to exactly `static_rows`."""

    def lengths(self, rows: Any, indices: np.ndarray) -> np.ndarray:
        """The work in each row."""

    def units(self, rows: Any, indices: np.ndarray) -> np.ndarray:
        """The places, among a split's targets, of the feature vectors that these rows give."""

    def unit_counts(self, rows: Any, indices: np.ndarray) -> np.ndarray:
        """How many of them each row gives."""

    def size(self, batch: Any) -> int:
        """The feature vectors that a batch gives, filler included."""

    def activation_bytes(self, lengths: np.ndarray, static: bool) -> float:
        """Estimates the memory of a training step on rows of these lengths."""

    def rate_factor(self, weight: str) -> float:
        """By how much the learning rate is multiplied for this weight. At zero it gets no gradient."""

    def features(self, weights: Weights, batch: Any, dropout: Dropout | None, dtype: tf.DType) -> tf.Tensor:
        """The head's input, in float32."""

    def outputs(self, weights: Weights, features: tf.Tensor, dropout: Dropout | None = None) -> tf.Tensor:
        """The head's output."""


@dataclass(frozen=True)
class EncoderBackbone:
    architecture: Architecture
    task: Task
    pooling: str
    max_length: int
    # The lowest layers, which are left as they are, and the embeddings with them.
    frozen_layers: int = 0

    @classmethod
    def of(
        cls, size: Architecture, task: Task, settings: TrainingSettings, max_length: int, frozen: int = 0
    ) -> EncoderBackbone:
        if settings.dropout is not None:
            size = replace(size, dropout=settings.dropout, attention_dropout=settings.dropout)
        frozen = 0 if size.shared_layers else min(frozen, size.layers - 1)
        return cls(
            size, task, settings.pooling, max_length * (1 + task.reads_pairs_apart), frozen_layers=frozen
        )

    def signature(self) -> PackedBatch:
        return batch_signature()

    def batch(self, rows: TokenRows, indices: np.ndarray, static_rows: int | None) -> PackedBatch:
        return rows.pack(indices, StaticShapes(static_rows, self.max_length) if static_rows else None)

    def lengths(self, rows: TokenRows, indices: np.ndarray) -> np.ndarray:
        return rows.lengths(indices)

    def units(self, rows: TokenRows, indices: np.ndarray) -> np.ndarray:
        return members(rows.unit_splits, indices)

    def unit_counts(self, rows: TokenRows, indices: np.ndarray) -> np.ndarray:
        return rows.unit_splits[indices + 1] - rows.unit_splits[indices]

    def size(self, batch: PackedBatch) -> int:
        return len(batch.output_positions)

    def activation_bytes(self, lengths: np.ndarray, static: bool) -> float:
        size, longest = self.architecture, self.max_length if static else int(lengths.max())
        # Roughly the floats that one layer keeps for each token until the backward pass.
        floats = 16 * size.width + 4 * size.inner_width + 4 * size.heads * longest
        tokens = most_static_tokens(lengths, longest) if static else int(lengths.sum())
        return 4 * floats * size.layers * tokens

    def rate_factor(self, weight: str) -> float:
        layer, layers = weight.partition("/")[0], self.architecture.layers
        if layer.isdigit() and self.architecture.shared_layers:
            return 1.0
        height = (int(layer) + 1) / layers if layer.isdigit() else float(is_head(weight))
        if self.frozen_layers and round(height * layers) <= self.frozen_layers:
            return 0.0
        return _BOTTOM_RATE * (_TOP_RATE / _BOTTOM_RATE) ** height

    def features(
        self,
        weights: Weights,
        batch: PackedBatch,
        dropout: Dropout | None = None,
        dtype: tf.DType = tf.float32,
    ) -> tf.Tensor:
        frozen = self.frozen_outputs(weights, batch, dtype) if self.frozen_layers else None
        return self.features_above(frozen, weights, batch, dropout, dtype)

    def frozen_outputs(self, weights: Weights, batch: PackedBatch, dtype: tf.DType) -> tf.Tensor:
        """For each token. They have no dropout, so that a row's are the same in every epoch."""
        size = replace(self.architecture, layers=self.frozen_layers)
        return encode(size, weights, split_pair(batch) if self.task.reads_pairs_apart else batch, dtype=dtype)

    def features_above(
        self,
        frozen: tf.Tensor | None,
        weights: Weights,
        batch: PackedBatch,
        dropout: Dropout | None,
        dtype: tf.DType,
    ) -> tf.Tensor:
        below = None if frozen is None else Below(self.frozen_layers, frozen)
        encode_tokens = functools.partial(
            encode, self.architecture, weights, below=below, dropout=dropout, dtype=dtype
        )
        return self.task.features(self.pooling, batch, encode_tokens)

    def outputs(self, weights: Weights, features: tf.Tensor, dropout: Dropout | None = None) -> tf.Tensor:
        return self.task.outputs(self.architecture, weights, features, dropout)


@dataclass(frozen=True)
class CachedBackbone:
    width: int

    def signature(self) -> tf.TensorSpec:
        return tf.TensorSpec([None, self.width])

    def batch(self, rows: np.ndarray, indices: np.ndarray, static_rows: int | None) -> np.ndarray:
        return padded(rows[indices], static_rows or max(len(indices), 1))

    def lengths(self, rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return np.ones(len(indices), int)

    def units(self, rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return indices

    def unit_counts(self, rows: np.ndarray, indices: np.ndarray) -> np.ndarray:
        return self.lengths(rows, indices)

    def size(self, batch: np.ndarray) -> int:
        return len(batch)

    def activation_bytes(self, lengths: np.ndarray, static: bool) -> float:
        return 1

    def rate_factor(self, weight: str) -> float:
        return 1.0

    def features(
        self, weights: Weights, batch: tf.Tensor, dropout: Dropout | None, dtype: tf.DType
    ) -> tf.Tensor:
        return batch

    def outputs(self, weights: Weights, features: tf.Tensor, dropout: Dropout | None = None) -> tf.Tensor:
        return head_outputs(weights, features, dropout)
