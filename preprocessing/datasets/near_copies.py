"""Finds near copies (near-duplicates): texts that differ only in punctuation, numbers or boilerplate.

"Where is my card?", "where is my card!!" and "Where is my card? (order 58213)" all get the key of the letters
"whereismycard". Like the hashes in `preprocessing.hashing`, these keys must never change.
"""

import collections
import itertools
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from preprocessing.features import UNSPACED_LETTERS
from preprocessing.hashing import BLANK, hash_text, iterate_texts, normalise

# A number and the Latin letters after it. Those before it are dropped too, to cover ids such as "a8f3k2".
_NUMBER_AND_SUFFIX = re.compile(r"\d[a-z\d]*")
_NUMBER_MARK = "0"
_WORD = re.compile(f"[{UNSPACED_LETTERS}]|[^ {UNSPACED_LETTERS}]+")
_EDGE_WORDS, _EDGE_CHARACTERS = 8, 100
_SAMPLE_TEXTS = 10_000
# Words beside a number at the start or end of a text are boilerplate if this many distinct texts, and this
# fraction of all texts, have them.
_MIN_BOILERPLATE_TEXTS, _MIN_BOILERPLATE_FRACTION = 10, 0.02
# The next word is possibly, or certainly, boilerplate too if this fraction of those texts continues with it.
_POSSIBLE_FRACTION, _CERTAIN_FRACTION = 0.1, 0.6
# If this many near copies agree on their label less than this, their numbers matter and they stay separate.
_MIN_VARIANTS, _MIN_AGREEMENT = 10, 0.8

type Words = tuple[str, ...]
# Maps phrases that contain a number, read from the edge of a text inwards, to whether they are certain.
type Boilerplate = dict[Words, bool]


class _KeepLetters(dict[int, str | None]):
    """A table for `str.translate` that keeps letters, their combining marks and `kept`."""

    def __init__(self, replacement: str | None, kept: str = "") -> None:
        super().__init__({ord(character): character for character in kept})
        self._replacement = replacement

    def __missing__(self, code_point: int) -> str | None:
        character = chr(code_point)
        is_letter = unicodedata.category(character)[0] in "LM" and not "\ufe00" <= character <= "\ufe0f"
        self[code_point] = character if is_letter else self._replacement
        return self[code_point]


_LETTERS_ONLY, _WORDS_AND_NUMBERS = _KeepLetters(None), _KeepLetters(" ", _NUMBER_MARK)


def near_copy_keys(
    columns: Sequence[pa.ChunkedArray], text_keys: np.ndarray, labels: np.ndarray
) -> np.ndarray:
    """Returns a hash for each row that it shares with its near copies.

    `columns` holds one column of texts, or two for pairs. `labels` has a code for each row's label.
    """
    keys = np.sum([_column_keys(column, text_keys) for column in columns], axis=0, dtype=np.uint64)
    return np.where((keys == BLANK) | _numbers_matter(keys, text_keys, labels), text_keys, keys)


def distinct_rows(keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns the indices of the rows that count when each text counts once.

    Each group of near copies is represented by its first row with the group's most frequent label. If
    labels tie, the group has one row for each of them.
    """
    _, groups = np.unique(keys, return_inverse=True)
    group_and_label = groups * (labels.max() + 1) + labels
    _, first_rows, counts = np.unique(group_and_label, return_index=True, return_counts=True)
    majority = np.zeros(groups.max() + 1, int)
    np.maximum.at(majority, groups[first_rows], counts)
    return np.asarray(np.sort(first_rows[counts == majority[groups[first_rows]]]))


def has_near_copy(keys: np.ndarray, text_keys: np.ndarray) -> np.ndarray:
    """Returns whether each row shares its near-copy key with a different text."""
    _, first_rows = np.unique(text_keys, return_index=True)
    groups, sizes = np.unique(keys[first_rows], return_counts=True)
    return np.isin(keys, groups[sizes > 1])


def _column_keys(texts: pa.ChunkedArray, text_keys: np.ndarray) -> np.ndarray:
    keys, has_number = np.zeros(len(texts), np.uint64), np.zeros(len(texts), bool)
    for row, text in enumerate(_mask_numbers(texts)):
        keys[row], has_number[row] = hash_text(text.translate(_LETTERS_ONLY)), _NUMBER_MARK in text

    # Sampling in hash order makes the sample independent of the order of the rows.
    by_hash = np.argsort(text_keys, kind="stable")
    _, first_rows = np.unique(keys[by_hash], return_index=True)
    sample = by_hash[first_rows[:_SAMPLE_TEXTS]]
    edges = [_edge_words(text) for text in _mask_numbers(texts, sample[has_number[sample]])]
    boilerplate = [_find_boilerplate((edge[side] for edge in edges), len(sample)) for side in (0, 1)]
    if not any(boilerplate):
        return keys

    # Each way to strip boilerplate from a text gives a candidate key. The text takes the candidate that the
    # most distinct texts can reach. A tie goes to the one that is closest to stripping only what is certain.
    rows = np.flatnonzero(has_number)
    candidates = np.fromiter(
        (
            (row, key, distance)
            for row, text in zip(rows, _mask_numbers(texts, rows), strict=True)
            for key, distance in _candidate_keys(text, boilerplate)
        ),
        [("row", np.int64), ("key", np.uint64), ("distance", np.int64)],
    )
    sources = np.concatenate([keys, keys[candidates["row"]]])
    targets = np.concatenate([keys, candidates["key"]])
    reached = np.unique(np.column_stack([targets, sources]), axis=0)[:, 0]
    reached_keys, counts = np.unique(reached, return_counts=True)
    support = counts[np.searchsorted(reached_keys, candidates["key"])]
    candidates = candidates[np.lexsort((candidates["distance"], -support, candidates["row"]))]
    rows, best = np.unique(candidates["row"], return_index=True)
    keys[rows] = candidates["key"][best]
    return keys


def _mask_numbers(texts: pa.ChunkedArray, rows: np.ndarray | None = None) -> Iterator[str]:
    for text in map(normalise, iterate_texts(texts, rows)):
        *parts, rest = _NUMBER_AND_SUFFIX.split(text)
        yield f" {_NUMBER_MARK} ".join([*(part.rstrip(string.ascii_lowercase) for part in parts), rest])


def _edge_words(text: str) -> tuple[Words, Words]:
    """Returns the first words of a text, and its last words in reverse order."""
    head, tail = (
        _WORD.findall(part.translate(_WORDS_AND_NUMBERS))
        for part in (text[:_EDGE_CHARACTERS], text[-_EDGE_CHARACTERS:])
    )
    return tuple(head[:_EDGE_WORDS]), tuple(tail[::-1][:_EDGE_WORDS])


def _find_boilerplate(edges: Iterable[Words], text_count: int) -> Boilerplate:
    counts = collections.Counter(edge[:size] for edge in edges for size in range(1, len(edge) + 1))
    min_count = max(_MIN_BOILERPLATE_TEXTS, _MIN_BOILERPLATE_FRACTION * text_count)
    phrases: Boilerplate = {}
    for words in sorted(counts, key=len):
        prefix = words[:-1]
        if _NUMBER_MARK not in words or counts[words] < min_count:
            continue
        if _NUMBER_MARK not in prefix:
            phrases[words] = True
        elif prefix in phrases and (fraction := counts[words] / counts[prefix]) >= _POSSIBLE_FRACTION:
            phrases[words] = phrases[prefix] and fraction >= _CERTAIN_FRACTION
    return {words: certain for words, certain in phrases.items() if set(words) != {_NUMBER_MARK}}


def _candidate_keys(text: str, boilerplate: Sequence[Boilerplate]) -> Iterator[tuple[int, int]]:
    """Yields a key for each way to strip boilerplate, with its distance in letters from the certain way."""
    letters, sides = text.translate(_LETTERS_ONLY), []
    for edge, phrases in zip(_edge_words(text), boilerplate, strict=True):
        matches = [edge[:size] for size in range(1, len(edge) + 1) if edge[:size] in phrases]
        lengths = {0: True}
        lengths |= {len("".join(words).replace(_NUMBER_MARK, "")): phrases[words] for words in matches}
        certain_length = max(length for length, certain in lengths.items() if certain)
        sides.append([(length, abs(length - certain_length)) for length in lengths])
    for (head, head_distance), (tail, tail_distance) in itertools.product(*sides):
        if head + tail < len(letters):
            yield hash_text(letters[head : len(letters) - tail]), head_distance + tail_distance


def _numbers_matter(keys: np.ndarray, text_keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Returns a mask of rows such as "a flat of 54 square metres", whose near copies differ in label."""
    _, first_rows = np.unique(text_keys, return_index=True)
    groups, group_of_text, sizes = np.unique(keys[first_rows], return_inverse=True, return_counts=True)
    pairs, counts = np.unique(group_of_text * (labels.max() + 1) + labels[first_rows], return_counts=True)
    majority = np.zeros(len(groups), int)
    np.maximum.at(majority, pairs // (labels.max() + 1), counts)
    return np.isin(keys, groups[(sizes >= _MIN_VARIANTS) & (majority < _MIN_AGREEMENT * sizes)])
