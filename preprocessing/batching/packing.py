"""Packs token sequences into batches, so that almost no arithmetic is spent on padding.

Dense layers see one flat list of tokens. Attention needs a rectangle, so each token also gets a slot in a
grid, where several short rows are packed into one grid row. For rows of 4, 1 and 2 tokens:

    rows   0 0 0 0 1 2 2          grid   0 1 2  3
    slots  0 1 2 3 6 4 5                 5 6 4 -1
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from preprocessing.tokenization.sequences import Sequences

# A static grid has a height of 1, 2, 3, 4, 6, 8, 12, ..., so rounding up adds less than 50%.
_MAX_STATIC_GROWTH = 1.5
# A GPU is no quicker on fewer tokens than this, so smaller shapes would only add compilations.
_MIN_STATIC_TOKENS = 512
# oneDNN generates code for each shape that it meets, so even dynamic shapes are rounded up.
_TOKEN_MULTIPLE, _WIDTH_MULTIPLE = 16, 8


class PackedBatch(NamedTuple):
    """The encoder's input for one batch. Every field is an int32 array or tensor."""

    token_ids: Any  # [tokens]
    segment_ids: Any  # [tokens]
    positions: Any  # [tokens] the token's position in its row
    rows: Any  # [tokens] the token's row, or -1 for padding
    slots: Any  # [tokens] the token's index in the flattened grid
    grid: Any  # [height, width] the index of the token in each slot, or -1
    starts: Any  # [rows] the index of each row's first token
    output_positions: Any  # [outputs] the tokens that the head reads, or `starts` if it reads one per row


def batch_signature() -> PackedBatch:
    ranks = (2 if field == "grid" else 1 for field in PackedBatch._fields)
    return PackedBatch(*(tf.TensorSpec([None] * rank, tf.int32) for rank in ranks))


@dataclass(frozen=True)
class StaticShapes:
    """The few shapes to which batches are padded under XLA, which compiles a program for each shape."""

    rows: int
    width: int

    def padded_height(self, height: int) -> int:
        """Returns the grid height to pad to."""
        height = max(height, _MIN_STATIC_TOKENS // self.width, 1)
        multiple = 2 ** max(height.bit_length() - 2, 0)
        return min(_round_up(height, multiple), self.rows)


@dataclass(frozen=True)
class TokenRows:
    """Ragged rows of tokens. The head reads the tokens marked in `output_positions`, or else each row."""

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
    ) -> Self:
        return cls(token_ids, segment_ids, np.concatenate([[0], np.cumsum(lengths)]), output_positions)

    @classmethod
    def of(cls, sequences: Sequences) -> Self:
        ids, segment_ids = sequences.token_ids, sequences.segment_ids.numpy().astype(np.int8)
        output_positions = None if sequences.output_positions is None else sequences.output_positions.numpy()
        return cls(ids.values.numpy(), segment_ids, ids.row_splits.numpy(), output_positions)

    @classmethod
    def concatenate(cls, parts: Sequence[Self]) -> Self:
        masks = [part.output_positions for part in parts if part.output_positions is not None]
        return cls.from_lengths(
            np.concatenate([part.token_ids for part in parts]),
            np.concatenate([part.segment_ids for part in parts]),
            np.concatenate([np.diff(part.row_splits) for part in parts]),
            np.concatenate(masks) if masks else None,
        )

    def __len__(self) -> int:
        return len(self.row_splits) - 1

    def lengths(self, indices: np.ndarray) -> np.ndarray:
        return np.asarray(self.row_splits[indices + 1] - self.row_splits[indices])

    def groups_by_length(self, tokens: int) -> list[np.ndarray]:
        """Returns the indices of all rows, shortest first, in groups of about this many tokens."""
        order = np.argsort(np.diff(self.row_splits), kind="stable")
        return np.split(order, np.flatnonzero(np.diff(np.cumsum(self.lengths(order)) // tokens)) + 1)

    @functools.cached_property
    def output_splits(self) -> np.ndarray:
        """The row splits of the head's outputs: row `i` has those from entry `i` up to entry `i + 1`."""
        if self.output_positions is None:
            return np.arange(len(self.row_splits))
        return np.asarray(np.concatenate([[0], np.cumsum(self.output_positions)])[self.row_splits])

    def take(self, indices: np.ndarray) -> Self:
        token_indices = ragged_indices(self.row_splits, indices)
        output_positions = None if self.output_positions is None else self.output_positions[token_indices]
        token_ids, segment_ids = self.token_ids[token_indices], self.segment_ids[token_indices]
        return self.from_lengths(token_ids, segment_ids, self.lengths(indices), output_positions)

    def pack(self, indices: np.ndarray, static: StaticShapes | None = None) -> PackedBatch:
        """Returns these rows as a batch. Padding tokens come last, and so do padding rows under `static`."""
        batch = self.take(indices)
        starts, lengths = batch.row_splits[:-1], np.diff(batch.row_splits)
        width = static.width if static else _round_up(int(lengths.max(initial=1)), _WIDTH_MULTIPLE)
        first_slots, height = _pack_rows(lengths, width)
        rows = np.repeat(np.arange(len(indices)), lengths)
        positions = np.arange(len(rows)) - starts[rows]
        slots = first_slots[rows] + positions

        height = static.padded_height(height) if static else max(height, 1)
        grid = np.full(height * width, -1, np.int32)
        grid[slots] = np.arange(len(rows))
        # A replica that is left without rows still runs the step, on padding.
        token_count = height * width if static else _round_up(len(rows), _TOKEN_MULTIPLE)
        starts = padded(starts.astype(np.int32), static.rows if static else max(len(indices), 1))
        output_positions = starts
        if batch.output_positions is not None:
            output_positions = np.flatnonzero(batch.output_positions).astype(np.int32)
            static_size = token_count // 4 if len(output_positions) <= token_count // 4 else token_count
            size = max(static_size, 1) if static else _round_up(len(output_positions), _TOKEN_MULTIPLE)
            output_positions = padded(output_positions, size)
        return PackedBatch(
            token_ids=padded(batch.token_ids.astype(np.int32), token_count),
            segment_ids=padded(batch.segment_ids.astype(np.int32), token_count),
            positions=padded(positions.astype(np.int32), token_count),
            rows=padded(rows.astype(np.int32), token_count, -1),
            slots=padded(slots.astype(np.int32), token_count),
            grid=grid.reshape(height, width),
            starts=starts,
            output_positions=output_positions,
        )


def max_static_tokens(lengths: np.ndarray, width: int) -> float:
    """Returns how many tokens these rows may be padded to under static shapes."""
    return _pack_rows(lengths, width)[1] * width * _MAX_STATIC_GROWTH


def ragged_indices(splits: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Returns the concatenated ranges from `splits[i]` up to `splits[i + 1]`, for each `i` in `indices`."""
    lengths = splits[indices + 1] - splits[indices]
    shifts = splits[indices] - (np.cumsum(lengths) - lengths)
    return np.asarray(np.repeat(shifts, lengths) + np.arange(lengths.sum()))


def padded(values: np.ndarray, size: int, fill_value: int = 0) -> np.ndarray:
    padding = np.full((size - len(values), *values.shape[1:]), fill_value, values.dtype)
    return np.concatenate([values, padding])


def _round_up(count: int, multiple: int) -> int:
    return max(math.ceil(count / multiple), 1) * multiple


def _pack_rows(lengths: np.ndarray, width: int) -> tuple[np.ndarray, int]:
    """Returns each row's first slot and the grid's height, by first-fit-decreasing bin packing."""
    first_slots = np.zeros(len(lengths), np.int64)
    used: list[int] = []
    for row in np.argsort(-lengths, kind="stable").tolist():
        length = int(lengths[row])
        grid_row = next((index for index, taken in enumerate(used) if taken + length <= width), len(used))
        if grid_row == len(used):
            used.append(0)
        first_slots[row] = grid_row * width + used[grid_row]
        used[grid_row] += length
    return first_slots, len(used)


def pack_in_graph(
    token_ids: tf.RaggedTensor, segment_ids: tf.Tensor, output_positions: Any = None
) -> PackedBatch:
    """Returns a batch packed without a loop: rows of up to 1/n of the width are packed n to a grid row."""
    token_ids = token_ids.with_row_splits_dtype(tf.int32)
    rows, starts, lengths = token_ids.value_rowids(), token_ids.row_starts(), token_ids.row_lengths()
    token_indices, width = tf.range(tf.size(rows)), tf.maximum(tf.reduce_max(lengths), 1)
    positions = token_indices - tf.gather(starts, rows)
    capacity, order = tf.math.top_k(width // tf.maximum(lengths, 1), tf.size(lengths))
    ranks = (tf.range(tf.size(order)) - tf.searchsorted(-capacity, -capacity)) % capacity
    starts_grid_row = tf.cast(tf.equal(ranks, 0), tf.int32)
    first_slots = (tf.cumsum(starts_grid_row) - 1) * width + ranks * (width // capacity)
    slots = tf.gather(first_slots, tf.gather(tf.math.invert_permutation(order), rows)) + positions
    flat_grid = tf.scatter_nd(slots[:, None], token_indices + 1, [tf.reduce_sum(starts_grid_row) * width])
    grid = tf.reshape(flat_grid, [-1, width]) - 1
    outputs = starts if output_positions is None else tf.cast(tf.where(output_positions)[:, 0], tf.int32)
    token_ids, segment_ids = tf.cast(token_ids.values, tf.int32), tf.cast(segment_ids, tf.int32)
    return PackedBatch(token_ids, segment_ids, positions, rows, slots, grid, starts, outputs)
