"""BERT on packed tokens."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping

import tensorflow as tf

from models.families import Architecture
from models.layers import Dropout, Weights, dense, gelu, layer_norm, rearrange
from preprocessing.packing import PackedBatch

ACTIVATIONS: Mapping[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "gelu": gelu,
    "gelu_new": functools.partial(tf.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(tf.nn.gelu, approximate=True),
    "relu": tf.nn.relu,
}


def encode(
    architecture: Architecture,
    weights: Weights,
    batch: PackedBatch,
    *,
    wanted: tf.Tensor | None = None,
    dropout: Dropout | None = None,
    dtype: tf.DType = tf.float32,
) -> tf.Tensor:
    """The last layer's float32 output for each token, or only for the tokens at the indices `wanted`."""
    drop = dropout or Dropout(None)
    epsilon = architecture.norm_epsilon
    attention = _Attention(architecture, batch, drop)
    hidden = tf.gather(weights["words"], batch.token_ids) + tf.gather(weights["positions"], batch.positions)
    if architecture.segments:
        hidden += tf.gather(weights["segments"], tf.minimum(batch.segment_ids, architecture.segments - 1))
    hidden = drop(tf.cast(layer_norm(weights, "norm", hidden, epsilon), dtype), architecture.dropout)
    if architecture.embedding_width:
        hidden = dense(weights, "projection", hidden)
    for number in range(architecture.layers):
        layer = 0 if architecture.shared_layers else number
        context = attention(dense(weights, f"{layer}/attention_in", hidden))
        if wanted is not None and number == architecture.layers - 1:
            hidden, context = tf.gather(hidden, wanted), tf.gather(context, wanted)
        update = drop(dense(weights, f"{layer}/attention_out", context), architecture.dropout)
        hidden = layer_norm(weights, f"{layer}/attention_norm", hidden + update, epsilon)
        inner = ACTIVATIONS[architecture.activation](dense(weights, f"{layer}/inner", hidden))
        update = drop(dense(weights, f"{layer}/outer", inner), architecture.dropout)
        hidden = layer_norm(weights, f"{layer}/outer_norm", hidden + update, epsilon)
    return tf.cast(hidden, tf.float32)


class _Attention:
    """Self-attention within each row of one batch. The index arithmetic is shared by all layers."""

    def __init__(self, architecture: Architecture, batch: PackedBatch, drop: Dropout) -> None:
        self._architecture, self._drop = architecture, drop
        heads = architecture.heads
        lines, width = tf.shape(batch.grid)[0], tf.shape(batch.grid)[1]
        occupied, tokens = batch.grid >= 0, tf.maximum(batch.grid, 0)
        rows = tf.where(occupied, tf.gather(batch.rows, tokens), -1)
        self._mask = tf.where(rows[:, None, :, None] == rows[:, None, None, :], 0.0, -1e30)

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
        query, key, value = tf.unstack(
            rearrange(parts, self._grid_to_parts, self._parts_to_grid, self._real[:, None]), 3
        )
        scores = tf.matmul(query * (1 / math.sqrt(head_width)), key, transpose_b=True)
        shares = tf.cast(tf.nn.softmax(tf.cast(scores, tf.float32) + self._mask), value.dtype)
        context = tf.matmul(self._drop(shares, size.attention_dropout), value)
        context = rearrange(context, self._tokens_to_grid, self._grid_to_tokens, self._occupied)
        return tf.reshape(context, [-1, size.width])
