"""From a vector for each token to one for each row."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from preprocessing.packing import PackedBatch

# `encoder.encode` with all but `wanted` filled in.
EncodeTokens = Callable[..., tf.Tensor]


def pool(kind: str, batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor:
    if kind == "cls":
        return encode_tokens(wanted=batch.starts)
    # The segment ops ignore filler tokens, whose row is negative.
    hidden, rows = encode_tokens(), tf.size(batch.starts)
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(hidden[:, :1]), batch.rows, rows)
    if kind == "max":
        return tf.where(sizes > 0, tf.math.unsorted_segment_max(hidden, batch.rows, rows), 0.0)
    return tf.math.unsorted_segment_sum(hidden, batch.rows, rows) / tf.maximum(sizes, 1.0)
