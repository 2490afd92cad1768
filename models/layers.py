"""The building blocks, with gradients written to make few passes over memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

# Variables or tensors by name.
Weights = Mapping[str, Any]


def dense(weights: Weights, name: str, inputs: tf.Tensor) -> tf.Tensor:
    kernel, bias = (tf.cast(weights[f"{name}/{part}"], inputs.dtype) for part in ("kernel", "bias"))
    return tf.nn.bias_add(tf.matmul(inputs, kernel), bias)


@tf.custom_gradient
def gelu(inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    scaled = inputs * math.sqrt(0.5)
    share = 0.5 * tf.math.erf(scaled) + 0.5

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        return upstream * (share + tf.exp(-tf.square(scaled)) * scaled * (1 / math.sqrt(math.pi)))

    return inputs * share, gradient


def layer_norm(weights: Weights, name: str, inputs: tf.Tensor, epsilon: float) -> tf.Tensor:
    """Computed in float32 whatever the inputs' type."""

    @tf.custom_gradient
    def standardize(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        centred = values - _row_mean(values)
        inverse = tf.math.rsqrt(_row_mean(tf.square(centred)) + epsilon)
        standard = centred * inverse

        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            return (upstream - _row_mean(upstream) - standard * _row_mean(upstream * standard)) * inverse

        return standard, gradient

    scaled = standardize(tf.cast(inputs, tf.float32)) * weights[f"{name}/scale"]
    return tf.cast(tf.nn.bias_add(scaled, weights[f"{name}/bias"]), inputs.dtype)


def _row_mean(values: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(values, axis=-1, keepdims=True)


def rearrange(vectors: tf.Tensor, sources: tf.Tensor, destinations: tf.Tensor, read: tf.Tensor) -> tf.Tensor:
    """Gathers vectors by their flat index. The gradient is the opposite gather, not a slow scatter.

    `destinations` says where each vector goes and `read` whether it goes anywhere. A filler may copy any
    vector, provided that no loss depends on the filler.
    """
    width = vectors.shape[-1]

    @tf.custom_gradient
    def gather(values: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        def gradient(upstream: tf.Tensor) -> tf.Tensor:
            return tf.gather(tf.reshape(upstream, [-1, width]), destinations) * tf.cast(read, upstream.dtype)

        return tf.gather(tf.reshape(values, [-1, width]), sources), gradient

    return gather(vectors)


class Dropout:
    """Dropout as a pure function of a seed (two integers), or switched off by having none."""

    def __init__(self, seed: tf.Tensor | None) -> None:
        self._seed = seed
        self._uses = 0

    def __call__(self, inputs: tf.Tensor, rate: float) -> tf.Tensor:
        if self._seed is None or rate == 0:
            return inputs
        self._uses += 1
        # Random bits are most of dropout's cost on a CPU. One byte a value gives rates in steps of 1/256.
        count = tf.size(inputs)
        bits = tf.random.stateless_uniform(
            [(count + 3) // 4],
            self._seed + tf.constant([self._uses << 32, 0], tf.int64),
            None,
            None,
            tf.int32,
        )
        draws = tf.reshape(tf.reshape(tf.bitcast(bits, tf.uint8), [-1])[:count], tf.shape(inputs))
        dropped = min(round(rate * 256), 255)
        return inputs * (tf.cast(draws >= dropped, inputs.dtype) * (256 / (256 - dropped)))
