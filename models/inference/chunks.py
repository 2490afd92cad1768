"""Splits many texts into chunks that fit in memory, and joins the chunks' predictions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from models.inference.decoders import Predictions

# Outputs such as entities are padded to the longest row, so a call's memory grows with its number of rows
# times its longest text. _CHUNK_CHARACTERS limits that product.
_CHUNK_ROWS, _CHUNK_CHARACTERS = 2048, 2**20

type TextColumns = Mapping[str, Sequence[str | bytes]]


def split_into_chunks(texts: Mapping[str, Sequence[Any]]) -> Iterator[tuple[dict[str, Sequence[Any]], int]]:
    """Yields chunks of rows that are small enough for one call, each with the number of rows so far."""
    sizes = np.sum([list(map(len, column)) for column in texts.values()], axis=0)
    start = 0
    while start < len(sizes):
        longest = np.maximum.accumulate(sizes[start : start + _CHUNK_ROWS])
        padded_sizes = longest * np.arange(1, len(longest) + 1)
        end = start + max(int(np.sum(padded_sizes <= _CHUNK_CHARACTERS)), 1)
        yield {name: column[start:end] for name, column in texts.items()}, end
        start = end


def predict_in_chunks(predict: Callable[[TextColumns], Predictions], texts: TextColumns) -> Predictions:
    return concatenate_predictions(predict(chunk) for chunk, _ in split_into_chunks(texts))


def concatenate_predictions(chunks: Iterable[Predictions]) -> Predictions:
    """Returns the chunks concatenated. Outputs that come with a `count` become one unpadded array per row."""
    parts = []
    for chunk in chunks:
        parts.append(dict(chunk))
        padded_outputs = [name for name, values in chunk.items() if "count" in chunk and values.ndim > 1]
        for name in padded_outputs:
            parts[-1][name] = rows = np.empty(len(chunk["count"]), object)
            for row, count in enumerate(chunk["count"]):
                rows[row] = chunk[name][row, :count].copy()
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
