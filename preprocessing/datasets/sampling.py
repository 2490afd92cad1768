"""Bounded, repeatable samples of a split's rows."""

import numpy as np

_MAX_ROWS, _MAX_BYTES, _MIN_ROWS = 20_000, 2**25, 20


def sample_rows(row_count: int, max_rows: int) -> np.ndarray:
    return np.sort(np.random.default_rng(0).permutation(row_count)[:max_rows])


def sample_for_profile(near_copy_keys: np.ndarray, text_bytes: int) -> np.ndarray:
    """Returns a sample of the training rows that is bounded in rows and bytes and has no near copies."""
    rows = np.sort(np.unique(near_copy_keys, return_index=True)[1])
    rows_that_fit = len(near_copy_keys) * _MAX_BYTES // text_bytes
    return np.asarray(rows[sample_rows(len(rows), min(max(rows_that_fit, _MIN_ROWS), _MAX_ROWS))])
