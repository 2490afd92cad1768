"""BERT on packed tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import tensorflow as tf

from models.encoders.blocks import Dropout, Weights, attend, dense, gelu, layer_norm, masked, rearrange
from models.encoders.families import Architecture
from preprocessing.batching.packing import PackedBatch

ACTIVATIONS: Mapping[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "gelu": gelu,
    "gelu_new": functools.partial(tf.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(tf.nn.gelu, approximate=True),
    "relu": tf.nn.relu,
}


class Below(NamedTuple):
    """The output of an encoder's lowest layers, for each token of a batch."""

    layers: int
    hidden: tf.Tensor


def encode(
    architecture: Architecture,
    weights: Weights,
    batch: PackedBatch,
    *,
    output_positions: tf.Tensor | None = None,
    below: Below | None = None,
    dropout: Dropout | None = None,
    dtype: tf.DType = tf.float32,
) -> tf.Tensor:
    """Returns the last layer's float32 output for each token, or only at `output_positions`."""
    drop, epsilon = dropout or Dropout(None), architecture.norm_epsilon
    # Where no gradient follows, TensorFlow merges its own GELU into the product before it.
    activation = (ACTIVATIONS if dropout else {**ACTIVATIONS, "gelu": tf.nn.gelu})[architecture.activation]
    first, hidden = below or (0, _embed(architecture, weights, batch))
    layers = range(first, architecture.layers)
    attention = _Attention(architecture, batch, drop, dtype, len(layers))
    hidden = drop(tf.cast(hidden, dtype), architecture.dropout)
    if architecture.embedding_width and not below:
        hidden = dense(weights, "projection", hidden)
    masks = drop.masks(tf.shape(hidden), dtype, architecture.dropout, 2 * len(layers))
    for number in layers:
        layer = 0 if architecture.shared_layers else number
        context = attention(dense(weights, f"{layer}/attention_in", hidden))
        if output_positions is not None and number == layers[-1]:
            hidden, context = tf.gather(hidden, output_positions), tf.gather(context, output_positions)
            masks = drop.masks(tf.shape(hidden), dtype, architecture.dropout, 2)
        update = masked(dense(weights, f"{layer}/attention_out", context), next(masks))
        hidden = layer_norm(weights, f"{layer}/attention_norm", hidden + update, epsilon)
        inner = activation(dense(weights, f"{layer}/inner", hidden))
        update = masked(dense(weights, f"{layer}/outer", inner), next(masks))
        hidden = layer_norm(weights, f"{layer}/outer_norm", hidden + update, epsilon)
    return tf.cast(hidden, tf.float32)


def _embed(architecture: Architecture, weights: Weights, batch: PackedBatch) -> tf.Tensor:
    hidden = tf.gather(weights["words"], batch.token_ids) + tf.gather(weights["positions"], batch.positions)
    if architecture.segments:
        hidden += tf.gather(weights["segments"], tf.minimum(batch.segment_ids, architecture.segments - 1))
    return layer_norm(weights, "norm", hidden, architecture.norm_epsilon)


class _Attention:
    """Self-attention within each row of one batch. The index arithmetic is shared by all layers."""

    def __init__(
        self, architecture: Architecture, batch: PackedBatch, drop: Dropout, dtype: tf.DType, uses: int
    ) -> None:
        self._architecture, heads = architecture, architecture.heads
        lines, width = tf.shape(batch.grid)[0], tf.shape(batch.grid)[1]
        occupied, tokens = batch.grid >= 0, tf.maximum(batch.grid, 0)
        rows = tf.where(occupied, tf.gather(batch.rows, tokens), -1)
        apart = rows[:, None, :, None] != rows[:, None, None, :]
        self._penalty = tf.cast(apart, dtype) * max(float(dtype.min) / 2, -1e30)
        shape = [lines, heads, width, width]
        self._masks = drop.masks(shape, dtype, architecture.attention_dropout, uses)

        # One gather of per-head vectors both places tokens in the grid and moves the heads to the front.
        head, part = tf.range(heads), tf.range(3)
        self._grid_to_tokens = (tokens[:, None, :] * heads) + head[:, None]  # [lines, heads, width]
        self._occupied = occupied[:, None, :, None]
        line, place = batch.slots // width, batch.slots % width
        self._tokens_to_grid = (line[:, None] * heads + head) * width + place[:, None]  # [tokens, heads]
        self._real = (batch.rows >= 0)[:, None, None]
        # The same for queries, keys and values at once: [3, lines, heads, width] and [tokens, 3, heads].
        self._grid_to_parts = (tokens[:, None, :] * 3 + part[:, None, None, None]) * heads + head[:, None]
        self._parts_to_grid = self._tokens_to_grid[:, None, :] + part[:, None] * (lines * heads * width)

    def __call__(self, projected: tf.Tensor) -> tf.Tensor:
        size = self._architecture
        head_width = size.width // size.heads
        parts = tf.reshape(projected, [-1, 3, size.heads, head_width])
        parts = rearrange(parts, self._grid_to_parts, self._parts_to_grid, self._real[:, None])
        context = attend(tf.unstack(parts, 3), self._penalty, next(self._masks))
        context = rearrange(context, self._tokens_to_grid, self._grid_to_tokens, self._occupied)
        return tf.reshape(context, [-1, size.width])
