"""The model gate: the rules that decide whether a candidate model may go live. docs/gate.md explains them.

To add a rule, write a function with the signature `Rule` and list it in `RULES`. If it needs a new
measurement, add a field to `Evidence` and fill it in `evaluation/candidate.py`. Its limit, if the user sets
one, goes in `GateSettings`.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from statistics import NormalDist
from typing import NamedTuple

from evaluation.metric_names import describe_metric
from evaluation.paired import PairedComparison
from evaluation.settings import GateSettings
from preprocessing.reading.rows import format_list
from registry.records import Verdict

# Significance levels: the probability that a one-sided test fires on noise alone.
_TRIVIAL_ALPHA, _WORSE_ALPHA, _BETTER_ALPHA = 0.05, 0.06, 0.025
# With new classes, the old ones get a second test. Its level is low because the false alarms add up.
_KNOWN_CLASSES_ALPHA = 0.01
# This level is divided among all classes and slices (the Bonferroni correction).
_SLICES_ALPHA = 0.01
# The best of many equally good versions was lucky, so a shortfall against it must be far beyond noise.
_SHORTFALL_ALPHA = 0.001
# A drop in the live model's score since it was pushed counts if it is this large and this significant.
_MIN_SCORE_DROP, _SCORE_DROP_ALPHA = 0.05, 0.001
# New classes take some predictions from the old classes that resemble them, so a slice may lose this much.
_MAX_LOSS_TO_NEW_CLASSES = 0.25
# The kind of slice that groups rows by their true class.
CLASS = "class"
_WORSE_REMEDY = "Check the labels and the changed settings; the report lists the rows that it now gets wrong."


@dataclass(frozen=True)
class Evidence:
    """The measurements of a candidate. All scores come from the same test rows, without duplicates."""

    metric: str  # the name of the task's primary metric
    metrics: Mapping[str, float]
    trivial_model: str  # describes the best model that ignores the text, such as "the majority class"
    against_trivial: PairedComparison
    # Whether `against_trivial` weights the rows, in which case its scores differ from `metrics`.
    weighted: bool = False
    positive_class: str | None = None
    against_live: PairedComparison | None = None
    # If there are new classes: the comparison restricted to the classes that the live model knows.
    on_known_classes: PairedComparison | None = None
    # Keyed by the kind of slice and its value. The reference is the live model, or else the trivial one.
    slices: Mapping[tuple[str, str], PairedComparison] = field(default_factory=dict)
    # How far the live version scores below the best version before it.
    shortfall: float = 0.0
    # The number of test rows and the score that the live version had when it was pushed.
    live_record: tuple[int, float] | None = None
    live_saw_every_row: bool = False
    was_rolled_back: bool = False
    against_teacher: PairedComparison | None = None
    latency_ms: float | None = None
    target_precision: float | None = None
    # The candidate's score on the rows where it does not abstain, if there are any.
    answered: PairedComparison | None = None
    must_pass_failures: Sequence[int] = ()  # line numbers in the must-pass file

    @property
    def on_shared_classes(self) -> PairedComparison | None:
        """The comparison with the live model in which wins on new classes cannot hide losses on old ones."""
        return self.on_known_classes or self.against_live


class RuleResult(NamedTuple):
    """A result with a remedy is a failure, and rejects the candidate. One without is a pass."""

    message: str
    remedy: str | None = None


# A rule yields nothing if it does not apply or has nothing to report.
type Rule = Callable[[Evidence, GateSettings], Iterator[RuleResult]]


def apply_rules(evidence: Evidence, settings: GateSettings) -> Verdict:
    results = [result for rule in RULES for result in rule(evidence, settings)]
    return Verdict(
        faults=[f"{message} {remedy}" for message, remedy in results if remedy],
        merits=[message for message, remedy in results if not remedy],
        # By forcing a push, the user accepts this model as the new standard.
        shortfall=0.0 if settings.force else _shortfall(evidence),
    )


def _beats_trivial_model(evidence: Evidence, settings: GateSettings) -> Iterator[RuleResult]:
    paired = evidence.against_trivial
    beats = paired.change > paired.margin(_TRIVIAL_ALPHA)
    detail = (
        f"with rows weighted: {paired.describe_change()}" if evidence.weighted else f"{paired.reference:.1%}"
    )
    yield RuleResult(
        f"Its {evidence.metric} of {evidence.metrics[evidence.metric]:.1%} "
        f"{'beats' if beats else 'does not beat'} {evidence.trivial_model} ({detail}) beyond noise on "
        f"{paired.rows:,} test rows.",
        None if beats else "Check the labels, add rows, or try another --encoder.",
    )


def _is_comparable_with_live_model(evidence: Evidence, settings: GateSettings) -> Iterator[RuleResult]:
    if evidence.live_saw_every_row:
        yield RuleResult(
            "The live model was trained on every test row or a near copy of it, so the two cannot be "
            "compared.",
            "Give --test-data with new rows.",
        )


def _new_classes_do_no_net_harm(evidence: Evidence, settings: GateSettings) -> Iterator[RuleResult]:
    overall = evidence.against_live
    if overall and evidence.on_known_classes and overall.change < -overall.margin(_WORSE_ALPHA):
        yield RuleResult(
            f"It is worse than the live model ({overall}), since the new classes cost more than they gain.",
            "Check that they differ from the old ones; label_map can merge them.",
        )


def _is_no_worse_than_live_model(evidence: Evidence, settings: GateSettings) -> Iterator[RuleResult]:
    if not (evidence.against_live and (paired := evidence.on_shared_classes)):
        return
    subject, detail, alpha = "It", str(paired), _WORSE_ALPHA
    if evidence.on_known_classes:
        subject = "Among the classes that both know, it"
        detail, alpha = paired.describe_change(), _KNOWN_CLASSES_ALPHA
    if paired.change < -paired.margin(alpha):
        yield RuleResult(f"{subject} is worse than the live model ({detail}).", _WORSE_REMEDY)
    elif paired.change < 0 and _shortfall(evidence) > paired.margin(_SHORTFALL_ALPHA):
        yield RuleResult(
            f"{subject} is a little worse than the live model ({detail}), and with earlier small losses it "
            f"would be {100 * _shortfall(evidence):.1f} points below the best version.",
            "Look for a slow decline in the labels' quality.",
        )
    elif paired.change > paired.margin(_BETTER_ALPHA):
        yield RuleResult(f"{subject} is better than the live model ({detail}).")
    elif evidence.live_record and (drop := _live_score_drop(paired, *evidence.live_record)):
        # Label noise reaches the test rows too, and there a model trained on it ties with a good model.
        yield RuleResult(
            f"{subject} is no better than the live model ({detail}), which now scores {100 * drop:.0f} "
            "points less than when it was pushed. The new labels may be wrong.",
            "Read the suspect labels and the mistakes in the report.",
        )
    else:
        yield RuleResult(f"{subject} is within noise of the live model ({detail}).")


def _is_close_to_teacher(evidence: Evidence, settings: GateSettings) -> Iterator[RuleResult]:
    if paired := evidence.against_teacher:
        close = -paired.change <= settings.max_teacher_loss
        yield RuleResult(
            f"It is {'at most' if close else 'more than'} {100 * settings.max_teacher_loss:g} points behind "
            f"its teacher ({paired}).",
            None if close else "Give it more layers or unlabelled_data, or raise max_teacher_loss.",
        )


def _is_fast_enough(evidence: Evidence, settings: GateSettings) -> Iterator[RuleResult]:
    if evidence.latency_ms and settings.max_latency_ms:
        fast = evidence.latency_ms <= settings.max_latency_ms
        remedy = "Train a smaller model with --teacher or fewer layers, or raise max_latency_ms."
        yield RuleResult(
            f"Its latency for one text is {evidence.latency_ms:.1f} ms, {'within' if fast else 'over'} "
            f"the limit of {settings.max_latency_ms:g} ms.",
            None if fast else remedy,
        )


def _reaches_target_precision(evidence: Evidence, settings: GateSettings) -> Iterator[RuleResult]:
    target, answered = evidence.target_precision, evidence.answered
    remedy = "Lower target_precision, or give more validation rows."
    if target and not answered:
        yield RuleResult(
            "It would abstain on every test row: on the validation split, no score threshold reliably gives "
            f"a precision of {100 * target:g}%.",
            remedy,
        )
    elif target and answered:
        low, high = answered.interval()
        yield RuleResult(
            f"It answers {answered.rows / evidence.against_trivial.rows:.1%} of the test rows with a "
            f"precision of {answered.score:.1%} ({low:.1%} to {high:.1%}), which "
            f"{'holds' if high >= target else 'misses'} the target of {100 * target:g}%.",
            None if high >= target else remedy,
        )


def _meets_floors_and_ceilings(evidence: Evidence, settings: GateSettings) -> Iterator[RuleResult]:
    for name, floor in settings.floors.items():
        if (value := evidence.metrics[name]) < floor:
            yield RuleResult(
                f"Its {describe_metric(name, evidence.positive_class)} of {value:.1%} is under the floor of "
                f"{floor:.1%}.",
                f"Improve the data, try `bertline tune`, or lower floors.{name}.",
            )
    for loss, ceiling in settings.ceilings.items():
        if not (value := evidence.metrics[loss]) <= ceiling:  # NaN fails too
            yield RuleResult(
                f"Its {loss} of {value:.4g} is over the ceiling of {ceiling:g}.",
                f"Improve the data, try `bertline tune`, or raise ceilings.{loss}.",
            )


def _is_good_on_every_slice(evidence: Evidence, settings: GateSettings) -> Iterator[RuleResult]:
    allowed_loss = _MAX_LOSS_TO_NEW_CLASSES if evidence.on_known_classes else 0
    for (kind, value), paired in evidence.slices.items():
        where = f"On {kind} {value!r} ({paired.rows:,} rows)"
        margin = max(paired.margin(_SLICES_ALPHA / len(evidence.slices)), allowed_loss)
        if evidence.against_live and paired.change < -margin:
            yield RuleResult(f"{where} it is worse than the live model ({paired}).", _WORSE_REMEDY)
        setting = "class_floor" if kind == CLASS else "slice_floor"
        floor = getattr(settings, setting)
        # A small slice is often under a floor by chance, so it fails only if its whole interval is.
        if floor is not None and paired.interval()[1] < floor:
            yield RuleResult(
                f"{where} its {evidence.metric} of {paired.score:.1%} is under the floor of {floor:.1%}.",
                f"Add or correct rows of that kind, or lower {setting}.",
            )


def _passes_must_pass_examples(evidence: Evidence, settings: GateSettings) -> Iterator[RuleResult]:
    if lines := evidence.must_pass_failures:
        yield RuleResult(
            f"It fails the must-pass examples on lines {format_list(lines, 50)} of {settings.must_pass}.",
            "Add training rows like them, or correct those lines.",
        )


def _was_not_rolled_back(evidence: Evidence, settings: GateSettings) -> Iterator[RuleResult]:
    if evidence.was_rolled_back:
        yield RuleResult(
            "A model trained on these very rows and settings was rolled back.",
            "Correct the data or the settings.",
        )


# Every rule runs, and the messages are reported in this order.
RULES: tuple[Rule, ...] = (
    _beats_trivial_model,
    _is_comparable_with_live_model,
    _new_classes_do_no_net_harm,
    _is_no_worse_than_live_model,
    _is_close_to_teacher,
    _is_fast_enough,
    _reaches_target_precision,
    _meets_floors_and_ceilings,
    _is_good_on_every_slice,
    _passes_must_pass_examples,
    _was_not_rolled_back,
)


def _shortfall(evidence: Evidence) -> float:
    """Returns how far the candidate would score below the best version so far."""
    paired = evidence.on_shared_classes
    return max(evidence.shortfall - paired.change, 0.0) if paired else 0.0


def _live_score_drop(now: PairedComparison, old_rows: int, old_score: float) -> float:
    """Returns the drop in the live model's score, or 0 if it is small or fails a two-proportion z-test."""
    pooled = (now.rows * now.reference + old_rows * old_score) / (now.rows + old_rows)
    standard_error = math.sqrt(pooled * (1 - pooled) * (1 / now.rows + 1 / old_rows))
    drop, z = old_score - now.reference, NormalDist().inv_cdf(1 - _SCORE_DROP_ALPHA)
    return drop if drop > max(_MIN_SCORE_DROP, z * standard_error) else 0.0
