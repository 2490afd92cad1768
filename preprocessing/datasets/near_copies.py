"""Near copies: texts that differ only in punctuation, numbers or a boilerplate reference.

"Where is my card?", "where is my card!!" and "Where is my card? (order 58213)" all get the key of the letters
"whereismycard". Like the hashes in `splits`, these keys are a stored format.
"""

from __future__ import annotations

import collections
import itertools
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa

from preprocessing.features import UNSPACED_LETTERS
from preprocessing.hashing import BLANK, hash_text, iterate, normalise

# A number and the Latin letters after it. With those before it, that covers identifiers such as "a8f3k2".
_FROM_DIGIT = re.compile(r"\d[a-z\d]*")
_NUMBER = "0"
_WORD = re.compile(f"[{UNSPACED_LETTERS}]|[^ {UNSPACED_LETTERS}]+")
_EDGE_WORDS, _EDGE_CHARACTERS = 8, 100
_SAMPLE_TEXTS = 10_000
# Words beside a number at the start or end of a text are boilerplate if this many different texts, and this
# share of all texts, have them.
_BOILERPLATE_TEXTS, _BOILERPLATE_SHARE = 10, 0.02
# The next word may be, or surely is, part of it if this share of those texts goes on with that word.
_POSSIBLE_SHARE, _SURE_SHARE = 0.1, 0.6
# If this many near copies disagree on the label, their numbers carry meaning and they are different texts.
_VARIANTS, _AGREEMENT = 10, 0.8

type Words = tuple[str, ...]
# Runs of words with a number in them, read from the edge of a text inwards, and whether each is sure.
Boilerplate = dict[Words, bool]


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


_LETTERS_ONLY, _WORDS_AND_NUMBERS = _KeepLetters(None), _KeepLetters(" ", _NUMBER)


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

    That is the first of each text's near copies that has their most frequent label. If labels tie, the text
    counts once with each of them.
    """
    _, groups = np.unique(keys, return_inverse=True)
    _, firsts, counts = np.unique(groups * (labels.max() + 1) + labels, return_index=True, return_counts=True)
    most = np.zeros(groups.max() + 1, int)
    np.maximum.at(most, groups[firsts], counts)
    return np.sort(firsts[counts == most[groups[firsts]]])


def has_near_copy(keys: np.ndarray, text_keys: np.ndarray) -> np.ndarray:
    """Returns whether each row shares its near-copy key with a different text."""
    _, firsts = np.unique(text_keys, return_index=True)
    groups, sizes = np.unique(keys[firsts], return_counts=True)
    return np.isin(keys, groups[sizes > 1])


def _column_keys(texts: pa.ChunkedArray, text_keys: np.ndarray) -> np.ndarray:
    keys, has_number = np.zeros(len(texts), np.uint64), np.zeros(len(texts), bool)
    for row, text in enumerate(_with_plain_numbers(texts)):
        keys[row], has_number[row] = hash_text(text.translate(_LETTERS_ONLY)), _NUMBER in text

    # The order of hashes makes a sample that does not depend on the order of the rows.
    by_hash = np.argsort(text_keys, kind="stable")
    _, firsts = np.unique(keys[by_hash], return_index=True)
    sample = by_hash[firsts[:_SAMPLE_TEXTS]]
    edges = [_edges(text) for text in _with_plain_numbers(texts, sample[has_number[sample]])]
    boilerplate = [_find_boilerplate((edge[side] for edge in edges), len(sample)) for side in (0, 1)]
    if not any(boilerplate):
        return keys

    # Each text takes the cut that most other texts share, and otherwise the one that drops sure boilerplate.
    rows = np.flatnonzero(has_number)
    cuts = np.fromiter(
        (
            (row, key, doubt)
            for row, text in zip(rows, _with_plain_numbers(texts, rows), strict=True)
            for key, doubt in _cuts(text, boilerplate)
        ),
        [("row", np.int64), ("key", np.uint64), ("doubt", np.int64)],
    )
    sources = np.concatenate([keys, keys[cuts["row"]]])
    reached = np.unique(np.column_stack([np.concatenate([keys, cuts["key"]]), sources]), axis=0)[:, 0]
    cut_keys, support = np.unique(reached, return_counts=True)
    cuts = cuts[np.lexsort((cuts["doubt"], -support[np.searchsorted(cut_keys, cuts["key"])], cuts["row"]))]
    rows, best = np.unique(cuts["row"], return_index=True)
    keys[rows] = cuts["key"][best]
    return keys


def _with_plain_numbers(texts: pa.ChunkedArray, rows: np.ndarray | None = None) -> Iterator[str]:
    for text in map(normalise, iterate(texts, rows)):
        *before_numbers, rest = _FROM_DIGIT.split(text)
        yield "".join(f"{part.rstrip(string.ascii_lowercase)} {_NUMBER} " for part in before_numbers) + rest


def _edges(text: str) -> tuple[Words, Words]:
    """Returns the first words of a text, and its last words in reverse order."""
    head, tail = (
        _WORD.findall(part.translate(_WORDS_AND_NUMBERS))
        for part in (text[:_EDGE_CHARACTERS], text[-_EDGE_CHARACTERS:])
    )
    return tuple(head[:_EDGE_WORDS]), tuple(tail[::-1][:_EDGE_WORDS])


def _find_boilerplate(edges: Iterable[Words], texts: int) -> Boilerplate:
    counts = collections.Counter(edge[:size] for edge in edges for size in range(1, len(edge) + 1))
    least, found = max(_BOILERPLATE_TEXTS, _BOILERPLATE_SHARE * texts), Boilerplate()
    for words in sorted(counts, key=len):
        shorter = words[:-1]
        if _NUMBER not in words or counts[words] < least:
            continue
        if _NUMBER not in shorter:
            found[words] = True
        elif shorter in found and (share := counts[words] / counts[shorter]) >= _POSSIBLE_SHARE:
            found[words] = found[shorter] and share >= _SURE_SHARE
    return {words: sure for words, sure in found.items() if set(words) != {_NUMBER}}


def _cuts(text: str, boilerplate: Sequence[Boilerplate]) -> Iterator[tuple[int, int]]:
    """Yields the key for each way to cut boilerplate off, and its distance in letters from the surest way."""
    letters, sides = text.translate(_LETTERS_ONLY), []
    for edge, known in zip(_edges(text), boilerplate, strict=True):
        runs = [edge[:size] for size in range(1, len(edge) + 1) if edge[:size] in known]
        lengths = {0: True} | {len("".join(run).replace(_NUMBER, "")): known[run] for run in runs}
        surest = max(length for length, sure in lengths.items() if sure)
        sides.append([(length, abs(length - surest)) for length in lengths])
    for (head, head_doubt), (tail, tail_doubt) in itertools.product(*sides):
        if head + tail < len(letters):
            yield hash_text(letters[head : len(letters) - tail]), head_doubt + tail_doubt


def _numbers_matter(keys: np.ndarray, text_keys: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Marks rows such as "a flat of 54 square metres", whose many variants have many labels."""
    _, texts = np.unique(text_keys, return_index=True)
    groups, group_of_text, sizes = np.unique(keys[texts], return_inverse=True, return_counts=True)
    pairs, counts = np.unique(group_of_text * (labels.max() + 1) + labels[texts], return_counts=True)
    most = np.zeros(len(groups), int)
    np.maximum.at(most, pairs // (labels.max() + 1), counts)
    return np.isin(keys, groups[(sizes >= _VARIANTS) & (most < _AGREEMENT * sizes)])
