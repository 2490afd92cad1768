"""A checkpoint's tokenizer as a TensorFlow graph, giving the ids of Hugging Face `tokenizers`."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from preprocessing.tokenization import subwords, words
from preprocessing.tokenization.sequences import Layout, Pieces
from preprocessing.tokenization.vocabulary import Vocabulary

# Of a text that is to be cut, no more is read. 512 words of 100 four-byte characters fit within this.
MOST_BYTES = 256 * 1024


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._split = subwords.splitter(vocabulary)

    def encode(self, texts: Sequence[tf.Tensor], max_length: int) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """Token and segment ids for one batch of texts, or for two batches that form pairs."""
        sequences = Layout(self.vocabulary, max_length).cut([self.pieces(text) for text in texts])
        return sequences.token_ids, sequences.token_ids.with_values(sequences.segment_ids)

    def pieces(self, texts: tf.Tensor, *, whole: bool = False, offsets: bool = False) -> Pieces:
        """Each text's pieces, with no special tokens and no trimming."""
        letters = words.split_words(
            self.vocabulary, texts if whole else tf.strings.substr(texts, 0, MOST_BYTES), offsets
        )
        word_splits = tf.concat([tf.where(letters.opens)[:, 0], [tf.size(letters.points, tf.int64)]], 0)
        by_word, first_bytes, end_bytes = self._split(
            words.encode(letters.points, word_splits), word_splits[1:] - word_splits[:-1]
        )
        first_words = tf.gather(words.running(letters.opens), letters.text_splits)
        ids = tf.RaggedTensor.from_row_splits(
            by_word.values, tf.gather(by_word.row_splits, first_words), validate=False
        )
        if not offsets:
            return Pieces(ids)

        sizes = words.utf8_sizes(letters.points)
        letter_of_byte = tf.ragged.range(sizes).value_rowids()
        word = by_word.value_rowids()
        base, limit = (
            tf.gather(words.running(sizes), tf.gather(word_splits, word + side)) for side in (0, 1)
        )
        first = tf.minimum(base + first_bytes, limit - 1)
        last = tf.clip_by_value(base + end_bytes - 1, first, limit - 1)
        opens = tf.not_equal(word, tf.concat([tf.constant([-1], tf.int64), word], 0)[:-1])
        if self.vocabulary.model == "unigram":
            left, right = (tf.gather(edge, ids.values) for edge in subwords.word_edges(self.vocabulary))
            # A piece that is only the mark of a space has no bytes, and belongs with the next.
            opens |= ~(left & tf.concat([[False], right], 0)[:-1]) & (first_bytes > 0)
        return Pieces(
            ids,
            tf.gather(letters.starts, tf.gather(letter_of_byte, first)),
            tf.gather(letters.ends, tf.gather(letter_of_byte, last)),
            opens,
        )
