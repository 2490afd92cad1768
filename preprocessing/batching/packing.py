"""Batches that hold real tokens only.

Dense layers see one flat list of tokens. Attention needs a rectangle, so the tokens also get places in a
grid, where short rows share a line. Rows of 4, 1 and 2 tokens:

    rows   0 0 0 0 1 2 2          grid   0 1 2  3
    slots  0 1 2 3 6 4 5                 5 6 4 -1
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from preprocessing.tokenization.sequences import Sequences

# Static shapes have 1, 2, 3, 4, 6, 8, 12, ... lines, so rounding up adds less than a half.
_MOST_STATIC_FILL = 1.5
# A GPU is no quicker on fewer tokens than this, so smaller shapes would only add compilations.
_LEAST_STATIC_TOKENS = 512
# oneDNN generates code for each shape that it meets, so even free sizes are rounded up.
_TOKEN_STEP, _WIDTH_STEP = 16, 8


class PackedBatch(NamedTuple):
    """All int32, as arrays or tensors."""

    token_ids: Any  # [tokens]
    segment_ids: Any  # [tokens]
    positions: Any  # [tokens] the place within the row
    rows: Any  # [tokens] the row, or -1 for filler
    slots: Any  # [tokens] the place in the flattened grid
    grid: Any  # [lines, width] the token in each place, or -1
    starts: Any  # [rows] each row's first token
    output_positions: Any  # [units] the tokens that the head reads, or `starts` if it reads whole rows


def batch_signature() -> PackedBatch:
    ranks = (2 if field == "grid" else 1 for field in PackedBatch._fields)
    return PackedBatch(*(tf.TensorSpec([None] * rank, tf.int32) for rank in ranks))


@dataclass(frozen=True)
class StaticShapes:
    """A compiler builds one program for each shape, so batches are filled up to one of a few."""

    rows: int
    width: int

    def lines_for(self, lines: int) -> int:
        lines = max(lines, _LEAST_STATIC_TOKENS // self.width, 1)
        step = 2 ** max(lines.bit_length() - 2, 0)
        return min(_rounded_up(lines, step), self.rows)


@dataclass(frozen=True)
class TokenRows:
    """A split's tokens, row after row. The head reads the tokens at `output_positions`, or else each row."""

    token_ids: np.ndarray
    segment_ids: np.ndarray
    row_splits: np.ndarray
    output_positions: np.ndarray | None = None

    @classmethod
    def from_lengths(
        cls,
        token_ids: np.ndarray,
        segment_ids: np.ndarray,
        lengths: np.ndarray,
        output_positions: np.ndarray | None = None,
    ) -> TokenRows:
        return cls(token_ids, segment_ids, np.concatenate([[0], np.cumsum(lengths)]), output_positions)

    @classmethod
    def of(cls, sequences: Sequences) -> TokenRows:
        ids, output_positions = (
            sequences.token_ids,
            None if sequences.output_positions is None else sequences.output_positions.numpy(),
        )
        return cls(
            ids.values.numpy(),
            sequences.segment_ids.numpy().astype(np.int8),
            ids.row_splits.numpy(),
            output_positions,
        )

    @classmethod
    def joined(cls, parts: Sequence[TokenRows]) -> TokenRows:
        return cls.from_lengths(
            np.concatenate([part.token_ids for part in parts]),
            np.concatenate([part.segment_ids for part in parts]),
            np.concatenate([np.diff(part.row_splits) for part in parts]),
            None
            if parts[0].output_positions is None
            else np.concatenate([np.asarray(part.output_positions) for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return self.row_splits[indices + 1] - self.row_splits[indices]

    @functools.cached_property
    def unit_splits(self) -> np.ndarray:
        if self.output_positions is None:
            return np.arange(len(self.row_splits))
        return np.concatenate([[0], np.cumsum(self.output_positions)])[self.row_splits]

    def take(self, indices: np.ndarray) -> TokenRows:
        source = members(self.row_splits, indices)
        output_positions = None if self.output_positions is None else self.output_positions[source]
        return self.from_lengths(
            self.token_ids[source], self.segment_ids[source], self.lengths(indices), output_positions
        )

    def pack(self, indices: np.ndarray, static: StaticShapes | None = None) -> PackedBatch:
        """The given rows as a batch. Filler tokens follow the real ones, as with `static` do filler rows."""
        chosen = self.take(indices)
        starts, lengths = chosen.row_splits[:-1], np.diff(chosen.row_splits)
        width = static.width if static else _rounded_up(int(lengths.max(initial=1)), _WIDTH_STEP)
        first_slots, lines = _share_lines(lengths, width)
        rows = np.repeat(np.arange(len(indices)), lengths)
        positions = np.arange(len(rows)) - starts[rows]
        slots = first_slots[rows] + positions

        lines = static.lines_for(lines) if static else max(lines, 1)
        grid = np.full(lines * width, -1, np.int32)
        grid[slots] = np.arange(len(rows))
        # A replica that is left without rows still runs the step, on filler.
        tokens = lines * width if static else _rounded_up(len(rows), _TOKEN_STEP)
        starts = padded(starts.astype(np.int32), static.rows if static else max(len(indices), 1))
        output_positions = starts
        if chosen.output_positions is not None:
            output_positions = np.flatnonzero(chosen.output_positions).astype(np.int32)
            few = tokens // 4 if len(output_positions) <= tokens // 4 else tokens
            output_positions = padded(
                output_positions, max(few, 1) if static else _rounded_up(len(output_positions), _TOKEN_STEP)
            )
        return PackedBatch(
            token_ids=padded(chosen.token_ids.astype(np.int32), tokens),
            segment_ids=padded(chosen.segment_ids.astype(np.int32), tokens),
            positions=padded(positions.astype(np.int32), tokens),
            rows=padded(rows.astype(np.int32), tokens, -1),
            slots=padded(slots.astype(np.int32), tokens),
            grid=grid.reshape(lines, width),
            starts=starts,
            output_positions=output_positions,
        )


def most_static_tokens(lengths: np.ndarray, width: int) -> float:
    """Returns how many tokens these rows may be padded to under static shapes."""
    return _share_lines(lengths, width)[1] * width * _MOST_STATIC_FILL


def members(splits: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """The places from `splits[index]` up to the next split, for each of `indices` in turn."""
    lengths = splits[indices + 1] - splits[indices]
    return np.repeat(splits[indices] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum())


def padded(values: np.ndarray, size: int, filler: int = 0) -> np.ndarray:
    extra = np.full((size - len(values), *values.shape[1:]), filler, values.dtype)
    return np.concatenate([values, extra])


def _rounded_up(count: int, step: int) -> int:
    return max(math.ceil(count / step), 1) * step


def _share_lines(lengths: np.ndarray, width: int) -> tuple[np.ndarray, int]:
    """Each row's first slot, and the lines used: longest row first, into the first line with room."""
    first_slots = np.zeros(len(lengths), np.int64)
    used: list[int] = []
    for row in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[row])
        line = next((line for line, taken in enumerate(used) if taken + length <= width), len(used))
        if line == len(used):
            used.append(0)
        first_slots[row] = line * width + used[line]
        used[line] += length
    return first_slots, len(used)


def pack_in_graph(
    token_ids: tf.RaggedTensor, segment_ids: tf.Tensor, output_positions: Any = None
) -> PackedBatch:
    """Lines are shared without a loop: rows of at most a third of the width go three to a line, and so on."""
    token_ids = token_ids.with_row_splits_dtype(tf.int32)
    rows, starts, lengths = token_ids.value_rowids(), token_ids.row_starts(), token_ids.row_lengths()
    tokens, width = tf.range(tf.size(rows)), tf.maximum(tf.reduce_max(lengths), 1)
    positions = tokens - tf.gather(starts, rows)
    sharing, order = tf.math.top_k(width // tf.maximum(lengths, 1), tf.size(lengths))
    seats = (tf.range(tf.size(order)) - tf.searchsorted(-sharing, -sharing)) % sharing
    opens = tf.cast(tf.equal(seats, 0), tf.int32)
    first_slots = (tf.cumsum(opens) - 1) * width + seats * (width // sharing)
    slots = tf.gather(first_slots, tf.gather(tf.math.invert_permutation(order), rows)) + positions
    grid = (
        tf.reshape(tf.scatter_nd(slots[:, None], tokens + 1, [tf.reduce_sum(opens) * width]), [-1, width]) - 1
    )
    return PackedBatch(
        token_ids=tf.cast(token_ids.values, tf.int32),
        segment_ids=tf.cast(segment_ids, tf.int32),
        positions=positions,
        rows=rows,
        slots=slots,
        grid=grid,
        starts=starts,
        output_positions=starts
        if output_positions is None
        else tf.cast(tf.where(output_positions)[:, 0], tf.int32),
    )
