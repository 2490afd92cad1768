"""From a vector for each token to one for each row."""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from preprocessing.batching.packing import PackedBatch

# `encoder.encode` with all but the batch and `output_positions` filled in.
type EncodeTokens = Callable[..., tf.Tensor]


def pool(kind: str, batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor:
    if kind == "cls":
        return encode_tokens(batch, output_positions=batch.starts)
    # The segment ops ignore filler tokens, whose row is negative.
    hidden, rows = encode_tokens(batch), tf.size(batch.starts)
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(hidden[:, :1]), batch.rows, rows)
    if kind == "max":
        return tf.where(sizes > 0, tf.math.unsorted_segment_max(hidden, batch.rows, rows), 0.0)
    return tf.math.unsorted_segment_sum(hidden, batch.rows, rows) / tf.maximum(sizes, 1.0)


def split_pair(batch: PackedBatch) -> PackedBatch:
    """The same tokens in the same places, with the two segments of each row as rows of their own."""
    first_lengths = tf.math.unsorted_segment_sum(1 - batch.segment_ids, batch.rows, tf.size(batch.starts))
    return batch._replace(
        rows=tf.where(batch.rows >= 0, 2 * batch.rows + batch.segment_ids, -1),
        starts=tf.reshape(tf.stack([batch.starts, batch.starts + first_lengths], 1), [-1]),
        positions=batch.positions - batch.segment_ids * tf.gather(first_lengths, tf.maximum(batch.rows, 0)),
        segment_ids=tf.zeros_like(batch.segment_ids),
    )


def pool_apart(kind: str, batch: PackedBatch, encode_tokens: EncodeTokens) -> tuple[tf.Tensor, tf.Tensor]:
    """A unit vector for each of a row's `split_pair`."""
    vectors = tf.math.l2_normalize(pool(kind, split_pair(batch), encode_tokens), 1)
    return vectors[::2], vectors[1::2]
