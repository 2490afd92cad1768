"""From texts' pieces to the sequences that an encoder reads. Training and the export share this code."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from preprocessing.tokenization.vocabulary import Vocabulary

_START, _SEPARATOR = range(2)


class Pieces(NamedTuple):
    """One column of texts. The other fields go with `ids.values`, and are there for tasks that need them."""

    ids: tf.RaggedTensor
    # The characters of its text that each piece stands for.
    starts: Any = None
    ends: Any = None
    opens: Any = None  # whether a word begins here


class Sequences(NamedTuple):
    """The other fields go with `token_ids.values`, except for `example_index`."""

    token_ids: tf.RaggedTensor
    segment_ids: tf.Tensor
    example_index: tf.Tensor  # each sequence's row
    pieces: tf.Tensor  # the place among all pieces of the last column, or -1
    # Where windows overlap, a piece is central in just one: that in which it lies furthest from the edge.
    central: tf.Tensor
    # The tokens that the head reads, or None if it reads whole sequences.
    output_positions: Any = None


@dataclass(frozen=True)
class Layout:
    vocabulary: Vocabulary
    max_length: int

    def budget(self, texts: int) -> int:
        """The pieces that fit beside the special tokens."""
        return self.max_length - 2 - (texts - 1) * self.vocabulary.separators

    def cut(self, parts: Sequence[Pieces]) -> Sequences:
        """One sequence for each row, the longer text of a pair being cut first."""
        kept = trimmed_lengths([part.ids.row_lengths() for part in parts], self.budget(len(parts)))
        return self._join(parts, tf.range(tf.size(kept[0], tf.int64)), 0, kept)

    def apart(self, parts: Sequence[Pieces]) -> Sequences:
        """Each text of a pair with its own special tokens, one after the other, as segments 0 and 1."""
        first, second = (self.cut([part]).token_ids for part in parts)
        token_ids = tf.concat([first, second], 1)
        segments = tf.concat([tf.zeros_like(first), tf.ones_like(second)], 1).values
        none = tf.zeros_like(segments, tf.int64) - 1
        return Sequences(token_ids, segments, tf.range(token_ids.nrows()), none, none >= 0)

    def windows(self, parts: Sequence[Pieces], overlap: float = 0.25) -> Sequences:
        """As many sequences as hold all of the last text. A first text is in each, and gets half at most."""
        budget, length = self.budget(len(parts)), parts[-1].ids.row_lengths()
        lead = [trimmed_lengths([part.ids.row_lengths(), length], budget)[0] for part in parts[:-1]]
        room = budget - (lead[0] if lead else tf.zeros_like(length))
        shared = tf.cast(tf.cast(room, tf.float32) * overlap, tf.int64)
        step = tf.maximum(room - shared, 1)
        numbers = tf.ragged.range(tf.maximum((length - shared + step - 1) // step, 1))
        example_index, number = numbers.value_rowids(), numbers.values
        length, room, shared, step, count, *lead = (
            tf.gather(values, example_index)
            for values in (length, room, shared, step, numbers.row_lengths(), *lead)
        )
        begin = number * step
        sequences = self._join(parts, example_index, begin, [*lead, tf.minimum(room, length - begin)])

        first = tf.gather(parts[-1].ids.row_splits, example_index)
        low = first + tf.where(number > 0, begin + shared // 2, 0)
        high = first + tf.where(number < count - 1, begin + step + shared // 2, length)
        low, high = (tf.gather(edge, sequences.token_ids.value_rowids()) for edge in (low, high))
        return sequences._replace(central=(sequences.pieces >= low) & (sequences.pieces < high))

    def _join(
        self, parts: Sequence[Pieces], example_index: tf.Tensor, skipped: Any, kept: Sequence[tf.Tensor]
    ) -> Sequences:
        """A sequence is a few spans of one pool of ids: [CLS], the first text, [SEP], the second, [SEP]."""
        vocabulary, one = self.vocabulary, tf.ones_like(example_index)
        pool = [tf.constant([vocabulary.start_id, vocabulary.separator_id])]
        spans, end = [(one * _START, one, 0)], 2
        for number, (part, length) in enumerate(zip(parts, kept, strict=True)):
            offset, last, segment = end, number == len(parts) - 1, number * vocabulary.second_segment
            pool.append(tf.cast(part.ids.values, tf.int32))
            end = offset + tf.size(pool[-1], tf.int64)
            spans.append(
                (
                    offset + tf.gather(part.ids.row_splits, example_index) + (skipped if last else 0),
                    length,
                    segment,
                )
            )
            spans += [(one * _SEPARATOR, one, segment)] * (1 if last else vocabulary.separators)
        starts, lengths, segments = zip(*spans, strict=True)
        first, size = (tf.reshape(tf.stack(columns, axis=1), [-1]) for columns in (starts, lengths))
        places = tf.ragged.range(first, first + size)
        token_ids = tf.RaggedTensor.from_row_splits(
            tf.gather(tf.concat(pool, 0), places.values), places.row_splits[:: len(spans)], validate=False
        )
        pieces = tf.maximum(places.values - offset, -1)
        return Sequences(
            token_ids,
            tf.gather(segments, places.value_rowids() % len(spans)),
            example_index,
            pieces,
            pieces >= 0,
        )


def trimmed_lengths(lengths: Sequence[tf.Tensor], budget: int) -> list[tf.Tensor]:
    """How many pieces each text keeps when the longer of a pair is cut first.

    With a budget of 9, lengths (2, 20) keep (2, 7), and (20, 10) keep (5, 4): the odd piece goes to the
    longer text, or to the second of two equal ones.
    """
    if len(lengths) == 1:
        return [tf.minimum(lengths[0], budget)]
    first, second = lengths
    share = budget // 2 + tf.cast(first > second, first.dtype) * (budget % 2)
    first = tf.minimum(first, tf.maximum(share, budget - second))
    return [first, tf.minimum(second, budget - first)]


def of_pieces(values: tf.Tensor, pieces: tf.Tensor) -> tf.Tensor:
    """The value for each of `Sequences.pieces`, and zero where that is -1."""
    return tf.gather(tf.concat([tf.zeros([1], values.dtype), values], 0), pieces + 1)
