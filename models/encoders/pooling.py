"""Pools the tokens' vectors into one vector for each sequence."""

from collections.abc import Callable

import tensorflow as tf

from preprocessing.batching.packing import PackedBatch

# `forward.encode` with every argument bound except the batch and `output_positions`.
type EncodeTokens = Callable[..., tf.Tensor]


def pool(kind: str, batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor:
    """Returns a vector for each sequence. `kind` is "cls", "mean" or "max"."""
    if kind == "cls":
        return encode_tokens(batch, output_positions=batch.starts)
    # The segment ops ignore padding tokens, whose row is -1.
    hidden, rows = encode_tokens(batch), tf.size(batch.starts)
    lengths = tf.math.unsorted_segment_sum(tf.ones_like(hidden[:, :1]), batch.rows, rows)
    if kind == "max":
        return tf.where(lengths > 0, tf.math.unsorted_segment_max(hidden, batch.rows, rows), 0.0)
    return tf.math.unsorted_segment_sum(hidden, batch.rows, rows) / tf.maximum(lengths, 1.0)


def split_pair(batch: PackedBatch) -> PackedBatch:
    """Returns the batch with each pair's two segments as separate sequences. No token moves."""
    first_lengths = tf.math.unsorted_segment_sum(1 - batch.segment_ids, batch.rows, tf.size(batch.starts))
    return batch._replace(
        rows=tf.where(batch.rows >= 0, 2 * batch.rows + batch.segment_ids, -1),
        starts=tf.reshape(tf.stack([batch.starts, batch.starts + first_lengths], 1), [-1]),
        positions=batch.positions - batch.segment_ids * tf.gather(first_lengths, tf.maximum(batch.rows, 0)),
        segment_ids=tf.zeros_like(batch.segment_ids),
    )


def pool_pair_separately(
    kind: str, batch: PackedBatch, encode_tokens: EncodeTokens
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the L2-normalized vectors of the first and of the second texts, each encoded on its own."""
    vectors = tf.math.l2_normalize(pool(kind, split_pair(batch), encode_tokens), 1)
    return vectors[::2], vectors[1::2]
