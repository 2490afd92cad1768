"""How a data set looks through an encoder's tokenizer."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from preprocessing.features import LENGTH_EDGES
from preprocessing.hashing import batches_by_size
from preprocessing.tokenization.tokenizer import Tokenizer

_WHOLE_SHARE = 0.99
_LEAST_MAX_LENGTH = 64
_VOCABULARY_BUCKETS = 128
# The tokenizer holds some hundred bytes for each byte of text.
_CHUNK_BYTES = 2**18


@dataclass(frozen=True)
class TokenProfile:
    """Counts only, never text: it is stored with each version."""

    rows: int
    max_length: int
    median_length: int
    truncated_share: float
    unknown_share: float
    unreadable_share: float  # of rows that are at least one third unknown tokens
    length_counts: list[int]  # rows up to each of LENGTH_EDGES, then the rest
    vocabulary_counts: list[int]  # tokens by their id modulo a fixed number


def profile_tokens(
    tokenizer: Tokenizer, texts: Sequence[Sequence[str]], max_length: int | None, positions: int
) -> TokenProfile:
    """`texts` holds one column, or two for pairs. `positions` is the most that the encoder can read."""
    rows = len(texts[0])
    pieces, unknown = np.zeros(rows, int), np.zeros(rows, int)
    buckets = np.zeros(_VOCABULARY_BUCKETS, int)
    for column in texts:
        for batch in batches_by_size(np.array([len(text) for text in column]), _CHUNK_BYTES):
            chunk = tokenizer.pieces(tf.constant(list(column[batch]))).ids
            ids, example_index = chunk.values.numpy(), chunk.value_rowids().numpy() + batch.start
            pieces += np.bincount(example_index, minlength=rows)
            unknown += np.bincount(example_index[ids == tokenizer.vocabulary.unknown_id], minlength=rows)
            buckets += np.bincount(ids % _VOCABULARY_BUCKETS, minlength=_VOCABULARY_BUCKETS)

    lengths = pieces + 2 + (len(texts) - 1) * tokenizer.vocabulary.separators
    # Short rows cost nothing for a high limit, so it leaves room for longer texts than the data holds.
    fitting = 2 ** math.ceil(math.log2(np.quantile(lengths, _WHOLE_SHARE)))
    max_length = max_length or min(max(fitting, _LEAST_MAX_LENGTH), positions)
    return TokenProfile(
        rows=rows,
        max_length=max_length,
        median_length=int(np.median(lengths)),
        truncated_share=float(np.mean(lengths > max_length)),
        unknown_share=float(unknown.sum() / max(pieces.sum(), 1)),
        unreadable_share=float(np.mean(3 * unknown >= pieces)),
        length_counts=np.bincount(
            np.searchsorted(LENGTH_EDGES, lengths), minlength=len(LENGTH_EDGES) + 1
        ).tolist(),
        vocabulary_counts=buckets.tolist(),
    )
