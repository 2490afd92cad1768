"""A tokenizer's second half, in the graph: words are cut into the vocabulary's pieces."""

from __future__ import annotations

import base64
import functools
import hashlib
import unicodedata
from collections.abc import Callable

import numpy as np
import tensorflow as tf
import tensorflow_text as tf_text
from tensorflow_text.python.ops.sentencepiece_tokenizer import (
    gen_sentencepiece_tokenizer as sentencepiece_ops,
)

from preprocessing.tokenization.characters import byte_characters
from preprocessing.tokenization.vocabulary import Vocabulary

_WORD_MARK = "\u2581"
# Sums of multiples of this are exact in float32, so that equal choices tie as they do in the reference.
_SCORE_STEP = 2.0**-16

# From words and their lengths in letters to each word's ids, and each piece's first byte and end in its word.
type Splitter = Callable[[tf.Tensor, tf.Tensor], tuple[tf.RaggedTensor, tf.Tensor, tf.Tensor]]


# Transform traces its graph several times, and building a model takes most of a second.
@functools.lru_cache(maxsize=1)
def splitter(vocabulary: Vocabulary) -> Splitter:
    # It is shared between graphs, so it must belong to none.
    with tf.init_scope():
        return _wordpiece(vocabulary) if vocabulary.model == "wordpiece" else _sentencepiece(vocabulary)


def spellings(vocabulary: Vocabulary) -> list[str]:
    """Each token as a person would write it."""
    if vocabulary.model != "bpe":
        return [token.removeprefix(_WORD_MARK) for token in vocabulary.tokens]
    to_bytes = {point: byte for byte, point in enumerate(byte_characters())}
    return [
        token.translate(to_bytes).encode("latin-1", "replace").decode(errors="replace").removeprefix(" ")
        for token in vocabulary.tokens
    ]


@functools.lru_cache(maxsize=1)
def word_edges(vocabulary: Vocabulary) -> tuple[np.ndarray, np.ndarray]:
    """Whether each of SentencePiece's tokens may continue a word, and whether a word may go on after it.

    Its own words end only at white space, and would hold a name together with the comma after it.
    """

    def joins(character: str) -> bool:
        return unicodedata.category(character)[0] in "LMN" and unicodedata.east_asian_width(character) != "W"

    tokens = [token or " " for token in vocabulary.tokens]
    return np.array([joins(token[0]) for token in tokens]), np.array([joins(token[-1]) for token in tokens])


def _wordpiece(vocabulary: Vocabulary) -> Splitter:
    # FastWordpiece refuses empty entries. No word holds a space, so their stand-ins never match.
    model = tf_text.FastWordpieceTokenizer(
        [token or f"unused {index}" for index, token in enumerate(vocabulary.tokens)],
        suffix_indicator=vocabulary.continuation_prefix,
        max_bytes_per_word=4 * vocabulary.longest_word,
        token_out_type=tf.int32,
        unknown_token=vocabulary.tokens[vocabulary.unknown_id],
        no_pretokenization=True,
    )

    def split(words: tf.Tensor, letters: tf.Tensor) -> tuple[tf.RaggedTensor, tf.Tensor, tf.Tensor]:
        # The reference limits a word's characters and TF.text its bytes.
        too_long = letters > vocabulary.longest_word
        ids, starts, ends = model.tokenize_with_offsets(tf.where(too_long, " ", words))
        whole = tf.where(too_long, tf.cast(tf.strings.length(words), tf.int64), 0)
        return ids, starts.values, tf.maximum(ends.values, tf.gather(whole, ids.value_rowids()))

    return split


def _sentencepiece(vocabulary: Vocabulary) -> Splitter:
    """Its BPE merges the neighbours whose union scores highest, so it serves for byte-level BPE as well."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    model, unigram = ModelProto(), vocabulary.model == "unigram"
    model.trainer_spec.model_type = model.trainer_spec.UNIGRAM if unigram else model.trainer_spec.BPE
    model.normalizer_spec.precompiled_charsmap = base64.b64decode(vocabulary.character_map)
    model.normalizer_spec.add_dummy_prefix = unigram
    kinds = ModelProto.SentencePiece
    for index, (token, score) in enumerate(zip(vocabulary.tokens, vocabulary.scores, strict=True)):
        if score is None or index == vocabulary.unknown_id:
            kind = kinds.UNKNOWN if index == vocabulary.unknown_id else kinds.CONTROL
            model.pieces.add(piece=f"reserved {index}", type=kind)
        else:
            model.pieces.add(piece=token, score=round(score / _SCORE_STEP) * _SCORE_STEP)
    stored = model.SerializeToString()
    name = hashlib.sha256(stored).hexdigest()

    def split(words: tf.Tensor, letters: tf.Tensor) -> tuple[tf.RaggedTensor, tf.Tensor, tf.Tensor]:
        # The bare op holds the model in the graph, and needs no initializer to have run.
        handle = sentencepiece_ops.sentencepiece_op(model=stored, shared_name=name)
        ids, splits, starts, ends = sentencepiece_ops.sentencepiece_tokenize_with_offsets_op(
            handle, words, 0, 1.0, False, False, False, tf.int32
        )
        return tf.RaggedTensor.from_row_splits(ids, splits, validate=False), *(
            tf.cast(side, tf.int64) for side in (starts, ends)
        )

    return split
