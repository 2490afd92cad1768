"""The building blocks, with gradients written to make few passes over memory."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

# Variables or tensors by name.
type Weights = Mapping[str, Any]

# The uses of one dropout mask begin this far apart: no multiple of a layer's width, but aligned in memory, so
# that a slice copies nothing.
_MASK_STEP = 32 * 131


def dense(weights: Weights, name: str, inputs: tf.Tensor) -> tf.Tensor:
    kernel, bias = (tf.cast(weights[f"{name}/{part}"], inputs.dtype) for part in ("kernel", "bias"))
    return tf.nn.bias_add(tf.matmul(inputs, kernel), bias)


@tf.custom_gradient
def gelu(inputs: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    scaled = inputs * math.sqrt(0.5)
    share = 0.5 * tf.math.erf(scaled) + 0.5

    def gradient(upstream: tf.Tensor) -> tf.Tensor:
        return upstream * (share + tf.exp(-math.log(math.pi) / 2 - tf.square(scaled)) * scaled)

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


def attend(parts: Sequence[tf.Tensor], penalty: tf.Tensor, kept: tf.Tensor | None) -> tf.Tensor:
    """`parts` are the queries, keys and values, and `kept` is a dropout mask for the shares."""
    scale = 1 / math.sqrt(parts[0].shape[-1])

    @tf.custom_gradient
    def mix(query: tf.Tensor, key: tf.Tensor, value: tf.Tensor) -> tuple[tf.Tensor, Callable[..., Any]]:
        shares = tf.nn.softmax(tf.matmul(query, key, transpose_b=True) * scale + penalty)
        dropped = masked(shares, kept)
        context = tf.matmul(dropped, value)

        def gradient(upstream: tf.Tensor) -> tuple[tf.Tensor, ...]:
            scaled = upstream * scale
            # The softmax needs a sum over each row of shares, which equals this sum over a narrower one.
            level = tf.reduce_sum(tf.cast(scaled, tf.float32) * tf.cast(context, tf.float32), -1, True)
            pulls = masked(tf.matmul(scaled, value, transpose_b=True), kept)
            scores = (pulls - tf.cast(level, pulls.dtype)) * shares
            return (
                tf.matmul(scores, key),
                tf.matmul(scores, query, transpose_a=True),
                tf.matmul(dropped, upstream, transpose_a=True),
            )

        return context, gradient

    return mix(*parts)


def masked(values: tf.Tensor, kept: tf.Tensor | None) -> tf.Tensor:
    return values if kept is None else values * kept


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
        self._draws = 0

    def __call__(self, inputs: tf.Tensor, rate: float) -> tf.Tensor:
        return masked(inputs, next(self.masks(tf.shape(inputs), inputs.dtype, rate, 1)))

    def masks(self, shape: Any, dtype: tf.DType, rate: float, uses: int) -> Iterator[tf.Tensor | None]:
        """Random bits are most of dropout's cost on a CPU, so these are shifted views of one draw."""
        if self._seed is None or rate == 0:
            return itertools.repeat(None)
        self._draws += 1
        count, seed = tf.reduce_prod(shape), self._seed + tf.constant([self._draws << 32, 0], tf.int64)
        bits = tf.random.stateless_uniform([(count + uses * _MASK_STEP) // 4], seed, None, None, tf.int32)
        # One byte a value gives rates in steps of 1/256.
        dropped = min(round(rate * 256), 255)
        kept = tf.cast(tf.reshape(tf.bitcast(bits, tf.uint8), [-1]) >= dropped, dtype) * (
            256 / (256 - dropped)
        )
        return (tf.reshape(tf.slice(kept, [use * _MASK_STEP], [count]), shape) for use in range(uses))
