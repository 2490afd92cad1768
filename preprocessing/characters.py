"""What BERT's text clean-up does to each Unicode character, as a look-up table.

Deleting control characters, stripping accents, lower-casing and setting punctuation apart all work on
one character at a time. The table is read off Hugging Face `tokenizers` while the graph is built, because
RE2, ICU and Python each know another Unicode version than it does, and each would disagree with it on
some characters. A server then needs no Unicode data of its own.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
from tokenizers.normalizers import BertNormalizer
from tokenizers.pre_tokenizers import BertPreTokenizer

PAGE = 256
SPACE = ord(" ")
_CODE_POINTS = 0x110000
# Planes 4 to 13 are unassigned, so their characters are left as they are without asking.
_ASKED = (range(0xD800), range(0xE000, 0x40000), range(0xE0000, _CODE_POINTS))
# Planes 2 and up hold no punctuation or spaces.
_LAST_BREAK = 0x1FFFF
# The snowman, which no rule changes, separates the characters so that one call answers for them all.
_MARK = "\u2603"


@dataclass(frozen=True)
class CharacterTable:
    """Character `c` follows rule `rules[pages[c // PAGE] + c % PAGE]`.

    Rule `r` writes `c + offset` for each of `offsets[starts[r] : starts[r] + lengths[r]]`. Offsets let most
    characters share a rule: one for "keep", one for all of A to Z. A zero in `relative` marks an offset that
    is a whole code point instead, as the spaces around punctuation are.
    """

    pages: np.ndarray
    rules: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray
    offsets: np.ndarray
    relative: np.ndarray


@functools.cache
def character_table(
    *, lower_case: bool, strip_accents: bool, split_ideographs: bool, clean_text: bool
) -> CharacterTable:
    characters = [chr(point) for span in _ASKED for point in span if chr(point) != _MARK]
    normalizer = BertNormalizer(clean_text, split_ideographs, strip_accents, lower_case)
    breaks = _word_breaks([character for character in characters if ord(character) <= _LAST_BREAK])
    results = normalizer.normalize_str(_MARK.join(characters)).translate(breaks).split(_MARK)

    numbers: dict[tuple[int | None, ...], int] = {(0,): 0}
    rule_of = np.zeros(_CODE_POINTS, np.int32)
    for character, result in zip(characters, results, strict=True):
        if result != character:
            point = ord(character)
            rule = tuple([None if written == " " else ord(written) - point for written in result])
            rule_of[point] = numbers.setdefault(rule, len(numbers))

    distinct_pages, page_of = np.unique(rule_of.reshape(-1, PAGE), axis=0, return_inverse=True)
    lengths = np.array([len(rule) for rule in numbers], np.int32)
    steps = [step for rule in numbers for step in rule]
    return CharacterTable(
        pages=page_of.ravel().astype(np.int32) * PAGE,
        rules=distinct_pages.ravel(),
        starts=(np.cumsum(lengths) - lengths).astype(np.int32),
        lengths=lengths,
        offsets=np.array([SPACE if step is None else step for step in steps], np.int32),
        relative=np.array([step is not None for step in steps], np.int32),
    )


def _word_breaks(characters: list[str]) -> dict[int, str]:
    """Maps white space to a space, and each punctuation mark to itself between two spaces."""
    # With a mark on both sides, white space vanishes and punctuation comes out as a word of its own.
    words = [word for word, _ in BertPreTokenizer().pre_tokenize_str(_MARK + _MARK.join(characters) + _MARK)]
    breaks = {ord(character): " " for character in set(characters).difference(*words)}
    return breaks | {ord(word): f" {word} " for word in words if _MARK not in word}
