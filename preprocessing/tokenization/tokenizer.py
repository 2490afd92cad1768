"""A checkpoint's tokenizer as a TensorFlow graph, which gives the same ids as Hugging Face `tokenizers`."""

from collections.abc import Sequence

import tensorflow as tf

from preprocessing.features import MAX_TOKENIZED_BYTES
from preprocessing.tokenization import added_tokens, subwords, words
from preprocessing.tokenization.code_points import encode, prefix_sums, utf8_sizes
from preprocessing.tokenization.sequences import Layout, TokenizedTexts
from preprocessing.tokenization.vocabulary import Vocabulary


class Tokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary

    def encode(self, texts: Sequence[tf.Tensor], max_length: int) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        """Returns token and segment ids for one batch of texts, or for two batches that form pairs."""
        sequences = Layout(self.vocabulary, max_length).truncate([self.tokenize(text) for text in texts])
        return sequences.token_ids, sequences.token_ids.with_values(sequences.segment_ids)

    def tokenize(
        self,
        texts: tf.Tensor,
        *,
        unlimited: bool = False,
        offsets: bool = False,
        options: subwords.SubwordOptions = subwords.AS_PRETRAINED,
    ) -> TokenizedTexts:
        """Returns each text's tokens, without special tokens. Unless `unlimited`, it cuts long texts."""
        split = subwords.build_splitter(self.vocabulary, options)
        texts = texts if unlimited else tf.strings.substr(texts, 0, MAX_TOKENIZED_BYTES)
        texts = tf.strings.join([options.prompt, texts]) if options.prompt else texts
        characters = words.split_words(self.vocabulary, texts, offsets)
        character_count = tf.size(characters.code_points, tf.int64)
        word_splits = tf.concat([tf.where(characters.is_word_start)[:, 0], [character_count]], 0)
        if characters.added_ids is not None:
            split = added_tokens.keeping_whole(split, tf.gather(characters.added_ids, word_splits[:-1]))
        ids_by_word, start_bytes, end_bytes = split(
            encode(characters.code_points, word_splits), word_splits[1:] - word_splits[:-1]
        )
        first_words = tf.gather(prefix_sums(characters.is_word_start), characters.text_splits)
        ids = tf.RaggedTensor.from_row_splits(
            ids_by_word.values, tf.gather(ids_by_word.row_splits, first_words), validate=False
        )
        if not offsets:
            return TokenizedTexts(ids)

        # Convert each token's span of bytes in its word to a span of characters in the original text.
        sizes = utf8_sizes(characters.code_points)
        character_of_byte = tf.ragged.range(sizes).value_rowids()
        word_index = ids_by_word.value_rowids()
        word_start, word_end = (
            tf.gather(prefix_sums(sizes), tf.gather(word_splits, word_index + side)) for side in (0, 1)
        )
        first_byte = tf.minimum(word_start + start_bytes, word_end - 1)
        last_byte = tf.clip_by_value(word_start + end_bytes - 1, first_byte, word_end - 1)
        is_word_start = tf.not_equal(word_index, tf.concat([tf.constant([-1], tf.int64), word_index], 0)[:-1])
        if self.vocabulary.model == "unigram":
            tables = subwords.word_continuations(self.vocabulary)
            joins_previous, joins_next = (tf.gather(table, ids.values) for table in tables)
            # A token that is only the space marker has no bytes, and belongs to the token after it.
            is_word_start |= ~(joins_previous & tf.concat([[False], joins_next], 0)[:-1]) & (start_bytes > 0)
        starts = tf.gather(characters.starts, tf.gather(character_of_byte, first_byte))
        ends = tf.gather(characters.ends, tf.gather(character_of_byte, last_byte))
        return TokenizedTexts(ids, starts, ends, is_word_start)
