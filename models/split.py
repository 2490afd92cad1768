"""A data split in the form that training reads."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Split(NamedTuple):
    rows: Any  # TokenRows, or an array of precomputed feature vectors
    targets: np.ndarray  # one for each row, or for each token to predict
    # The example that each row belongs to, if long texts are split into several windows.
    example_index: np.ndarray | None = None
    # Samples the split again with the same number of rows. Masked language modeling does so each epoch.
    resample: Callable[[np.random.Generator], Split] | None = None
    # A teacher's outputs for each target. Rows after the first `labelled_rows` are trained on these alone.
    teacher_logits: np.ndarray | None = None
    labelled_rows: int | None = None

    def averaged_by_example(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the outputs and targets for `Objective.validate`, averaged over each example's windows."""
        if self.example_index is None:
            return outputs, self.targets
        starts = np.flatnonzero(np.diff(self.example_index, prepend=-1))
        window_counts = np.diff(starts, append=len(outputs))
        means = np.add.reduceat(outputs, starts) / window_counts[:, None].astype(outputs.dtype)
        return means, self.targets[starts]
