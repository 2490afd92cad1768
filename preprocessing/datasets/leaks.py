"""Finds held-out texts that are part of a training text, and so leak between the splits."""

import itertools
import shlex
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.datasets.splits import CombinedRows
from preprocessing.hashing import BLANK, TRAIN, batches_by_size, iterate_texts, normalise

# Shorter texts occur inside others by chance.
_MIN_FRAGMENT_WORDS = 3
_MAX_PROBES = 200
_BATCH_BYTES = 2**19
_MIN_FRAGMENTS = 10
# The fractions of held-out texts that, if they are fragments, cause a warning or stop the run.
_WARN_FRACTION = 0.05
# The limit is lower if a column explains the fragments, because then they are no coincidence.
_STOP_FRACTION_WITH_COLUMN = 0.2
_STOP_FRACTION = 0.5


def check_fragments(rows: CombinedRows, splits: np.ndarray, allow_leaks: bool) -> list[str]:
    """Returns a warning if some held-out texts are substrings of training texts, and raises if many are."""
    texts = rows.table["text"]
    probes = _choose_probes(texts, rows.text_keys, splits)
    containers = _find_containers(texts, np.flatnonzero(splits == TRAIN), probes)
    fraction = len(containers) / max(1, len(probes))
    if len(containers) < _MIN_FRAGMENTS or fraction < _WARN_FRACTION:
        return []

    column = _likely_group_column(containers, rows.group_candidates)
    finding = f"About {fraction:.0%} of the held-out texts are fragments of training texts"
    if allow_leaks or fraction < (_STOP_FRACTION_WITH_COLUMN if column else _STOP_FRACTION):
        return [f"{finding}, so scores may be too high." + (f" Try --group {column}." if column else "")]
    fragment, container = next(iter(containers.items()))
    remedy = (
        f"Related rows seem to share column {column!r}: add --group {shlex.quote(column)}"
        if column
        else "Add a column that names each text's source, such as its document, and pass it as --group"
    )
    raise InputError(
        f"{finding}, so the score would be inflated. For example, {texts[fragment].as_py()[:60]!r} "
        f"({rows.location(fragment)}) is part of {rows.location(container)}. {remedy}, so that related rows "
        "stay in one split. To continue anyway, add --set allow_leaks=true."
    )


def _choose_probes(texts: pa.ChunkedArray, keys: np.ndarray, splits: np.ndarray) -> dict[int, str]:
    """Returns a sample of held-out texts by row. Taking them in hash order is random but repeatable."""
    held_out = np.flatnonzero(splits > TRAIN)
    _, first_rows = np.unique(keys[held_out], return_index=True)
    rows = held_out[first_rows[: 10 * _MAX_PROBES]]
    sample = zip(rows.tolist(), map(normalise, iterate_texts(texts, rows)), strict=True)
    long_enough = ((row, text) for row, text in sample if text.count(" ") + 1 >= _MIN_FRAGMENT_WORDS)
    return dict(itertools.islice(long_enough, _MAX_PROBES))


def _find_containers(texts: pa.ChunkedArray, rows: np.ndarray, probes: Mapping[int, str]) -> dict[int, int]:
    """Returns, for each probe text that occurs verbatim inside one of `rows`, the first such row."""
    needles = {probe: f" {text} ".encode() for probe, text in probes.items()}
    containers = {}
    for batch in batches_by_size(pc.binary_length(texts).to_numpy()[rows], _BATCH_BYTES):
        haystack = "".join(f" {normalise(text)} \n" for text in iterate_texts(texts, rows[batch])).encode()
        for probe, needle in needles.items():
            if probe not in containers and (offset := haystack.find(needle)) >= 0:
                containers[probe] = int(rows[batch.start + haystack.count(b"\n", 0, offset)])
    return containers


def _likely_group_column(containers: Mapping[int, int], candidates: Mapping[str, np.ndarray]) -> str | None:
    """Returns the column, if any, in which fragments match their containing rows far above chance."""

    def agreement(name: str) -> float:
        keys = candidates[name]
        fragment_keys, container_keys = keys[list(containers)], keys[list(containers.values())]
        _, counts = np.unique(keys, return_counts=True)
        chance_agreement = np.square(counts / counts.sum()).sum()
        return float(np.mean((fragment_keys == container_keys) & (fragment_keys != BLANK)) - chance_agreement)

    best = max(candidates, key=agreement, default=None)
    return best if best is not None and agreement(best) > 0.5 else None
