"""The rules that decide whether a candidate may go live. docs/gate.md explains them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import Any

import numpy as np

from components.settings import GateSettings

# The chance that each test fires on noise alone. All classes and slices share theirs.
_TRIVIAL_LEVEL = 0.05
_OVERALL_LEVEL = 0.06
_BETTER_LEVEL = 0.025
_SLICES_LEVEL = 0.01
# The best of many equal versions is a lucky one, so falling short of it must be far beyond noise.
_SHORTFALL_LEVEL = 0.001
# A fall from the live version's own test score counts when it is this large and this far beyond noise.
_SLUMP, _SLUMP_LEVEL = 0.05, 0.001
_Z_95 = NormalDist().inv_cdf(0.975)

CLASS = "class"


@dataclass(frozen=True)
class Paired:
    """Two models on the same rows, each row scored from 0 to 1. These means are all that the tests need."""

    rows: int
    score: float
    reference: float
    disagreement: float  # the mean squared difference

    @classmethod
    def of(cls, scores: np.ndarray, references: np.ndarray) -> Paired:
        means = (scores, references, np.square(scores - references))
        return cls(len(scores), *(float(values.mean()) for values in means))

    @property
    def change(self) -> float:
        return self.score - self.reference

    def margin(self, level: float) -> float:
        """The change that equal models pass, in one direction, with chance `level`.

        For right-or-wrong scores this is McNemar's test: only rows on which the models differ count.
        """
        return NormalDist().inv_cdf(1 - level) * math.sqrt(self.disagreement / self.rows)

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

    def __str__(self) -> str:
        low, high = (100 * bound for bound in self.change_interval())
        return f"{self.score:.1%} against {self.reference:.1%}; 95% interval {low:+.1f} to {high:+.1f} points"


@dataclass(frozen=True)
class Evidence:
    metric: str
    metrics: Mapping[str, float]
    trivial_model: str
    against_trivial: Paired
    against_live: Paired | None = None
    # By the way of slicing, such as CLASS, and the value. Paired with the live model if there is one.
    slices: Mapping[tuple[str, str], Paired] = field(default_factory=dict)
    # How far the live version lies below the best one before it.
    shortfall: float = 0.0
    # The rows and the score of the live version's own test, when it was pushed.
    live_record: tuple[int, float] | None = None
    against_teacher: Paired | None = None
    latency_ms: float | None = None
    target_precision: float | None = None
    # The rows on which it does not abstain, if there are any.
    answered: Paired | None = None


@dataclass
class Verdict:
    faults: list[str] = field(default_factory=list)
    merits: list[str] = field(default_factory=list)
    shortfall: float = 0.0


def judge(evidence: Evidence, settings: GateSettings) -> Verdict:
    verdict, trivial = Verdict(), evidence.against_trivial
    # Less one row, as a continuity correction: four wins out of four are still chance.
    beats = trivial.change - 1 / trivial.rows > trivial.margin(_TRIVIAL_LEVEL)
    (verdict.merits if beats else verdict.faults).append(
        f"Its {evidence.metric} of {trivial.score:.1%} {'beats' if beats else 'does not beat'} "
        f"{evidence.trivial_model} ({trivial.reference:.1%}) beyond noise on {trivial.rows:,} test rows."
    )
    if evidence.against_live:
        _compare(evidence.against_live, evidence, verdict)

    if taught := evidence.against_teacher:
        close = -taught.change <= settings.max_teacher_loss
        (verdict.merits if close else verdict.faults).append(
            f"It is {'at most' if close else 'more than'} {100 * settings.max_teacher_loss:g} points behind "
            f"its teacher ({taught})."
        )
    if evidence.latency_ms and settings.max_latency_ms:
        quick = evidence.latency_ms <= settings.max_latency_ms
        (verdict.merits if quick else verdict.faults).append(
            f"It answers one text in {evidence.latency_ms:.1f} ms, {'within' if quick else 'over'} "
            f"the limit of {settings.max_latency_ms:g} ms."
        )

    if evidence.target_precision:
        _check_abstention(evidence.answered, evidence.target_precision, trivial.rows, verdict)

    for name, floor in settings.floors.items():
        if name not in evidence.metrics:
            verdict.faults.append(f"There is a floor for {name}, a figure that this data does not have.")
        elif evidence.metrics[name] < floor:
            verdict.faults.append(
                f"Its {name} of {evidence.metrics[name]:.1%} is under the floor of {floor:.1%}."
            )

    for (kind, value), paired in evidence.slices.items():
        where = f"On {kind} {value!r} ({paired.rows:,} rows)"
        if evidence.against_live and paired.change < -paired.margin(_SLICES_LEVEL / len(evidence.slices)):
            verdict.faults.append(f"{where} it is worse than the live model ({paired}).")
        least = settings.class_floor if kind == CLASS else settings.slice_floor
        # A slice of three rows is often under a floor by chance, so its whole interval must be.
        if least is not None and paired.interval()[1] < least:
            verdict.faults.append(
                f"{where} its {evidence.metric} of {paired.score:.1%} is under the floor of {least:.1%}."
            )
    return verdict


def _compare(paired: Paired, evidence: Evidence, verdict: Verdict) -> None:
    verdict.shortfall = max(evidence.shortfall - paired.change, 0.0)
    if paired.change < -paired.margin(_OVERALL_LEVEL):
        verdict.faults.append(f"It is worse than the live model ({paired}).")
    elif paired.change < 0 and verdict.shortfall > paired.margin(_SHORTFALL_LEVEL):
        verdict.faults.append(
            f"It is a little worse than the live model ({paired}), and with earlier small losses it would be "
            f"{100 * verdict.shortfall:.1f} points below the best version."
        )
    elif paired.change > paired.margin(_BETTER_LEVEL):
        verdict.merits.append(f"It is better than the live model ({paired}).")
    elif evidence.live_record and _has_slumped(paired, *evidence.live_record):
        # Bad labels spoil the test rows too, and then a spoilt model ties with a good one.
        verdict.faults.append(
            f"It is no better than the live model ({paired}), and both are far below the "
            f"{evidence.live_record[1]:.1%} that the live model scored on its own test rows. "
            "The new labels may be wrong."
        )
    else:
        verdict.merits.append(f"It is within noise of the live model ({paired}).")


def _check_abstention(answered: Paired | None, target: float, rows: int, verdict: Verdict) -> None:
    if not answered:
        verdict.faults.append(
            f"It would abstain on every test row: the validation split shows no score that is surely right "
            f"{100 * target:g}% of the time. Lower target_precision, or give more validation rows."
        )
        return
    low, high = answered.interval()
    (verdict.merits if high >= target else verdict.faults).append(
        f"It answers {answered.rows / rows:.1%} of the test rows with a precision of {answered.score:.1%} "
        f"({low:.1%} to {high:.1%}), which {'holds' if high >= target else 'misses'} "
        f"the target of {100 * target:g}%."
    )


def _has_slumped(now: Paired, rows: int, score: float) -> bool:
    """A test of two proportions, since the rows differ."""
    pooled = (now.rows * now.score + rows * score) / (now.rows + rows)
    noise = math.sqrt(pooled * (1 - pooled) * (1 / now.rows + 1 / rows))
    return score - now.score > max(_SLUMP, NormalDist().inv_cdf(1 - _SLUMP_LEVEL) * noise)
