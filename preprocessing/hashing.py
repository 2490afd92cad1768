"""Hashes texts and assigns each hash to a split.

These hashes must never change, or rows that an earlier model was trained on would move into the test split.
"""

import hashlib
import re
import unicodedata
from collections.abc import Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from preprocessing.features import TEXT_COLUMNS

SPLITS = ("train", "validation", "test")
TRAIN, VALIDATION, TEST = range(3)
LEFT_OUT = -1

# The key (hash) of an empty text or value.
BLANK = 0

_INVISIBLE = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_BATCH_BYTES = 2**21


def normalise(text: str) -> str:
    """Returns a canonical form of the text that ignores case, spacing and Unicode variants."""
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _INVISIBLE.sub("", text))
        text = text.replace("’", "'").replace("‘", "'").replace("“", '"').replace("”", '"')
    return " ".join(text.casefold().split())


def hash_text(text: str) -> int:
    """Returns a 64-bit hash, or BLANK for the empty string."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little") if text else BLANK


def text_keys(texts: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Returns a 64-bit hash of each normalised text."""
    return np.fromiter(map(hash_text, map(normalise, iterate_texts(texts))), "<u8", len(texts))


def iterate_texts(texts: pa.Array | pa.ChunkedArray, rows: np.ndarray | None = None) -> Iterator[str]:
    """Yields the texts, or those in `rows`, while holding only a few megabytes of them as Python strings."""
    if rows is not None:
        yield from (texts[row].as_py() for row in rows.tolist())
        return
    for batch in batches_by_size(pc.binary_length(texts).to_numpy(), _BATCH_BYTES):
        yield from texts[batch].to_pylist()


def text_bytes(rows: pa.Table) -> np.ndarray:
    """Returns the size of each row's text, or of both texts of a pair."""
    columns = [rows[name] for name in TEXT_COLUMNS if name in rows.column_names]
    return np.sum([pc.binary_length(column).to_numpy() for column in columns], axis=0, dtype=np.int64)


def batches_by_size(sizes: np.ndarray, max_size: int) -> Iterator[slice]:
    """Yields slices of rows whose sizes add up to at most `max_size`. A larger row forms its own batch."""
    ends, start = np.cumsum(sizes, dtype=np.int64), 0
    while start < len(sizes):
        stop = max(int(np.searchsorted(ends, ends[start] - sizes[start] + max_size, "right")), start + 1)
        yield slice(start, stop)
        start = stop


def value_keys(values: pa.ChunkedArray) -> np.ndarray:
    """Returns the same as `text_keys`, but faster when values repeat."""
    distinct, codes = dictionary_encode(values)
    return np.asarray(text_keys(distinct)[codes])


def dictionary_encode(values: pa.Array | pa.ChunkedArray) -> tuple[pa.Array, np.ndarray]:
    """Returns the distinct values, and each row's index among them."""
    encoded = pa.concat_arrays(getattr(values, "chunks", [values])).dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy()


def assign_splits(keys: np.ndarray, held_out: Collection[int]) -> np.ndarray:
    """Returns each key's split. Each split in `held_out` takes a fixed tenth, independent of the other."""
    remainder = keys % np.uint64(10)
    splits = np.full(len(keys), TRAIN, dtype=np.int8)
    for split in held_out:
        splits[remainder == split] = split
    return splits
