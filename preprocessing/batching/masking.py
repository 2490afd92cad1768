"""Draws BERT's masked-token and next-sentence examples, afresh for each epoch."""

import numpy as np
import tensorflow as tf

from preprocessing.batching.packing import TokenRows
from preprocessing.tokenization.sequences import Layout, TokenizedTexts

# The kinds of target: a token's id, or the next-sentence label (1 if the second half is another row's).
MASKED_TOKEN, NEXT_SENTENCE = range(2)
_SELECTED_FRACTION = 0.15
# These fractions of the selected tokens become [MASK] or a random token. The rest stay unchanged.
_MASKED_FRACTION, _RANDOM_FRACTION = 0.8, 0.1


def draw_masks(
    layout: Layout, rows: TokenRows, next_sentence: bool, rng: np.random.Generator
) -> tuple[TokenRows, np.ndarray]:
    """Returns the masked rows, and a (target, kind of target) pair for each of their output positions."""
    vocabulary, is_swapped = layout.vocabulary, None
    if next_sentence:
        rows, is_swapped = _make_pairs(layout, rows, rng)
    ids, row_starts = rows.token_ids, rows.row_splits[:-1]
    row_ids = np.repeat(np.arange(len(rows)), np.diff(rows.row_splits))
    maskable = ~np.isin(ids, [vocabulary.start_id, vocabulary.separator_id])

    # The number of tokens to select in each row is rounded up or down at random, and is at least one.
    sizes = np.bincount(row_ids, maskable)
    quota = np.maximum(np.floor(_SELECTED_FRACTION * sizes + rng.random(len(sizes))), 1)
    # Shuffle the tokens within each row, special tokens last, and select the first `quota` of them.
    order = np.argsort(2 * row_ids + np.where(maskable, rng.random(len(ids)), 1.5))
    selected = np.zeros(len(ids), bool)
    selected[order] = np.arange(len(ids)) - row_starts[row_ids] < quota[row_ids]
    selected &= maskable

    draws = np.where(selected, rng.random(len(ids)), 1.0)
    random_ids = rng.integers(len(vocabulary.tokens), size=len(ids))
    masked_ids = np.where(draws < _MASKED_FRACTION + _RANDOM_FRACTION, random_ids, ids)
    masked_ids[draws < _MASKED_FRACTION] = vocabulary.mask_id
    targets = np.column_stack([ids, np.full(len(ids), MASKED_TOKEN)]).astype(np.int32)
    if is_swapped is not None:
        selected[row_starts], targets[row_starts, 0], targets[row_starts, 1] = True, is_swapped, NEXT_SENTENCE
    masked_rows = TokenRows(masked_ids.astype(np.int32), rows.segment_ids, rows.row_splits, selected)
    return masked_rows, targets[selected]


def _make_pairs(layout: Layout, rows: TokenRows, rng: np.random.Generator) -> tuple[TokenRows, np.ndarray]:
    """Returns each row split into a pair, and a mask of the random 50% whose second half is another row's."""
    row_ids = np.arange(len(rows))
    other_rows = (row_ids + rng.integers(1, max(len(rows), 2), len(rows))) % len(rows)
    partners = np.where(rng.random(len(rows)) < 0.5, other_rows, row_ids)
    starts, ends = rows.row_splits[:-1] + 1, rows.row_splits[1:] - 1
    middles = (starts + ends + 1) // 2
    halves = tf.ragged.range(starts, middles), tf.ragged.range(middles[partners], ends[partners])
    pairs = layout.truncate([TokenizedTexts(tf.gather(rows.token_ids, half)) for half in halves])
    return TokenRows.of(pairs), partners != row_ids
