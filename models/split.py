"""A split as training takes it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np


class Split(NamedTuple):
    rows: Any  # what the body takes
    targets: np.ndarray  # for each unit
    # If several units stand for one text, each one's text. Their outputs are averaged for validation.
    example_index: np.ndarray | None = None
    # Makes the split anew, with as many rows, for a task whose examples are drawn by chance.
    redraw: Callable[[np.random.Generator], Split] | None = None
    # A teacher's outputs for each unit. Rows after the first `labelled_rows` have only these to learn from.
    teacher_logits: np.ndarray | None = None
    labelled_rows: int | None = None

    def merged(self, outputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Outputs and targets as a task's `validate` takes them."""
        if self.example_index is None:
            return outputs, self.targets
        firsts = np.flatnonzero(np.diff(self.example_index, prepend=-1))
        sizes = np.diff(firsts, append=len(outputs))
        return np.add.reduceat(outputs, firsts) / sizes[:, None].astype(outputs.dtype), self.targets[firsts]
