"""BERT's pretraining examples, drawn anew for each epoch."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from preprocessing.batching.packing import TokenRows
from preprocessing.tokenization.sequences import Layout, Pieces

# The kinds of target: a token's id, or 0 if a row's second half is its own and 1 if not.
WORD, NEXT = range(2)
_CHOSEN_SHARE = 0.15
# Of the chosen tokens. The rest stay as they are.
_MASKED_SHARE, _RANDOM_SHARE = 0.8, 0.1


def draw_masks(
    layout: Layout, rows: TokenRows, paired: bool, random: np.random.Generator
) -> tuple[TokenRows, np.ndarray]:
    """The rows with their chosen tokens wanted and mostly hidden, and for each its answer and its kind."""
    vocabulary, strangers = layout.vocabulary, None
    if paired:
        rows, strangers = _halves(layout, rows, random)
    ids, firsts = rows.token_ids, rows.row_splits[:-1]
    row = np.repeat(np.arange(len(rows)), np.diff(rows.row_splits))
    plain = ~np.isin(ids, [vocabulary.start_id, vocabulary.separator_id])

    # Each row's share is rounded up or down by chance, and is one token at least.
    sizes = np.bincount(row, plain)
    quota = np.maximum(np.floor(_CHOSEN_SHARE * sizes + random.random(len(sizes))), 1)
    output_positions = np.zeros(len(ids), bool)
    output_positions[np.argsort(2 * row + np.where(plain, random.random(len(ids)), 1.5))] = (
        np.arange(len(ids)) - firsts[row] < quota[row]
    )
    output_positions &= plain

    fate = np.where(output_positions, random.random(len(ids)), 1.0)
    shown = np.where(
        fate < _MASKED_SHARE + _RANDOM_SHARE, random.integers(len(vocabulary.tokens), size=len(ids)), ids
    )
    shown[fate < _MASKED_SHARE] = vocabulary.mask_id
    targets = np.column_stack([ids, np.full(len(ids), WORD)]).astype(np.int32)
    if strangers is not None:
        output_positions[firsts], targets[firsts, 0], targets[firsts, 1] = True, strangers, NEXT
    return TokenRows(shown.astype(np.int32), rows.segment_ids, rows.row_splits, output_positions), targets[
        output_positions
    ]


def _halves(layout: Layout, rows: TokenRows, random: np.random.Generator) -> tuple[TokenRows, np.ndarray]:
    """Each row as a pair, where half of them get another row's second half."""
    own = np.arange(len(rows))
    other = (own + random.integers(1, max(len(rows), 2), len(rows))) % len(rows)
    partner = np.where(random.random(len(rows)) < 0.5, other, own)
    starts, ends = rows.row_splits[:-1] + 1, rows.row_splits[1:] - 1
    middles = (starts + ends + 1) // 2
    places = tf.ragged.range(starts, middles), tf.ragged.range(middles[partner], ends[partner])
    return TokenRows.of(
        layout.cut([Pieces(tf.gather(rows.token_ids, half)) for half in places])
    ), partner != own
