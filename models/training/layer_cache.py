"""Runs the frozen layers once for each row, so that every step starts above them."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from common.progress import progress
from models.encoders.blocks import Dropout, Weights
from models.hardware import Hardware
from models.settings import TrainingSettings
from models.split import Split
from models.training.backbones import EncoderBackbone
from models.training.learner import Learner
from preprocessing.batching.packing import PackedBatch, TokenRows, members, padded

# Rows beyond this go through the frozen layers at each step instead, with the same result.
_MOST_BYTES = 2**30
_BLOCK_TOKENS = 2**14


class LayerCache:
    def __init__(
        self,
        backbone: EncoderBackbone,
        weights: Mapping[str, np.ndarray],
        hardware: Hardware,
        settings: TrainingSettings,
    ) -> None:
        frozen = {name: value for name, value in weights.items() if not backbone.rate_factor(name)}
        self._lower = Learner(_Lower(**vars(backbone)), backbone.task, frozen, hardware, settings)
        # It takes the rows that `fill` gives.
        self.backbone = _Upper(**vars(backbone), dtype=hardware.dtype)

    @staticmethod
    def suits(backbone: EncoderBackbone, splits: Sequence[Split], dtype: tf.DType) -> bool:
        size = sum(len(split.rows.token_ids) for split in splits) * backbone.architecture.width * dtype.size
        return (
            bool(backbone.frozen_layers) and size <= _MOST_BYTES and not any(split.redraw for split in splits)
        )

    def fill(self, split: Split) -> Split:
        rows, count = split.rows, len(split.rows.token_ids)
        every = dataclasses.replace(rows, output_positions=np.ones(count, bool))
        hidden = np.empty((count, self.backbone.architecture.width), self.backbone.dtype.as_numpy_dtype)
        # Rows of like length share a block, so that little of attention's grid is empty.
        order = np.argsort(np.diff(rows.row_splits), kind="stable")
        numbers, done = np.cumsum(rows.lengths(order)) // _BLOCK_TOKENS, 0
        for block in np.split(order, np.flatnonzero(np.diff(numbers)) + 1):
            tokens = members(rows.row_splits, block)
            hidden[tokens] = self._lower.features(every, block)
            done += len(tokens)
            progress("frozen layers", done, count)
        return split._replace(
            rows=_CachedRows(rows.token_ids, rows.segment_ids, rows.row_splits, rows.output_positions, hidden)
        )


@dataclass(frozen=True)
class _CachedRows(TokenRows):
    hidden: Any = None  # [tokens, width]


@dataclass(frozen=True)
class _Lower(EncoderBackbone):
    def features(
        self,
        weights: Weights,
        batch: PackedBatch,
        dropout: Dropout | None = None,
        dtype: tf.DType = tf.float32,
    ) -> tf.Tensor:
        return tf.gather(self.frozen_outputs(weights, batch, dtype), batch.output_positions)


@dataclass(frozen=True)
class _Upper(EncoderBackbone):
    """A batch comes with its tokens' frozen outputs."""

    dtype: tf.DType = tf.float32

    def signature(self) -> Any:
        return super().signature(), tf.TensorSpec([None, self.architecture.width], self.dtype)

    def batch(self, rows: Any, indices: np.ndarray, static_rows: int | None) -> Any:
        packed = super().batch(rows, indices, static_rows)
        return packed, padded(rows.hidden[members(rows.row_splits, indices)], len(packed.token_ids))

    def size(self, batch: Any) -> int:
        return super().size(batch[0])

    def features(
        self, weights: Weights, batch: Any, dropout: Dropout | None = None, dtype: tf.DType = tf.float32
    ) -> tf.Tensor:
        return self.features_above(batch[1], weights, batch[0], dropout, dtype)
