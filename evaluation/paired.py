"""The paired comparison of two models on the same rows."""

from __future__ import annotations

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any

import numpy as np

_Z_95 = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class PairedComparison:
    """Two models on the same rows, each row scored from 0 to 1. These means are all that the tests need."""

    rows: int
    score: float
    reference: float
    disagreement: float  # the mean squared difference

    @classmethod
    def of(cls, scores: np.ndarray, references: np.ndarray) -> PairedComparison:
        means = (scores, references, np.square(scores - references))
        return cls(len(scores), *(float(values.mean()) for values in means))

    @property
    def change(self) -> float:
        return self.score - self.reference

    def margin(self, level: float) -> float:
        """Returns the change that equal models exceed, in one direction, with probability `level`.

        For right-or-wrong scores this is McNemar's test with its continuity correction of one row.
        """
        return NormalDist().inv_cdf(1 - level) * math.sqrt(self.disagreement / self.rows) + 1 / self.rows

    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval of the score, which stays sensible for a few rows and for a perfect score."""
        pull = _Z_95**2 / self.rows
        spread = math.sqrt(pull * self.score * (1 - self.score) + pull**2 / 4)
        return (self.score + pull / 2 - spread) / (1 + pull), (self.score + pull / 2 + spread) / (1 + pull)

    def change_interval(self) -> tuple[float, float]:
        spread = _Z_95 * math.sqrt(max(self.disagreement - self.change**2, 0) / self.rows)
        return self.change - spread, self.change + spread

    def figures(self) -> dict[str, Any]:
        return {**vars(self), "interval": self.interval(), "change_interval": self.change_interval()}

    def describe_change(self) -> str:
        low, high = (100 * bound for bound in self.change_interval())
        return f"{100 * self.change:+.1f} points; 95% interval {low:+.1f} to {high:+.1f}"

    def __str__(self) -> str:
        return f"{self.score:.1%} against {self.reference:.1%}, {self.describe_change()}"
