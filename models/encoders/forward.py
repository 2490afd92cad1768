"""Runs the encoder in TensorFlow, on a packed batch."""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from models.encoders import blocks
from models.encoders.architecture import WORD_EMBEDDINGS, Architecture
from models.encoders.blocks import Dropout, Weights
from models.encoders.packed_attention import PackedAttention
from models.encoders.transformer import embed, run_layers
from preprocessing.batching.packing import PackedBatch

ACTIVATIONS: Mapping[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "gelu": blocks.gelu,
    "gelu_new": functools.partial(tf.nn.gelu, approximate=True),
    "gelu_pytorch_tanh": functools.partial(tf.nn.gelu, approximate=True),
    "relu": tf.nn.relu,
    "tanh": tf.tanh,
    "identity": tf.identity,
    "silu": tf.nn.silu,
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
    ops = TensorFlowOperations(architecture, weights, batch, dropout, dtype)
    start = cached_layers or embeddings(architecture, weights, batch)
    return tf.cast(run_layers(ops, architecture, start.hidden, start.layers, output_positions), tf.float32)


def embeddings(architecture: Architecture, weights: Weights, batch: PackedBatch) -> CachedLayers:
    ops = TensorFlowLayers(architecture, weights)
    return CachedLayers(0, embed(ops, architecture, batch.token_ids, batch.positions, batch.segment_ids))


class TensorFlowLayers:
    """Implements `operations.Layers`."""

    gather, transpose = staticmethod(tf.gather), staticmethod(tf.transpose)
    reshape, matmul = staticmethod(tf.reshape), staticmethod(tf.matmul)
    cos, sin = staticmethod(tf.cos), staticmethod(tf.sin)
    add, multiply = staticmethod(operator.add), staticmethod(operator.mul)
    minimum, maximum = staticmethod(tf.minimum), staticmethod(tf.maximum)

    def __init__(self, architecture: Architecture, weights: Weights) -> None:
        self._architecture, self._weights, self._activations = architecture, weights, ACTIVATIONS

    def weight(self, name: str) -> tf.Tensor:
        return self._weights[name]

    def constant(self, values: np.ndarray) -> tf.Tensor:
        return tf.constant(values, tf.float32 if values.dtype.kind == "f" else tf.int32)

    def reverse(self, values: tf.Tensor, axis: int) -> tf.Tensor:
        return tf.reverse(values, [axis])

    def roll(self, values: tf.Tensor, shift: int) -> tf.Tensor:
        return tf.concat([values[-shift:], values[:-shift]], 0)

    def concatenate(self, parts: Sequence[tf.Tensor]) -> tf.Tensor:
        return tf.concat(parts, -1)

    def split(self, values: tf.Tensor, sizes: list[int]) -> list[tf.Tensor]:
        return list(tf.split(values, sizes, -1))

    def dense(self, name: str, inputs: tf.Tensor) -> tf.Tensor:
        return blocks.dense(self._weights, name, inputs)

    def layer_norm(self, name: str, inputs: tf.Tensor) -> tf.Tensor:
        return blocks.layer_norm(self._weights, name, inputs, self._architecture.norm_epsilon)

    def affine(self, name: str, inputs: tf.Tensor) -> tf.Tensor:
        return blocks.affine(self._weights, name, inputs, inputs.dtype)

    def activation(self, kind: str, inputs: tf.Tensor) -> tf.Tensor:
        return self._activations[kind](inputs)

    def tied_dense(self, name: str, inputs: tf.Tensor) -> tf.Tensor:
        logits = tf.matmul(inputs, self._weights[WORD_EMBEDDINGS], transpose_b=True)
        return tf.nn.bias_add(logits, self._weights[f"{name}/bias"])


class TensorFlowOperations(TensorFlowLayers):
    """Implements `operations.Operations` for one batch."""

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

    def to_compute_dtype(self, values: tf.Tensor) -> tf.Tensor:
        return tf.cast(values, self._dtype)

    def dropout(self, inputs: tf.Tensor) -> tf.Tensor:
        return self._dropout(inputs, self._architecture.dropout)

    def residual_dropout(self, inputs: tf.Tensor) -> tf.Tensor:
        return blocks.apply_mask(inputs, next(self._residual_masks))

    def attention_grid(self, layers: int) -> PackedAttention:
        return PackedAttention(self._architecture, self._batch, self._dropout, self._dtype, layers)

    def start_layers(self, hidden: tf.Tensor, layers: int) -> tf.Tensor:
        rate = self._architecture.dropout
        self._residual_masks = self._dropout.masks(tf.shape(hidden), self._dtype, rate, 2 * layers)
        return hidden
