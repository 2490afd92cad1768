"""The paired comparison of two models on the same rows."""

import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Any, Self

import numpy as np

_Z_95 = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class PairedComparison:
    """The means of two models' row scores, each from 0 to 1. The significance tests need nothing more."""

    rows: int
    score: float  # the mean score of the model being evaluated
    reference: float  # the mean score of the model that it is compared with
    disagreement: float  # the mean squared difference between their row scores

    @classmethod
    def of(cls, scores: np.ndarray, reference_scores: np.ndarray) -> Self:
        columns = (scores, reference_scores, np.square(scores - reference_scores))
        return cls(len(scores), *(float(column.mean()) for column in columns))

    @property
    def change(self) -> float:
        return self.score - self.reference

    def margin(self, alpha: float) -> float:
        """Returns the smallest change that is significant in a one-sided test at the level `alpha`.

        For right-or-wrong scores this is McNemar's test with its continuity correction of one row.
        """
        return NormalDist().inv_cdf(1 - alpha) * math.sqrt(self.disagreement / self.rows) + 1 / self.rows

    def interval(self) -> tuple[float, float]:
        """Returns the score's 95% Wilson interval, which is valid even for few rows or a perfect score."""
        shrinkage = _Z_95**2 / self.rows
        centre = self.score + shrinkage / 2
        half_width = math.sqrt(shrinkage * self.score * (1 - self.score) + shrinkage**2 / 4)
        return (centre - half_width) / (1 + shrinkage), (centre + half_width) / (1 + shrinkage)

    def change_interval(self) -> tuple[float, float]:
        half_width = _Z_95 * math.sqrt(max(self.disagreement - self.change**2, 0) / self.rows)
        return self.change - half_width, self.change + half_width

    def to_json(self) -> dict[str, Any]:
        return {**vars(self), "interval": self.interval(), "change_interval": self.change_interval()}

    def describe_change(self) -> str:
        low, high = (100 * bound for bound in self.change_interval())
        return f"{100 * self.change:+.1f} points; 95% interval {low:+.1f} to {high:+.1f}"

    def __str__(self) -> str:
        return f"{self.score:.1%} against {self.reference:.1%}, {self.describe_change()}"
