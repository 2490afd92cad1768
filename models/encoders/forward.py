"""Runs the encoder in TensorFlow, on a packed batch."""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import NamedTuple

import tensorflow as tf

from models.encoders import blocks
from models.encoders.blocks import Dropout, Weights
from models.encoders.families import WORD_EMBEDDINGS, Architecture
from models.encoders.transformer import embed, run_layers
from preprocessing.batching.packing import PackedBatch

ACTIVATIONS: Mapping[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "gelu": blocks.gelu,
    "gelu_new": functools.partial(tf.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(tf.nn.gelu, approximate=True),
    "relu": tf.nn.relu,
}


class CachedLayers(NamedTuple):
    """The output of the lowest `layers` layers for each token of a batch, from which `encode` continues."""

    layers: int
    hidden: tf.Tensor


def encode(
    architecture: Architecture,
    weights: Weights,
    batch: PackedBatch,
    *,
    output_positions: tf.Tensor | None = None,
    cached_layers: CachedLayers | None = None,
    dropout: Dropout | None = None,
    dtype: tf.DType = tf.float32,
) -> tf.Tensor:
    """Returns the last layer's float32 output for each token, or only at `output_positions`.

    The layers compute in `dtype`. Leave out `dropout` only if no gradient will be taken.
    """
    ops = _TensorFlowOperations(architecture, weights, batch, dropout, dtype)
    start = cached_layers or CachedLayers(
        0, embed(ops, architecture, batch.token_ids, batch.positions, batch.segment_ids)
    )
    return tf.cast(run_layers(ops, architecture, start.hidden, start.layers, output_positions), tf.float32)


class TensorFlowLayers:
    """Implements `transformer.Layers`."""

    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self._architecture, self._weights, self._activations = architecture, weights, ACTIVATIONS

    def dense(self, name: str, inputs: tf.Tensor) -> tf.Tensor:
        return blocks.dense(self._weights, name, inputs)

    def layer_norm(self, name: str, inputs: tf.Tensor) -> tf.Tensor:
        return blocks.layer_norm(self._weights, name, inputs, self._architecture.norm_epsilon)

    def activation(self, kind: str, inputs: tf.Tensor) -> tf.Tensor:
        return self._activations[kind](inputs)

    def tied_dense(self, name: str, inputs: tf.Tensor) -> tf.Tensor:
        logits = tf.matmul(inputs, self._weights[WORD_EMBEDDINGS], transpose_b=True)
        return tf.nn.bias_add(logits, self._weights[f"{name}/bias"])


class _TensorFlowOperations(TensorFlowLayers):
    """Implements `transformer.Operations` for one batch."""

    gather, add, minimum = staticmethod(tf.gather), staticmethod(operator.add), staticmethod(tf.minimum)

    def __init__(
        self,
        architecture: Architecture,
        weights: Weights,
        batch: PackedBatch,
        dropout: Dropout | None,
        dtype: tf.DType,
    ) -> None:
        super().__init__(architecture, weights)
        self._batch, self._dropout, self._dtype = batch, dropout or Dropout(None), dtype
        # In inference, TensorFlow fuses its own GELU with the preceding matrix product.
        self._activations = ACTIVATIONS if dropout else {**ACTIVATIONS, "gelu": tf.nn.gelu}

    def weight(self, name: str) -> tf.Tensor:
        return self._weights[name]

    def embedding_dropout(self, inputs: tf.Tensor) -> tf.Tensor:
        # The embeddings are float32, and everything from here on is in the compute dtype.
        return self._dropout(tf.cast(inputs, self._dtype), self._architecture.dropout)

    def residual_dropout(self, inputs: tf.Tensor) -> tf.Tensor:
        return blocks.apply_mask(inputs, next(self._residual_masks))

    def self_attention(self, layers: int) -> Callable[[tf.Tensor], tf.Tensor]:
        return _PackedAttention(self._architecture, self._batch, self._dropout, self._dtype, layers)

    def start_layers(self, hidden: tf.Tensor, layers: int) -> tf.Tensor:
        rate = self._architecture.dropout
        self._residual_masks = self._dropout.masks(tf.shape(hidden), self._dtype, rate, 2 * layers)
        return hidden


class _PackedAttention:
    """Self-attention in the batch's grid, where a block mask separates the sequences that share a grid row.

    The gather indices are computed once, and all layers use them.
    """

    def __init__(
        self, architecture: Architecture, batch: PackedBatch, dropout: Dropout, dtype: tf.DType, layers: int
    ) -> None:
        self._architecture, heads = architecture, architecture.heads
        height, width = tf.shape(batch.grid)[0], tf.shape(batch.grid)[1]
        is_occupied, tokens = batch.grid >= 0, tf.maximum(batch.grid, 0)
        sequence = tf.where(is_occupied, tf.gather(batch.rows, tokens), -1)
        is_blocked = sequence[:, None, :, None] != sequence[:, None, None, :]
        self._attention_bias = tf.cast(is_blocked, dtype) * max(float(dtype.min) / 2, -1e30)
        shape = [height, heads, width, width]
        self._dropout_masks = dropout.masks(shape, dtype, architecture.attention_dropout, layers)

        # One gather of per-head vectors both places tokens in the grid and moves the heads to the front.
        head, qkv = tf.range(heads), tf.range(3)
        self._grid_to_tokens = (tokens[:, None, :] * heads) + head[:, None]  # [height, heads, width]
        self._is_occupied = is_occupied[:, None, :, None]
        row, column = batch.slots // width, batch.slots % width
        self._tokens_to_grid = (row[:, None] * heads + head) * width + column[:, None]  # [tokens, heads]
        self._is_real = (batch.rows >= 0)[:, None, None]
        # The same for queries, keys and values at once: [3, height, heads, width] and [tokens, 3, heads].
        self._grid_to_qkv = (tokens[:, None, :] * 3 + qkv[:, None, None, None]) * heads + head[:, None]
        self._qkv_to_grid = self._tokens_to_grid[:, None, :] + qkv[:, None] * (height * heads * width)

    def __call__(self, qkv: tf.Tensor) -> tf.Tensor:
        heads, width = self._architecture.heads, self._architecture.width
        qkv = tf.reshape(qkv, [-1, 3, heads, width // heads])
        qkv = blocks.rearrange(qkv, self._grid_to_qkv, self._qkv_to_grid, self._is_real[:, None])
        context = blocks.attend(tf.unstack(qkv, 3), self._attention_bias, next(self._dropout_masks))
        context = blocks.rearrange(context, self._tokens_to_grid, self._grid_to_tokens, self._is_occupied)
        return tf.reshape(context, [-1, width])
