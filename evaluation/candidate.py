"""Turns the models' predictions into the gate's evidence, and records the gate's verdict."""

from collections.abc import Mapping

import numpy as np

from evaluation.comparison import Comparison, slice_scores
from evaluation.gate import Evidence, apply_rules
from evaluation.model_outputs import ModelOutputs
from evaluation.paired import PairedComparison
from evaluation.settings import GateSettings
from models.inference.decoders import Predictions
from models.tasks import task_for
from models.tasks.base import Task
from preprocessing.labels.base import Rows
from registry.records import CandidateManifest, Evaluation, GateResult, Manifest

# If the test set has become harder by more than this factor, a drop in the live model's score is ignored.
_MAX_DIFFICULTY_RATIO = 1.1


def gather_evidence(
    outputs: ModelOutputs,
    slices: Mapping[tuple[str, str], PairedComparison],
    candidate: CandidateManifest,
    live: Manifest | None,
) -> Evidence:
    comparison = outputs.comparison
    task, scores, rows = comparison.task, comparison.scores, comparison.rows
    weights = task.metrics.row_weights(rows)
    weights = weights / weights.mean()
    on_known_classes = comparison.on_known_classes()
    # The live model's old test set had no rows of new classes, so its old score says nothing about them.
    has_old_score = comparison.other and not (on_known_classes and on_known_classes.rows == len(scores))
    answered = scores[task.metrics.answered_rows(comparison.predictions)]
    teacher_scores = task.metrics.row_scores(outputs.teacher, rows) if outputs.teacher else None
    return Evidence(
        metric=task.metrics.primary_metric,
        metrics=comparison.metrics,
        trivial_model=task.metrics.trivial_model,
        against_trivial=PairedComparison.of(scores * weights, comparison.trivial_scores * weights),
        weighted=bool(np.ptp(weights)),
        positive_class=task.metrics.positive_class,
        against_live=comparison.overall if comparison.other else None,
        on_known_classes=on_known_classes,
        slices=slices,
        shortfall=live.gate.shortfall if live else 0.0,
        live_record=_score_when_pushed(live, comparison) if live and has_old_score else None,
        live_saw_every_row=outputs.live_saw_every_row,
        was_rolled_back=bool(live and candidate.material in live.withdrawn.values()),
        against_teacher=None if teacher_scores is None else PairedComparison.of(scores, teacher_scores),
        latency_ms=outputs.latency_ms,
        target_precision=task.options.get("target_precision"),
        answered=PairedComparison.of(answered, answered) if len(answered) else None,
        must_pass_failures=_failing_lines(task, *outputs.must_pass) if outputs.must_pass else (),
    )


def apply_gate(
    evidence: Evidence,
    comparison: Comparison,
    settings: GateSettings,
    notes: list[str],
    live_version: int | None,
) -> Evaluation:
    gate = GateResult(
        **apply_rules(evidence, settings).to_json(),
        forced=settings.force,
        notes=notes,
        live_version=live_version,
        reference="live model" if evidence.against_live else evidence.trivial_model,
        overall=comparison.overall.to_json(),
        against_live=evidence.on_shared_classes and evidence.on_shared_classes.to_json(),
        slices=slice_scores(evidence.slices),
    )
    confusions, positive_class = comparison.confusions(), evidence.positive_class
    return Evaluation(
        gate=gate, metrics=evidence.metrics, positive_class=positive_class, confusions=confusions
    )


def _failing_lines(task: Task, rows: Rows, predictions: Predictions) -> list[int]:
    failed = task.metrics.row_scores(predictions, rows) < task.metrics.passing_score
    return [rows["line"][row] for row in np.flatnonzero(failed)]


def _score_when_pushed(live: Manifest, comparison: Comparison) -> tuple[int, float] | None:
    """Returns the live version's number of test rows and its score, or None if the test is now harder."""
    old = live.gate.overall
    limit = _MAX_DIFFICULTY_RATIO * task_for(live).metrics.difficulty(old.rows)
    is_comparable = comparison.task.metrics.difficulty(len(comparison.scores)) <= limit
    return (old.rows, old.score) if is_comparable else None
