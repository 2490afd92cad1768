"""What a tokenizer does to each Unicode character, as look-up tables.

Deleting control characters, stripping accents, lower-casing and setting punctuation apart all work on
one character at a time. The tables are read off Hugging Face `tokenizers` while the graph is built, because
RE2, ICU and Python each know another Unicode version than it does, and each would disagree with it on
some characters. A server then needs no Unicode data of its own.
"""

from __future__ import annotations

import base64
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

PAGE = 256
SPACE = ord(" ")
_CODE_POINTS = 0x110000
# Planes 4 to 13 are unassigned, so their characters are left as they are without asking.
_ASKED = (range(0xD800), range(0xE000, 0x40000), range(0xE0000, _CODE_POINTS))
# Planes 2 and up hold no punctuation or spaces.
_LAST_BREAK = 0x1FFFF
# The snowman, which no rule changes, separates the characters so that one call answers for them all.
_MARK = "\u2603"
# A non-character that SentencePiece's table deletes. It fills up a replacement, so that offsets hold.
GAP = "\ufdd0"
OTHER, LETTER, NUMBER, WHITE_SPACE = range(4)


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
def wordpiece_table(
    *, lower_case: bool, strip_accents: bool, split_ideographs: bool, clean_text: bool
) -> CharacterTable:
    normalizer = normalizers.BertNormalizer(clean_text, split_ideographs, strip_accents, lower_case)
    breaking = [one for one in _characters() if ord(one) <= _LAST_BREAK]
    return _tabulate(normalizer, _word_breaks(pre_tokenizers.BertPreTokenizer(), breaking))


@functools.cache
def sentencepiece_table(steps: tuple[str, ...], character_map: str) -> CharacterTable:
    """The steps that come before SentencePiece's own map, and the white space that survives the map."""
    spaces = [chr(point) for point in range(0x3001) if chr(point).isspace()]
    if character_map:
        mapped = _normalized(normalizers.Precompiled(base64.b64decode(character_map)), _MARK.join(spaces))
        spaces = [
            space for space, result in zip(spaces, mapped.split(_MARK), strict=True) if result.isspace()
        ]
    breaks = _word_breaks(pre_tokenizers.WhitespaceSplit(), spaces)
    normalizer = normalizers.Sequence([getattr(normalizers, step)() for step in steps])
    # TensorFlow would write U+FFFD for a non-character, so one for private use, as unknown, stands in.
    ends = (plane + last for plane in range(0, _CODE_POINTS, 0x10000) for last in (0xFFFE, 0xFFFF))
    unknown = dict.fromkeys([*range(0xFDD0, 0xFDF0), *ends], "\U0010fffd")
    return _tabulate(normalizer, breaks | unknown | {ord(GAP): ""})


@functools.cache
def kind_table() -> tuple[np.ndarray, np.ndarray]:
    """Pages, and each character's kind, by which byte-level BPE splits a text."""
    kinds = np.full(_CODE_POINTS, OTHER, np.int32)
    text = "".join(chr(point) for span in _ASKED[:2] for point in span)
    for kind, others in ((LETTER, r"\P{L}+"), (NUMBER, r"\P{N}+"), (WHITE_SPACE, r"\S+")):
        kinds[list(map(ord, _normalized(normalizers.Replace(Regex(others), ""), text)))] = kind
    return _paged(kinds)


def byte_characters() -> list[int]:
    """The character that stands for each byte in a byte-level vocabulary."""
    visible = [chr(byte).isprintable() and chr(byte) != " " for byte in range(256)]
    stand_ins = itertools.count(256)
    return [byte if visible[byte] else next(stand_ins) for byte in range(256)]


def _characters() -> list[str]:
    return [chr(point) for span in _ASKED for point in span if chr(point) != _MARK]


def _paged(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct_pages, page_of = np.unique(values.reshape(-1, PAGE), axis=0, return_inverse=True)
    return page_of.ravel().astype(np.int32) * PAGE, distinct_pages.ravel()


def _tabulate(normalizer: Any, breaks: Mapping[int, str]) -> CharacterTable:
    characters = _characters()
    results = _normalized(normalizer, _MARK.join(characters)).translate(breaks).split(_MARK)
    numbers: dict[tuple[int | None, ...], int] = {(0,): 0}
    rule_of = np.zeros(_CODE_POINTS, np.int32)
    for character, result in zip(characters, results, strict=True):
        if result != character:
            point = ord(character)
            rule = tuple([None if written == " " else ord(written) - point for written in result])
            rule_of[point] = numbers.setdefault(rule, len(numbers))

    lengths = np.array([len(rule) for rule in numbers], np.int32)
    steps = [step for rule in numbers for step in rule]
    return CharacterTable(
        *_paged(rule_of),
        starts=(np.cumsum(lengths) - lengths).astype(np.int32),
        lengths=lengths,
        offsets=np.array([SPACE if step is None else step for step in steps], np.int32),
        relative=np.array([step is not None for step in steps], np.int32),
    )


def _normalized(normalizer: Any, text: str) -> str:
    """`tokenizers` runs a normalizer only inside a tokenizer, so this one has a token for each byte."""
    tokenizer = Tokenizer(
        models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True)
    )
    tokenizer.normalizer = normalizer
    return bytes(tokenizer.compile().encode(text).ids).decode()


def _word_breaks(pre_tokenizer: Any, characters: Sequence[str]) -> dict[int, str]:
    """Maps white space to a space, and each punctuation mark to itself between two spaces."""
    tokenizer = Tokenizer(models.WordLevel({"word": 0}, unk_token="word"))
    tokenizer.pre_tokenizer = pre_tokenizer
    # Between two marks, white space leaves two words, and punctuation is a third.
    words = map(len, tokenizer.compile().encode_batch([_MARK + one + _MARK for one in characters]))
    return {
        ord(character): " " if count == 2 else f" {character} "
        for character, count in zip(characters, words, strict=True)
        if count > 1
    }
