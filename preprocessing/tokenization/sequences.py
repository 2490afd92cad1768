"""Builds the encoder's input sequences from tokenized texts, in training and in the exported model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from preprocessing.tokenization.vocabulary import Vocabulary

_START, _SEPARATOR = range(2)


class TokenizedTexts(NamedTuple):
    """One tokenized text column. The optional fields align with `ids.values`, for tasks that need offsets."""

    ids: tf.RaggedTensor
    # Each token's span of characters in its text.
    starts: Any = None
    ends: Any = None
    opens: Any = None  # whether the token begins a word


class Sequences(NamedTuple):
    """Encoder inputs. Every other field aligns with `token_ids.values`, except for `example_index`."""

    token_ids: tf.RaggedTensor
    segment_ids: tf.Tensor
    example_index: tf.Tensor  # the input row of each sequence
    source_indices: tf.Tensor  # in the last column's `ids.values`; -1 for a token from elsewhere
    # Where windows overlap, a token is central in just one: the window in which it is furthest from the edge.
    is_central: tf.Tensor
    # A mask of the tokens that the head reads, or None if it reads one vector per sequence.
    output_positions: Any = None


@dataclass(frozen=True)
class Layout:
    """Adds the special tokens and fits texts into `max_length`, by truncation or with sliding windows."""

    vocabulary: Vocabulary
    max_length: int

    def budget(self, text_count: int) -> int:
        """Returns how many text tokens fit in a sequence beside the special tokens."""
        return self.max_length - 2 - (text_count - 1) * self.vocabulary.separators

    def truncate(self, columns: Sequence[TokenizedTexts]) -> Sequences:
        """Returns one sequence per row. The longer text of a pair is truncated first."""
        kept = _truncated_lengths([column.ids.row_lengths() for column in columns], self.budget(len(columns)))
        return self._join(columns, tf.range(tf.size(kept[0], tf.int64)), 0, kept)

    def separate_pair(self, columns: Sequence[TokenizedTexts]) -> Sequences:
        """Returns one sequence per pair, in which segments 0 and 1 each have their own special tokens."""
        first, second = (self.truncate([column]).token_ids for column in columns)
        token_ids = tf.concat([first, second], 1)
        segment_ids = tf.concat([tf.zeros_like(first), tf.ones_like(second)], 1).values
        no_indices = tf.zeros_like(segment_ids, tf.int64) - 1
        return Sequences(token_ids, segment_ids, tf.range(token_ids.nrows()), no_indices, no_indices >= 0)

    def windows(self, columns: Sequence[TokenizedTexts], overlap: float = 0.25) -> Sequences:
        """Returns sliding windows over each row's last text. A pair's first text is repeated in each.

        With room for 8 tokens, a text of 14 has the windows 0-7 and 6-13, in which 0-6 and 7-13 are central.
        If both texts are long, the first gets half of the room.
        """
        budget, length = self.budget(len(columns)), columns[-1].ids.row_lengths()
        prefix = [_truncated_lengths([first.ids.row_lengths(), length], budget)[0] for first in columns[:-1]]
        room = budget - (prefix[0] if prefix else tf.zeros_like(length))
        shared = tf.cast(tf.cast(room, tf.float32) * overlap, tf.int64)
        stride = tf.maximum(room - shared, 1)
        windows = tf.ragged.range(tf.maximum((length - shared + stride - 1) // stride, 1))
        example_index, window_index = windows.value_rowids(), windows.values
        length, room, shared, stride, window_count, *prefix = (
            tf.gather(values, example_index)
            for values in (length, room, shared, stride, windows.row_lengths(), *prefix)
        )
        start = window_index * stride
        sequences = self._join(columns, example_index, start, [*prefix, tf.minimum(room, length - start)])

        text_start = tf.gather(columns[-1].ids.row_splits, example_index)
        low = text_start + tf.where(window_index > 0, start + shared // 2, 0)
        high = text_start + tf.where(window_index < window_count - 1, start + stride + shared // 2, length)
        low, high = (tf.gather(bound, sequences.token_ids.value_rowids()) for bound in (low, high))
        is_central = (sequences.source_indices >= low) & (sequences.source_indices < high)
        return sequences._replace(is_central=is_central)

    def _join(
        self, columns: Sequence[TokenizedTexts], example_index: tf.Tensor, skip: Any, lengths: list[tf.Tensor]
    ) -> Sequences:
        """Returns "[CLS] first [SEP] second [SEP]" with `lengths` tokens of each text.

        The last text starts `skip` tokens in. All ids go into one pool, and one gather reads its spans.
        """
        vocabulary, ones = self.vocabulary, tf.ones_like(example_index)
        pool = [tf.constant([vocabulary.start_id, vocabulary.separator_id])]
        spans, pool_size = [(ones * _START, ones, 0)], 2  # a span is (start in the pool, length, segment)
        for index, (column, length) in enumerate(zip(columns, lengths, strict=True)):
            offset, is_last, segment = pool_size, index == len(columns) - 1, index * vocabulary.second_segment
            pool.append(tf.cast(column.ids.values, tf.int32))
            pool_size = offset + tf.size(pool[-1], tf.int64)
            start = offset + tf.gather(column.ids.row_splits, example_index) + (skip if is_last else 0)
            spans.append((start, length, segment))
            spans += [(ones * _SEPARATOR, ones, segment)] * (1 if is_last else vocabulary.separators)
        span_starts, span_sizes, segments = zip(*spans, strict=True)
        starts, sizes = (tf.reshape(tf.stack(values, axis=1), [-1]) for values in (span_starts, span_sizes))
        indices = tf.ragged.range(starts, starts + sizes)
        token_ids = tf.RaggedTensor.from_row_splits(
            tf.gather(tf.concat(pool, 0), indices.values), indices.row_splits[:: len(spans)], validate=False
        )
        source_indices = tf.maximum(indices.values - offset, -1)
        segment_ids = tf.gather(segments, indices.value_rowids() % len(spans))
        return Sequences(token_ids, segment_ids, example_index, source_indices, source_indices >= 0)


def _truncated_lengths(lengths: Sequence[tf.Tensor], budget: int) -> list[tf.Tensor]:
    """Returns how many tokens each text keeps when the longer of a pair is truncated first.

    With a budget of 9, lengths (2, 20) keep (2, 7), and (20, 10) keep (5, 4): the odd token goes to the
    longer text, or to the second of two equal ones.
    """
    if len(lengths) == 1:
        return [tf.minimum(lengths[0], budget)]
    first, second = lengths
    half = budget // 2 + tf.cast(first > second, first.dtype) * (budget % 2)
    first = tf.minimum(first, tf.maximum(half, budget - second))
    return [first, tf.minimum(second, budget - first)]


def gather_or_zero(values: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Returns `values[indices]`, with zero where an index is -1."""
    return tf.gather(tf.concat([tf.zeros([1], values.dtype), values], 0), indices + 1)
