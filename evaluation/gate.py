"""The rules that decide whether a candidate may go live. docs/gate.md explains them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple

from evaluation.metric_names import describe_metric
from evaluation.paired import PairedComparison
from evaluation.settings import GateSettings
from preprocessing.reading.rows import listed

# The probability that each test fires on noise alone. All classes and slices share theirs.
_TRIVIAL_LEVEL = 0.05
_OVERALL_LEVEL = 0.06
# With new classes, the test on the old ones comes on top of that on all rows.
_KNOWN_CLASSES_LEVEL = 0.01
_BETTER_LEVEL = 0.025
_SLICES_LEVEL = 0.01
# The best of many equal versions is a lucky one, so falling short of it must be far beyond noise.
_SHORTFALL_LEVEL = 0.001
# The live version's fall from its own test score counts when it is this large and this far beyond noise.
_FALL, _FALL_LEVEL = 0.05, 0.001
# New classes take some rows from the old ones that resemble them, so a slice may then lose this much.
_LOSS_TO_NEW_CLASSES = 0.25
CLASS = "class"
_SEE_BROKEN_ROWS = (
    "Check the labels and the changed settings; the report lists the rows that it now gets wrong."
)


@dataclass(frozen=True)
class Evidence:
    """What is known of a candidate. Every figure is of the same test rows, with each text counted once."""

    metric: str
    metrics: Mapping[str, float]
    trivial_model: str
    against_trivial: PairedComparison
    # Whether `against_trivial` weights the rows, and so has other scores than `metrics`.
    weighted: bool = False
    positive_class: str | None = None
    against_live: PairedComparison | None = None
    # Set if there are new classes: only the rows and the answers that the live model has too.
    on_known_classes: PairedComparison | None = None
    # By the way of slicing, such as CLASS, and the value. Paired with the live model if there is one.
    slices: Mapping[tuple[str, str], PairedComparison] = field(default_factory=dict)
    # How far the live version lies below the best one before it.
    shortfall: float = 0.0
    # The rows and the score of the live version's own test, when it was pushed.
    live_record: tuple[int, float] | None = None
    live_saw_every_row: bool = False
    was_rolled_back: bool = False
    against_teacher: PairedComparison | None = None
    latency_ms: float | None = None
    target_precision: float | None = None
    # The rows on which it does not abstain, if there are any.
    answered: PairedComparison | None = None
    must_pass_failures: Sequence[int] = ()

    @property
    def like_for_like(self) -> PairedComparison | None:
        """The comparison with the live model in which wins on new classes cannot hide losses on old ones."""
        return self.on_known_classes or self.against_live


class Result(NamedTuple):
    message: str
    # What to do about it, if the rule has failed.
    remedy: str | None = None


@dataclass
class Verdict:
    faults: list[str]
    merits: list[str]
    shortfall: float


type Rule = Callable[[Evidence, GateSettings], Iterator[Result]]


def judge(evidence: Evidence, settings: GateSettings) -> Verdict:
    results = [result for rule in RULES for result in rule(evidence, settings)]
    return Verdict(
        faults=[f"{message} {remedy}" for message, remedy in results if remedy],
        merits=[message for message, remedy in results if not remedy],
        shortfall=_shortfall(evidence),
    )


def _beats_trivial_model(evidence: Evidence, settings: GateSettings) -> Iterator[Result]:
    paired = evidence.against_trivial
    beats = paired.change > paired.margin(_TRIVIAL_LEVEL)
    figure = (
        f"with rows weighted: {paired.describe_change()}" if evidence.weighted else f"{paired.reference:.1%}"
    )
    yield Result(
        f"Its {evidence.metric} of {evidence.metrics[evidence.metric]:.1%} "
        f"{'beats' if beats else 'does not beat'} {evidence.trivial_model} ({figure}) beyond noise on "
        f"{paired.rows:,} test rows.",
        None if beats else "Check the labels, add rows, or try another --encoder.",
    )


def _holds_up_against_live_model(evidence: Evidence, settings: GateSettings) -> Iterator[Result]:
    if evidence.live_saw_every_row:
        yield Result(
            "The live model was trained on every test row or a near copy of it, so the two cannot be "
            "compared.",
            "Give --test-data with new rows.",
        )
    overall, paired = evidence.against_live, evidence.like_for_like
    if not (overall and paired):
        return
    subject, figures = "It", str(paired)
    if paired is not overall:
        subject, figures = "Among the classes that both know, it", paired.describe_change()
        if overall.change < -overall.margin(_OVERALL_LEVEL):
            yield Result(
                f"It is worse than the live model ({overall}), since the new classes cost more than they "
                "gain.",
                "Check that they differ from the old ones; label_map can merge them.",
            )
    if paired.change < -paired.margin(_OVERALL_LEVEL if paired is overall else _KNOWN_CLASSES_LEVEL):
        yield Result(f"{subject} is worse than the live model ({figures}).", _SEE_BROKEN_ROWS)
    elif paired.change < 0 and _shortfall(evidence) > paired.margin(_SHORTFALL_LEVEL):
        yield Result(
            f"{subject} is a little worse than the live model ({figures}), and with earlier small losses it "
            f"would be {100 * _shortfall(evidence):.1f} points below the best version.",
            "Look for a slow decline in the labels' quality.",
        )
    elif paired.change > paired.margin(_BETTER_LEVEL):
        yield Result(f"{subject} is better than the live model ({figures}).")
    elif evidence.live_record and (fall := _fall(paired, *evidence.live_record)):
        # Bad labels reach the test rows too, and then a model that learnt them ties with a good one.
        yield Result(
            f"{subject} is no better than the live model ({figures}), which scores {100 * fall:.0f} points "
            "less than on its own test rows. The new labels may be wrong.",
            "Read the suspect labels and the mistakes in the report.",
        )
    else:
        yield Result(f"{subject} is within noise of the live model ({figures}).")


def _is_close_to_teacher(evidence: Evidence, settings: GateSettings) -> Iterator[Result]:
    if paired := evidence.against_teacher:
        close = -paired.change <= settings.max_teacher_loss
        yield Result(
            f"It is {'at most' if close else 'more than'} {100 * settings.max_teacher_loss:g} points behind "
            f"its teacher ({paired}).",
            None if close else "Give it more layers or unlabelled_data, or raise max_teacher_loss.",
        )


def _is_fast_enough(evidence: Evidence, settings: GateSettings) -> Iterator[Result]:
    if evidence.latency_ms and settings.max_latency_ms:
        quick = evidence.latency_ms <= settings.max_latency_ms
        yield Result(
            f"It answers one text in {evidence.latency_ms:.1f} ms, {'within' if quick else 'over'} "
            f"the limit of {settings.max_latency_ms:g} ms.",
            None
            if quick
            else "Train a smaller model with --teacher or fewer layers, or raise max_latency_ms.",
        )


def _reaches_target_precision(evidence: Evidence, settings: GateSettings) -> Iterator[Result]:
    target, answered = evidence.target_precision, evidence.answered
    remedy = "Lower target_precision, or give more validation rows."
    if target and not answered:
        yield Result(
            f"It would abstain on every test row: the validation split shows no score that is surely right "
            f"{100 * target:g}% of the time.",
            remedy,
        )
    elif target and answered:
        low, high = answered.interval()
        yield Result(
            f"It answers {answered.rows / evidence.against_trivial.rows:.1%} of the test rows with a "
            f"precision of {answered.score:.1%} ({low:.1%} to {high:.1%}), which "
            f"{'holds' if high >= target else 'misses'} the target of {100 * target:g}%.",
            None if high >= target else remedy,
        )


def _keeps_floors_and_ceilings(evidence: Evidence, settings: GateSettings) -> Iterator[Result]:
    for name, floor in settings.floors.items():
        if (value := evidence.metrics[name]) < floor:
            yield Result(
                f"Its {describe_metric(name, evidence.positive_class)} of {value:.1%} is under the floor of "
                f"{floor:.1%}.",
                f"Improve the data, try `bertline tune`, or lower floors.{name}.",
            )
    for loss, ceiling in settings.ceilings.items():
        if not (value := evidence.metrics[loss]) <= ceiling:
            yield Result(
                f"Its {loss} of {value:.4g} is over the ceiling of {ceiling:g}.",
                f"Improve the data, try `bertline tune`, or raise ceilings.{loss}.",
            )


def _holds_up_on_each_slice(evidence: Evidence, settings: GateSettings) -> Iterator[Result]:
    allowed = _LOSS_TO_NEW_CLASSES if evidence.on_known_classes else 0
    for (kind, value), paired in evidence.slices.items():
        where = f"On {kind} {value!r} ({paired.rows:,} rows)"
        margin = max(paired.margin(_SLICES_LEVEL / len(evidence.slices)), allowed)
        if evidence.against_live and paired.change < -margin:
            yield Result(f"{where} it is worse than the live model ({paired}).", _SEE_BROKEN_ROWS)
        setting = "class_floor" if kind == CLASS else "slice_floor"
        floor = getattr(settings, setting)
        # A slice of three rows is often under a floor by chance, so its whole interval must be.
        if floor is not None and paired.interval()[1] < floor:
            yield Result(
                f"{where} its {evidence.metric} of {paired.score:.1%} is under the floor of {floor:.1%}.",
                f"Add or correct rows of that kind, or lower {setting}.",
            )


def _passes_must_pass(evidence: Evidence, settings: GateSettings) -> Iterator[Result]:
    if lines := evidence.must_pass_failures:
        yield Result(
            f"It fails the must-pass examples on lines {listed(lines, 50)} of {settings.must_pass}.",
            "Add training rows like them, or correct those lines.",
        )


def _was_not_rolled_back(evidence: Evidence, settings: GateSettings) -> Iterator[Result]:
    if evidence.was_rolled_back:
        yield Result(
            "A model trained on these very rows and settings was rolled back.",
            "Correct the data or the settings.",
        )


RULES: tuple[Rule, ...] = (
    _beats_trivial_model,
    _holds_up_against_live_model,
    _is_close_to_teacher,
    _is_fast_enough,
    _reaches_target_precision,
    _keeps_floors_and_ceilings,
    _holds_up_on_each_slice,
    _passes_must_pass,
    _was_not_rolled_back,
)


def _shortfall(evidence: Evidence) -> float:
    paired = evidence.like_for_like
    return max(evidence.shortfall - paired.change, 0.0) if paired else 0.0


def _fall(now: PairedComparison, rows: int, score: float) -> float:
    """Returns how far the live model has fallen from `score`, or zero if that is small or within noise."""
    pooled = (now.rows * now.reference + rows * score) / (now.rows + rows)
    noise = math.sqrt(pooled * (1 - pooled) * (1 / now.rows + 1 / rows))
    fall = score - now.reference
    return fall if fall > max(_FALL, NormalDist().inv_cdf(1 - _FALL_LEVEL) * noise) else 0.0
