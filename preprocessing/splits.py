"""Which split a row belongs to.

The hashes here are a stored format: change one, and next week's test rows are this week's training rows.
"""

from __future__ import annotations

import hashlib
import re
import unicodedata
from collections.abc import Collection

import numpy as np
import pyarrow as pa

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
LEFT_OUT = -1

# The key of a text or value with nothing in it.
BLANK = 0

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_BATCH_ROWS = 10_000


def normalise(text: str) -> str:
    """The same for texts that differ only in case, spacing or the way that a character is encoded."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))
        text = text.replace("’", "'").replace("‘", "'").replace("“", '"').replace("”", '"')
    return " ".join(text.casefold().split())


def text_keys(texts: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """A 64-bit hash of each normalised text."""
    digests = bytearray()
    for start in range(0, len(texts), _BATCH_ROWS):
        for text in map(normalise, texts[start : start + _BATCH_ROWS].to_pylist()):
            digests += hashlib.blake2b(text.encode(), digest_size=8).digest() if text else bytes(8)
    return np.frombuffer(digests, dtype="<u8")


def value_keys(values: pa.ChunkedArray) -> np.ndarray:
    """As `text_keys`, and quicker where values repeat."""
    distinct, codes = encode(values)
    return text_keys(distinct)[codes]


def encode(values: pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """The distinct values, and each row's index among them."""
    encoded = pa.concat_arrays(values.chunks).dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def assign(keys: np.ndarray, held_out: Collection[int]) -> np.ndarray:
    """Give each split in `held_out` its own tenth of the keys, so that neither depends on the other."""
    tenth = keys % np.uint64(10)
    splits = np.full(len(keys), TRAIN, dtype=np.int8)
    for split in held_out:
        splits[tenth == split] = split
    return splits
