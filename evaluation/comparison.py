"""Scores a model, and another to compare it with, on the same labelled rows."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from evaluation.gate import CLASS, Evidence
from evaluation.judged_model import JudgedModel
from evaluation.paired import PairedComparison
from models.tasks import task_for
from models.tasks.base import Predictions, Task
from preprocessing.datasets.near_copies import distinct_rows
from preprocessing.features import LABEL, NEAR_COPY_KEY, SLICE_PREFIX, TEXTS
from preprocessing.label_names import label_key
from preprocessing.labels.base import Rows, take
from registry.versions import Manifest

_LENGTH_EDGES = (50, 200, 1000)
_LENGTH_NAMES = (
    "under 50 characters",
    "50 to 199 characters",
    "200 to 999 characters",
    "1,000 characters or more",
)
# The live version's own test score is not compared with once the task has become harder by this factor.
_HARDER = 1.1


@dataclass(frozen=True)
class Comparison:
    task: Task
    # Those that neither model was trained on, with each text once.
    rows: Rows
    predictions: Predictions
    other: JudgedModel | None
    other_predictions: Predictions | None
    rows_seen_in_training: int
    repeated_rows: int

    @classmethod
    def of(
        cls, model: JudgedModel, other: JudgedModel | None, rows: Rows, positive_class: str | None
    ) -> Comparison | None:
        """Returns None if the models, between them, were trained on every row."""
        task = model.task.with_positive_class(positive_class)
        seen = np.any([one.has_seen(rows) for one in (model, other) if one], axis=0)
        if seen.all():
            return None
        unseen = take(rows, np.flatnonzero(~seen))
        rows = take(
            unseen, distinct_rows(np.array(unseen[NEAR_COPY_KEY]), task.label_reader.codes(unseen[LABEL]))
        )
        # The live model comes first, since the data gate may have left it loaded.
        others = other.predict(rows) if other else None
        return cls(
            task,
            rows,
            model.predict(rows),
            other,
            others,
            int(seen.sum()),
            len(unseen[LABEL]) - len(rows[LABEL]),
        )

    @functools.cached_property
    def scores(self) -> np.ndarray:
        return self.task.row_scores(self.predictions, self.rows)

    @functools.cached_property
    def trivial_scores(self) -> np.ndarray:
        return self.task.trivial_scores(self.predictions, self.rows)

    @functools.cached_property
    def reference_scores(self) -> np.ndarray:
        """The other model's, or else the trivial model's."""
        if self.other_predictions is None:
            return self.trivial_scores
        return self.task.row_scores(self.other_predictions, self.rows)

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        return self.task.metrics(self.predictions, self.rows)

    @property
    def overall(self) -> PairedComparison:
        return PairedComparison.of(self.scores, self.reference_scores)

    def on_known_classes(self) -> PairedComparison | None:
        """Returns the comparison with the labels and the model held to the other's classes, if it has more.

        A row of a new class is left out if it must have a class. Otherwise it stays, with fewer labels,
        because the thresholds have risen on its account and only its gain shows why.
        """
        known = self.other.class_keys if self.other else set()
        own = set(map(label_key, self.task.labels))
        if self.other_predictions is None or own <= known or own.isdisjoint(known):
            return None

        def if_known(name: str) -> str | None:
            return name if label_key(name) in known else None

        labels = [self.task.label_reader.renamed(label, if_known) for label in self.rows[LABEL]]
        kept = np.flatnonzero([label is not None for label in labels])
        if not len(kept):
            return None
        rows = take({**self.rows, LABEL: labels}, kept)
        both = self.task.with_classes(self.predictions, if_known), self.other_predictions
        return PairedComparison.of(*(self.task.row_scores(take(one, kept), rows) for one in both))

    def slice_values(self) -> dict[str, list[tuple[str, ...]]]:
        """Returns, for each way of slicing, the slices that each row is in."""
        rows = self.rows
        characters = np.sum([[len(text) for text in rows[name]] for name in TEXTS if name in rows], axis=0)
        single = {"text length": np.take(_LENGTH_NAMES, np.digitize(characters, _LENGTH_EDGES)).tolist()}
        # Marked, so that a column called "class" is not taken for the classes.
        single |= {
            f"column {name.removeprefix(SLICE_PREFIX)}": rows[name]
            for name in rows
            if name.startswith(SLICE_PREFIX)
        }
        classes = [
            tuple(sorted(set(self.task.label_reader.names(label)))) or ("(none)",) for label in rows[LABEL]
        ]
        return ({CLASS: classes} if self.task.labels else {}) | {
            kind: [(value,) for value in values] for kind, values in single.items()
        }

    def slices(self) -> dict[tuple[str, str], PairedComparison]:
        """Returns what TFMA gives in the pipeline, for callers that run none."""
        members: dict[tuple[str, str], list[int]] = {}
        for kind, column in self.slice_values().items():
            for row, values in enumerate(column):
                for value in values:
                    members.setdefault((kind, value), []).append(row)
        return {
            key: PairedComparison.of(self.scores[own], self.reference_scores[own])
            for key, own in sorted(members.items())
        }

    def evidence(self, manifest: Manifest, live: Manifest | None) -> Evidence:
        """Returns what these rows and the two manifests show. The caller adds the slices and the rest."""
        weights = self.task.row_weights(self.rows)
        weights = weights / weights.mean()
        on_known_classes = self.on_known_classes()
        # The live model's own test had no rows of new classes, so its score there is no guide to those.
        has_record = self.other and not (on_known_classes and on_known_classes.rows == len(self.scores))
        answered = (
            self.scores[~self.predictions["abstain"]] if "abstain" in self.predictions else self.scores[:0]
        )
        return Evidence(
            metric=self.task.primary_metric,
            metrics=self.metrics,
            trivial_model=self.task.trivial_model,
            against_trivial=PairedComparison.of(self.scores * weights, self.trivial_scores * weights),
            weighted=bool(np.ptp(weights)),
            positive_class=self.task.positive_class,
            against_live=self.overall if self.other else None,
            on_known_classes=on_known_classes,
            shortfall=live["gate"]["shortfall"] if live else 0.0,
            live_record=self._live_record(live) if live and has_record else None,
            was_rolled_back=bool(live and manifest["material"] in live["withdrawn"].values()),
            target_precision=self.task.options.get("target_precision"),
            answered=PairedComparison.of(answered, answered) if len(answered) else None,
        )

    def notes(self) -> list[str]:
        notes = []
        if self.rows_seen_in_training:
            notes.append(
                f"{self.rows_seen_in_training:,} rows are left out of the figures, because a model was "
                "trained on them or on near copies."
            )
        if self.repeated_rows:
            notes.append(
                f"The figures count each text once, which leaves out {self.repeated_rows:,} repeats and near "
                "copies."
            )
        return notes

    def _live_record(self, live: Manifest) -> tuple[int, float] | None:
        then = live["gate"]["overall"]
        comparable = self.task.difficulty(len(self.scores)) <= _HARDER * task_for(live).difficulty(
            then["rows"]
        )
        return (then["rows"], then["score"]) if comparable else None


def slice_metrics(slices: Mapping[tuple[str, str], PairedComparison]) -> Sequence[dict[str, Any]]:
    return [{"by": kind, "value": value, **paired.figures()} for (kind, value), paired in slices.items()]
