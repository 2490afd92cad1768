"""Keeping what a model trains on apart from what it is judged on."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.hashing import BLANK, LEFT_OUT, TRAIN, batches_by_size, iterate, normalise

# Shorter texts occur inside others by chance.
_FRAGMENT_WORDS = 3
_PROBES = 200
_BLOCK_BYTES = 2**19
_FEWEST_FRAGMENTS = 10

REPORT_SHARE = 0.05
# Lower where a column explains the fragments, since then they are no coincidence of phrasing.
STOP_SHARE_WITH_COLUMN = 0.2
STOP_SHARE = 0.5


def separate(splits: np.ndarray, keys: np.ndarray, order: Sequence[int]) -> dict[int, np.ndarray]:
    """Leave each key in only the first split of `order` that has it, changing `splits`.

    Returns the rows that were left out, by the split that they clashed with.
    """
    clashes = {}
    for position, split in enumerate(order[:-1]):
        later = np.flatnonzero(np.isin(splits, order[position + 1 :]) & (keys != BLANK))
        clashes[split] = later[np.isin(keys[later], keys[splits == split])]
        splits[clashes[split]] = LEFT_OUT
    return clashes


def check_fragments(
    texts: pa.ChunkedArray,
    keys: np.ndarray,
    splits: np.ndarray,
    group_candidates: Mapping[str, np.ndarray],
    place: Callable[[int], str],
    allowed: bool,
) -> list[str]:
    """Stop if many held-out texts are pieces of training texts, as phrases of one sentence are."""
    probes = _choose_probes(texts, keys, splits)
    containers = _find_containers(texts, np.flatnonzero(splits == TRAIN), probes)
    share = len(containers) / max(1, len(probes))
    if len(containers) < _FEWEST_FRAGMENTS or share < REPORT_SHARE:
        return []

    column = _likely_group(containers, group_candidates)
    finding = f"About {share:.0%} of the held-out texts are fragments of training texts"
    if allowed or share < (STOP_SHARE_WITH_COLUMN if column else STOP_SHARE):
        return [f"{finding}, so scores may be too high." + (f" Try --group {column}." if column else "")]
    fragment, container = next(iter(containers.items()))
    remedy = (
        f"Related rows seem to share column {column!r}: add --group {shlex.quote(column)}"
        if column
        else "Add a column that names each text's source, such as its document, and give it as --group"
    )
    raise InputError(
        f"{finding}, so the score would be inflated. For example, {texts[fragment].as_py()[:60]!r} "
        f"({place(fragment)}) is part of {place(container)}. {remedy}, so that they stay in one split. "
        "To go on as it is, add --set allow_leaks=true."
    )


def _choose_probes(texts: pa.ChunkedArray, keys: np.ndarray, splits: np.ndarray) -> dict[int, str]:
    """A sample of held-out texts by row. The order of hashes is random, and the same in every run."""
    held_out = np.flatnonzero(splits > TRAIN)
    _, firsts = np.unique(keys[held_out], return_index=True)
    rows = held_out[firsts[: 10 * _PROBES]]
    sample = zip(rows.tolist(), map(normalise, iterate(texts, rows)), strict=True)
    long_enough = ((row, text) for row, text in sample if text.count(" ") + 1 >= _FRAGMENT_WORDS)
    return dict(itertools.islice(long_enough, _PROBES))


def _find_containers(texts: pa.ChunkedArray, rows: np.ndarray, probes: Mapping[int, str]) -> dict[int, int]:
    """For each probe that occurs word for word in one of `rows`, such a row."""
    missing = {probe: f" {text} ".encode() for probe, text in probes.items()}
    containers = {}
    for batch in batches_by_size(pc.binary_length(texts).to_numpy()[rows], _BLOCK_BYTES):
        haystack = "".join(f" {normalise(text)} \n" for text in iterate(texts, rows[batch])).encode()
        for probe, needle in list(missing.items()):
            if (offset := haystack.find(needle)) >= 0:
                containers[probe] = int(rows[batch.start + haystack.count(b"\n", 0, offset)])
                del missing[probe]
    return containers


def _likely_group(containers: Mapping[int, int], candidates: Mapping[str, np.ndarray]) -> str | None:
    """The column in which fragments agree with their containers far more often than by chance."""

    def agreement(name: str) -> float:
        fragments, wholes = candidates[name][list(containers)], candidates[name][list(containers.values())]
        _, counts = np.unique(candidates[name], return_counts=True)
        chance = np.square(counts / counts.sum()).sum()
        return float(np.mean((fragments == wholes) & (fragments != BLANK)) - chance)

    best = max(candidates, key=agreement, default=None)
    return best if best is not None and agreement(best) > 0.5 else None
