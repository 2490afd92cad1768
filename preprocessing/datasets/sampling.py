"""Bounded, repeatable samples of a split's rows."""

import numpy as np

_MOST_ROWS, _MOST_BYTES, _FEWEST_ROWS = 20_000, 2**25, 20


def sample_rows(count: int, most: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(count)[:most])


def sample_for_profile(near_copy_keys: np.ndarray, text_bytes: int) -> np.ndarray:
    """Returns a sample of the training rows that is bounded in rows and in bytes, with each text once."""
    rows = np.sort(np.unique(near_copy_keys, return_index=True)[1])
    affordable = len(near_copy_keys) * _MOST_BYTES // text_bytes
    return rows[sample_rows(len(rows), min(max(affordable, _FEWEST_ROWS), _MOST_ROWS))]
