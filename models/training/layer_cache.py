"""Caches the output of the frozen layers, so that training steps only run the layers above them."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from common.progress import progress
from models.encoders.blocks import Dropout, Weights
from models.encoders.checkpoint import Arrays
from models.hardware import Hardware
from models.settings import TrainingSettings
from models.split import Split
from models.training.backbones import EncoderBackbone
from models.training.learner import Learner
from preprocessing.batching.packing import TokenRows, padded, ragged_indices

# Larger data sets are not cached. They run the frozen layers at each step, with the same result.
_MAX_CACHE_BYTES = 2**30
_BLOCK_TOKENS = 2**14


class LayerCache:
    def __init__(
        self, backbone: EncoderBackbone, weights: Arrays, hardware: Hardware, settings: TrainingSettings
    ) -> None:
        frozen = {name: value for name, value in weights.items() if not backbone.rate_factor(name)}
        self._learner = Learner(_FrozenLayers(**vars(backbone)), backbone.task, frozen, hardware, settings)
        # This backbone reads the splits that `fill` returns.
        self.backbone = _TrainableLayers(**vars(backbone), dtype=hardware.dtype)

    @staticmethod
    def can_hold(backbone: EncoderBackbone, splits: Sequence[Split], dtype: tf.DType) -> bool:
        if not backbone.frozen_layers or any(split.resample for split in splits):
            return False
        tokens = sum(len(split.rows.token_ids) for split in splits)
        return tokens * backbone.architecture.width * int(dtype.size) <= _MAX_CACHE_BYTES

    def fill(self, split: Split) -> Split:
        """Returns the split with the output of the frozen layers attached to each token."""
        rows, token_count = split.rows, len(split.rows.token_ids)
        all_tokens = dataclasses.replace(rows, output_positions=np.ones(token_count, bool))
        states = np.empty((token_count, self.backbone.architecture.width), self.backbone.dtype.as_numpy_dtype)
        # Rows are grouped by length, to keep padding in attention low.
        done = 0
        for block in rows.groups_by_length(_BLOCK_TOKENS):
            tokens = ragged_indices(rows.row_splits, block)
            states[tokens] = self._learner.features(all_tokens, block)
            done += len(tokens)
            progress("frozen layers", done, token_count)
        cached = _CachedRows(rows.token_ids, rows.segment_ids, rows.row_splits, rows.output_positions, states)
        return split._replace(rows=cached)


@dataclass(frozen=True)
class _CachedRows(TokenRows):
    hidden_states: Any = None  # [tokens, width]


@dataclass(frozen=True)
class _FrozenLayers(EncoderBackbone):
    def features(self, weights: Weights, batch: Any, dropout: Dropout | None, dtype: tf.DType) -> tf.Tensor:
        return tf.gather(self.frozen_outputs(weights, batch, dtype), batch.output_positions)


@dataclass(frozen=True)
class _TrainableLayers(EncoderBackbone):
    """Its batches are pairs of a packed batch and the cached hidden states of its tokens."""

    dtype: tf.DType = tf.float32

    def signature(self) -> Any:
        return super().signature(), tf.TensorSpec([None, self.architecture.width], self.dtype)

    def batch(self, rows: Any, indices: np.ndarray, static_rows: int | None) -> Any:
        packed = super().batch(rows, indices, static_rows)
        frozen_states = rows.hidden_states[ragged_indices(rows.row_splits, indices)]
        return packed, padded(frozen_states, len(packed.token_ids))

    def padded_target_count(self, batch: Any) -> int:
        return super().padded_target_count(batch[0])

    def features(self, weights: Weights, batch: Any, dropout: Dropout | None, dtype: tf.DType) -> tf.Tensor:
        packed, frozen_states = batch
        return self.head_inputs(packed, self.encoder_above(frozen_states, weights, dropout, dtype))
