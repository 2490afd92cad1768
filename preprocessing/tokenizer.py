"""BERT's tokenizer as a TensorFlow graph, giving the ids of Hugging Face `tokenizers`."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensorflow as tf
import tensorflow_text as tf_text

from preprocessing.characters import PAGE, SPACE, character_table
from preprocessing.vocabulary import Vocabulary

# The rest of a longer text is not read. 512 words of 100 four-byte characters fit within this.
MOST_BYTES = 256 * 1024


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self._table = character_table(
            lower_case=vocabulary.lower_case,
            strip_accents=vocabulary.strip_accents,
            split_ideographs=vocabulary.split_ideographs,
            clean_text=vocabulary.clean_text,
        )
        # The trie is shared between graphs, so it must belong to none.
        with tf.init_scope():
            self._wordpiece = _wordpiece(vocabulary)

    def encode(self, texts: Sequence[tf.Tensor], max_length: int) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """Token and segment ids for one batch of texts, or for two batches that form pairs."""
        parts = [self.pieces(text) for text in texts]
        kept = trimmed_lengths([part.row_lengths() for part in parts], max_length - len(parts) - 1)

        # A row is a few spans of one pool of ids: [CLS], the first text, [SEP], the second text, [SEP].
        pool = [tf.constant([self.vocabulary.start_id, self.vocabulary.separator_id])]
        one = tf.ones_like(kept[0])
        starts, lengths, segments = [one - 1], [one], [0]
        offset = 2
        for segment, (part, length) in enumerate(zip(parts, kept, strict=True)):
            pool.append(part.values)
            starts += [offset + part.row_starts(), one]
            lengths += [length, one]
            segments += [segment, segment]
            offset += tf.size(part.values, tf.int64)
        first, size = (tf.reshape(tf.stack(columns, axis=1), [-1]) for columns in (starts, lengths))
        spans = tf.ragged.range(first, first + size)
        token_ids = tf.RaggedTensor.from_row_splits(
            tf.gather(tf.concat(pool, 0), spans.values), spans.row_splits[:: len(segments)], validate=False
        )
        return token_ids, token_ids.with_values(tf.gather(segments, spans.value_rowids() % len(segments)))

    def pieces(self, texts: tf.Tensor) -> tf.RaggedTensor:
        """Each text's word pieces, with no special tokens and no trimming."""
        # Invalid UTF-8, as where the cut falls inside a character, becomes U+FFFD, which BERT deletes.
        decoded = tf.raw_ops.UnicodeDecode(
            input=tf.strings.substr(texts, 0, MOST_BYTES), input_encoding="UTF-8"
        )
        points, text_splits = self._normalize(decoded.char_values, decoded.row_splits)

        # "hi , you" has letters h i , y o u, and words that begin at letters 0, 2 and 3.
        is_letter = tf.not_equal(points, SPACE)
        opens_text = tf.scatter_nd(
            text_splits[:, None], tf.ones_like(text_splits), [tf.size(points, tf.int64) + 1]
        )
        after_gap = ~tf.concat([[False], is_letter], 0)[:-1] | (opens_text[:-1] > 0)
        opens_word = is_letter & after_gap
        letters = tf.where(is_letter)[:, 0]
        word_splits = tf.concat(
            [tf.where(tf.gather(opens_word, letters))[:, 0], [tf.size(letters, tf.int64)]], 0
        )
        words = tf.raw_ops.UnicodeEncode(
            input_values=tf.gather(points, letters), input_splits=word_splits, output_encoding="UTF-8"
        )
        # The reference limits a word's characters and TF.text its bytes. A space is in no vocabulary.
        words = tf.where(word_splits[1:] - word_splits[:-1] > self.vocabulary.longest_word, " ", words)

        pieces = self._wordpiece.tokenize(words)
        first_words = tf.gather(_splits(tf.cast(opens_word, tf.int64)), text_splits)
        return tf.RaggedTensor.from_row_splits(
            pieces.values, tf.gather(pieces.row_splits, first_words), validate=False
        )

    def _normalize(self, points: tf.Tensor, text_splits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        table = self._table
        rules = tf.gather(table.rules, tf.gather(table.pages, points // PAGE) + points % PAGE)
        starts = tf.gather(table.starts, rules)
        steps = tf.ragged.range(starts, starts + tf.gather(table.lengths, rules))
        originals = tf.gather(points, steps.value_rowids())
        written = tf.gather(table.offsets, steps.values) + tf.gather(table.relative, steps.values) * originals
        return written, tf.gather(steps.row_splits, text_splits)


# Transform traces its graph several times, and building the trie takes most of a second.
@functools.lru_cache(maxsize=1)
def _wordpiece(vocabulary: Vocabulary) -> tf_text.FastWordpieceTokenizer:
    # FastWordpiece refuses empty entries. No word holds a space, so their stand-ins never match.
    return tf_text.FastWordpieceTokenizer(
        [token or f"unused {index}" for index, token in enumerate(vocabulary.tokens)],
        suffix_indicator=vocabulary.continuation_prefix,
        max_bytes_per_word=4 * vocabulary.longest_word,
        token_out_type=tf.int32,
        unknown_token=vocabulary.tokens[vocabulary.unknown_id],
        no_pretokenization=True,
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


def _splits(lengths: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.zeros([1], lengths.dtype), tf.cumsum(lengths)], 0)
