"""A tokenizer's first half, in the graph: texts are cleaned and cut into words."""

from __future__ import annotations

import re
from typing import NamedTuple

import tensorflow as tf

from preprocessing.tokenization import characters
from preprocessing.tokenization.characters import PAGE, SPACE, WHITE_SPACE, CharacterTable
from preprocessing.tokenization.vocabulary import Vocabulary

_CONTRACTIONS = ("'s", "'t", "'m", "'d", "'re", "'ve", "'ll")


class Letters(NamedTuple):
    """The code points of all words of a batch of texts, end to end."""

    points: tf.Tensor
    opens: tf.Tensor  # whether a word begins here
    # The characters of its text that each letter stands for. Computed only when asked for.
    starts: tf.Tensor | None
    ends: tf.Tensor | None
    text_splits: tf.Tensor


def split_words(vocabulary: Vocabulary, texts: tf.Tensor, offsets: bool) -> Letters:
    if vocabulary.model == "bpe":
        return _split_bytes(texts, vocabulary.prefix_space, offsets)
    if vocabulary.model == "wordpiece":
        table = characters.wordpiece_table(
            lower_case=vocabulary.lower_case,
            strip_accents=vocabulary.strip_accents,
            split_ideographs=vocabulary.split_ideographs,
            clean_text=vocabulary.clean_text,
        )
    else:
        table = characters.sentencepiece_table(vocabulary.normalizers, vocabulary.character_map)
        for old, new in vocabulary.replacements:
            filled = new.ljust(len(old), characters.GAP).replace("\\", "\\\\")
            texts = tf.strings.regex_replace(texts, re.escape(old), filled)
    return _split_at_spaces(decode(texts), table, offsets)


def decode(texts: tf.Tensor) -> tf.RaggedTensor:
    """Invalid UTF-8, as where a cut falls inside a character, becomes U+FFFD."""
    decoded = tf.raw_ops.UnicodeDecode(input=texts, input_encoding="UTF-8")
    return tf.RaggedTensor.from_row_splits(decoded.char_values, decoded.row_splits, validate=False)


def encode(points: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    return tf.raw_ops.UnicodeEncode(input_values=points, input_splits=splits, output_encoding="UTF-8")


def excerpts(texts: tf.Tensor, rows: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor) -> tf.Tensor:
    """`texts[row][start:end]` for each of `rows`, counting characters."""
    points = decode(texts)
    first = tf.gather(points.row_splits, rows)
    places = tf.ragged.range(first + starts, first + tf.maximum(starts, ends))
    return encode(tf.gather(points.values, places.values), places.row_splits)


def utf8_sizes(points: tf.Tensor) -> tf.Tensor:
    return 1 + tf.add_n([tf.cast(points >= edge, tf.int64) for edge in (0x80, 0x800, 0x10000)])


def running(counts: tf.Tensor) -> tf.Tensor:
    """Zero, and then the total up to each place."""
    return tf.concat([tf.zeros([1], tf.int64), tf.cumsum(tf.cast(counts, tf.int64))], 0)


def _split_at_spaces(original: tf.RaggedTensor, table: CharacterTable, offsets: bool) -> Letters:
    rules = _look_up(table.pages, table.rules, original.values)
    first = tf.gather(table.starts, rules)
    steps = tf.ragged.range(first, first + tf.gather(table.lengths, rules))
    sources = steps.value_rowids()
    kept = tf.gather(table.relative, steps.values) * tf.gather(original.values, sources)
    points = tf.gather(table.offsets, steps.values) + kept
    text_splits = tf.gather(steps.row_splits, original.row_splits)

    # "hi , you" has letters h i , y o u, and words that begin at letters 0, 2 and 3.
    is_letter = tf.not_equal(points, SPACE)
    opens = ~_shifted(is_letter, 1) | _marked(text_splits, points)
    letters = tf.where(is_letter)[:, 0]
    starts = ends = None
    if offsets:
        # A letter also stands for what was deleted after it, such as its accent.
        following = tf.concat([sources, [tf.size(rules, tf.int64)]], 0)[1:]
        own = tf.gather(sources, letters)
        rows = tf.gather(original.value_rowids(), own)
        text_start, text_end = (tf.gather(original.row_splits, rows + side) for side in (0, 1))
        starts = own - text_start
        ends = tf.minimum(tf.maximum(tf.gather(following, letters), own + 1), text_end) - text_start
    return Letters(
        tf.gather(points, letters),
        tf.gather(opens, letters),
        starts,
        ends,
        tf.gather(running(is_letter), text_splits),
    )


def _split_bytes(texts: tf.Tensor, prefix_space: bool, offsets: bool) -> Letters:
    """GPT-2's rule: runs of letters, of digits, of other marks or of white space, and a few contractions.

    A run takes in one space before it. Each of a word's bytes is then one letter.
    """
    added = tf.zeros_like(texts, tf.bool)
    if prefix_space:
        first_byte = tf.strings.substr(texts, 0, 1)
        added = tf.not_equal(first_byte, " ") & tf.not_equal(first_byte, "")
        texts = tf.where(added, " " + texts, texts)
    original = decode(texts)
    points, first = original.values, _marked(original.row_splits, original.values)
    kinds = _look_up(*characters.kind_table(), points)
    white, space = tf.equal(kinds, WHITE_SPACE), tf.equal(points, SPACE)
    changes = tf.not_equal(kinds, _shifted(kinds, 1))
    before_word = _shifted(~white & ~first, -1)
    opens = first | tf.where(white, changes | before_word, changes & ~_shifted(space, 1))

    joined = parted = tf.zeros_like(opens)
    for contraction in _CONTRACTIONS:
        found = opens & tf.equal(points, ord("'"))
        for place, letter in enumerate(contraction[1:], 1):
            found &= _shifted(tf.equal(points, ord(letter)) & ~first, -place)
        joined |= _shifted(found, 1)
        parted |= _shifted(found, len(contraction))
    opens = (opens & ~joined) | parted

    # UTF-8 by arithmetic, since TensorFlow's encoder writes U+FFFD for a non-character.
    sizes = tf.cast(utf8_sizes(points), tf.int32)
    places = tf.ragged.range(sizes)
    sources = places.value_rowids()
    size = tf.gather(sizes, sources)
    bits = tf.bitwise.right_shift(tf.gather(points, sources), 6 * (size - 1 - places.values))
    content = tf.where(places.values > 0, 0x80 + bits % 64, tf.gather([0, 0, 0xC0, 0xE0, 0xF0], size) + bits)
    starts = ends = None
    if offsets:
        rows = original.value_rowids()
        own = tf.range(tf.size(points, tf.int64)) - tf.gather(
            original.row_starts() + tf.cast(added, tf.int64), rows
        )
        starts, ends = tf.gather(own + tf.cast(space, tf.int64), sources), tf.gather(own + 1, sources)
    return Letters(
        tf.gather(characters.byte_characters(), content),
        tf.gather(opens, sources) & tf.equal(places.values, 0),
        starts,
        ends,
        tf.gather(places.row_splits, original.row_splits),
    )


def _look_up(pages: tf.Tensor, values: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, tf.gather(pages, points // PAGE) + points % PAGE)


def _marked(splits: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    return tf.scatter_nd(splits[:, None], tf.ones_like(splits), [tf.size(like, tf.int64) + 1])[:-1] > 0


def _shifted(values: tf.Tensor, by: int) -> tf.Tensor:
    """Each place gets the value `by` places before it, or else zero."""
    zeros = tf.zeros([abs(by)], values.dtype)
    return tf.concat([zeros, values], 0)[:-by] if by > 0 else tf.concat([values, zeros], 0)[-by:]
