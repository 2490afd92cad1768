"""From a vector for each token to one for each row."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import tensorflow as tf

from preprocessing.packing import PackedBatch

# `encoder.encode` with all but `wanted` filled in.
EncodeTokens = Callable[..., tf.Tensor]


@dataclass(frozen=True)
class Pooling:
    kind: str
    texts: int = 1

    def width(self, encoder_width: int) -> int:
        return encoder_width * (3 if self.texts == 2 and self.kind != "cls" else 1)

    def __call__(self, batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor:
        if self.kind == "cls":
            return encode_tokens(wanted=batch.starts)
        # Filler tokens get a negative owner, which the segment ops ignore.
        owners, count = batch.rows * self.texts + batch.segment_ids, tf.size(batch.starts) * self.texts
        hidden = encode_tokens()
        sizes = tf.math.unsorted_segment_sum(tf.ones_like(hidden[:, :1]), owners, count)
        if self.kind == "max":
            pooled = tf.where(sizes > 0, tf.math.unsorted_segment_max(hidden, owners, count), 0.0)
        else:
            pooled = tf.math.unsorted_segment_sum(hidden, owners, count) / tf.maximum(sizes, 1.0)
        if self.texts == 1:
            return pooled
        # A linear head cannot form the distance between the two texts, so it is handed over.
        first, second = pooled[0::2], pooled[1::2]
        return tf.concat([first, second, tf.abs(first - second)], axis=1)
