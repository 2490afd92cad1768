"""Measures a candidate model to give the gate its evidence, and records the gate's verdict."""

import dataclasses
from collections.abc import Mapping
from typing import Self

import numpy as np

from common.errors import InputError
from evaluation.comparison import Comparison, slice_scores
from evaluation.evaluated_model import EvaluatedModel, PushedModel
from evaluation.gate import Evidence, apply_rules
from evaluation.must_pass import read_must_pass
from evaluation.paired import PairedComparison
from evaluation.settings import GateSettings
from models.tasks import task_for
from preprocessing.labels.base import Rows
from preprocessing.settings import DataSettings
from registry.records import Confusions, Evaluation, GateResult, Manifest, PairedScores, Record

# If the test set has become harder by more than this factor, a drop in the live model's score is ignored.
_MAX_DIFFICULTY_RATIO = 1.1


class Measurements(Record):
    """What the Predict step hands to the Evaluator step, which adds the scores of each slice."""

    evidence: Evidence
    overall: PairedScores
    slices: list[str]  # the names of the features to slice by
    confusions: Confusions
    notes: list[str]

    @classmethod
    def of(cls, comparison: Comparison, evidence: Evidence, slices: list[str]) -> Self:
        overall, confusions, notes = comparison.overall.to_json(), comparison.confusions(), comparison.notes()
        return cls(evidence=evidence, overall=overall, slices=slices, confusions=confusions, notes=notes)

    def apply_gate(
        self,
        slices: Mapping[tuple[str, str], PairedComparison],
        settings: GateSettings,
        notes: list[str],
        live_version: int | None,
    ) -> Evaluation:
        evidence = dataclasses.replace(self.evidence, slices=slices)
        gate = GateResult(
            **apply_rules(evidence, settings).to_json(),
            forced=settings.force,
            notes=notes,
            live_version=live_version,
            reference="live model" if evidence.against_live else evidence.trivial_model,
            overall=self.overall,
            against_live=evidence.on_shared_classes and evidence.on_shared_classes.to_json(),
            slices=slice_scores(slices),
        )
        return Evaluation(
            gate=gate,
            metrics=evidence.metrics,
            positive_class=evidence.positive_class,
            confusions=self.confusions,
        )


def evaluate_candidate(
    candidate: EvaluatedModel, live: PushedModel | None, test_rows: Rows, positive_class: str | None
) -> tuple[Comparison, Evidence]:
    """Returns the candidate's comparison with the live model, and the evidence from the test rows.

    The caller adds the evidence that it obtains elsewhere: slices, latency, the teacher and must-pass rows.
    """
    # A live model with a different task or inputs cannot be compared. Only a forced run gets here with one.
    comparable = live if live and live.has_same_task_and_inputs(candidate.manifest) else None
    comparison = Comparison.of(candidate, comparable, test_rows, positive_class)
    comparison = comparison or Comparison.of(candidate, None, test_rows, positive_class)
    if not comparison:
        raise InputError(
            "Training started from a model that was already trained on every test row, so the result cannot "
            "be evaluated. Give test rows that it has not seen, or leave out --warm-start or change "
            "--encoder."
        )
    task, scores, predictions = comparison.task, comparison.scores, comparison.predictions
    weights = task.metrics.row_weights(comparison.rows)
    weights = weights / weights.mean()
    on_known_classes = comparison.on_known_classes()
    # The live model's old test set had no rows of new classes, so its old score says nothing about them.
    has_old_score = comparison.other and not (on_known_classes and on_known_classes.rows == len(scores))
    answered = scores[~predictions["abstain"]] if "abstain" in predictions else scores[:0]
    return comparison, Evidence(
        metric=task.metrics.primary_metric,
        metrics=comparison.metrics,
        trivial_model=task.metrics.trivial_model,
        against_trivial=PairedComparison.of(scores * weights, comparison.trivial_scores * weights),
        weighted=bool(np.ptp(weights)),
        positive_class=task.metrics.positive_class,
        against_live=comparison.overall if comparison.other else None,
        on_known_classes=on_known_classes,
        shortfall=live.manifest.gate.shortfall if live else 0.0,
        live_record=_score_when_pushed(live.manifest, comparison) if live and has_old_score else None,
        live_saw_every_row=comparison.other is not comparable,
        was_rolled_back=bool(live and candidate.manifest.material in live.manifest.withdrawn.values()),
        target_precision=task.options.get("target_precision"),
        answered=PairedComparison.of(answered, answered) if len(answered) else None,
    )


def compare_with_teacher(comparison: Comparison, teacher: EvaluatedModel) -> PairedComparison:
    teacher_scores = comparison.task.metrics.row_scores(teacher.predict(comparison.rows), comparison.rows)
    return PairedComparison.of(comparison.scores, teacher_scores)


def must_pass_failures(model: EvaluatedModel, path: str, settings: DataSettings) -> list[int]:
    """Returns the line numbers of the must-pass examples that the model gets wrong."""
    task, rows = model.task, read_must_pass(path, settings, model.manifest.task).rows.to_pydict()
    scores = task.metrics.row_scores(model.predict(rows), rows)
    return [
        line for line, score in zip(rows["line"], scores, strict=True) if score < task.metrics.passing_score
    ]


def _score_when_pushed(live: Manifest, comparison: Comparison) -> tuple[int, float] | None:
    """Returns the live version's number of test rows and its score, or None if the test is now harder."""
    old = live.gate.overall
    limit = _MAX_DIFFICULTY_RATIO * task_for(live).metrics.difficulty(old.rows)
    is_comparable = comparison.task.metrics.difficulty(len(comparison.scores)) <= limit
    return (old.rows, old.score) if is_comparable else None
