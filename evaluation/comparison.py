"""Scores a model on labelled rows, together with a second model to compare it with."""

import collections
import functools
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from evaluation.evaluated_model import EvaluatedModel
from evaluation.gate import CLASS
from evaluation.paired import PairedComparison
from models.inference.decoders import Predictions
from models.tasks.base import Task
from preprocessing.datasets.near_copies import distinct_rows
from preprocessing.features import LABEL, NEAR_COPY_KEY, SLICE_PREFIX, TEXT_COLUMNS
from preprocessing.label_names import label_key
from preprocessing.labels.base import Rows, take_rows
from registry.records import Confusions, SliceScores

_LENGTH_EDGES = (50, 200, 1000)
_LENGTH_NAMES = (
    "under 50 characters",
    "50 to 199 characters",
    "200 to 999 characters",
    "1,000 characters or more",
)


class OtherModel(NamedTuple):
    predictions: Predictions
    class_keys: list[str]  # the `label_key` of each class that the model knows


@dataclass(frozen=True)
class Comparison:
    """The predictions of a model, and optionally of another model, on the same rows."""

    task: Task
    rows: Rows  # only the rows that neither model was trained on, without duplicates
    predictions: Predictions
    other: OtherModel | None
    # The numbers of rows that were left out.
    rows_seen_in_training: int
    duplicate_rows: int

    @classmethod
    def of(
        cls, model: EvaluatedModel, other: EvaluatedModel | None, rows: Rows, positive_class: str | None
    ) -> Self | None:
        """Runs both models. Returns None if every row was in the training data of one or the other."""
        task = model.task.with_positive_class(positive_class)
        seen = model.has_seen(rows) | (other.has_seen(rows) if other else False)
        if seen.all():
            return None
        unseen = take_rows(rows, np.flatnonzero(~seen))
        label_codes = task.label_reader.label_codes(unseen[LABEL])
        rows = take_rows(unseen, distinct_rows(np.array(unseen[NEAR_COPY_KEY]), label_codes))
        # The live model runs first, because the data gate may have left it loaded.
        other_model = OtherModel(other.predict(rows), sorted(other.class_keys)) if other else None
        duplicates = len(unseen[LABEL]) - len(rows[LABEL])
        return cls(task, rows, model.predict(rows), other_model, int(seen.sum()), duplicates)

    @property
    def other_predictions(self) -> Predictions | None:
        return self.other.predictions if self.other else None

    @functools.cached_property
    def scores(self) -> np.ndarray:
        return self.task.metrics.row_scores(self.predictions, self.rows)

    @functools.cached_property
    def trivial_scores(self) -> np.ndarray:
        return self.task.metrics.trivial_scores(self.predictions, self.rows)

    @functools.cached_property
    def reference_scores(self) -> np.ndarray:
        """The other model's row scores, or the trivial model's if there is no other model."""
        if self.other_predictions is None:
            return self.trivial_scores
        return self.task.metrics.row_scores(self.other_predictions, self.rows)

    @functools.cached_property
    def metrics(self) -> dict[str, float]:
        return self.task.metrics.compute(self.predictions, self.rows)

    @property
    def overall(self) -> PairedComparison:
        return PairedComparison.of(self.scores, self.reference_scores)

    def on_known_classes(self) -> PairedComparison | None:
        """Returns the comparison on the other model's classes, or None unless this model adds to them.

        The new classes are removed from both the labels and this model's predictions. A single-label row of
        a new class is dropped. A multilabel or tagging row stays with fewer labels: the new class has raised
        the thresholds, and without its rows the comparison would show their cost but not their benefit.
        """
        known = set(self.other.class_keys if self.other else ())
        classes = set(map(label_key, self.task.labels))
        if self.other_predictions is None or classes <= known or classes.isdisjoint(known):
            return None

        def keep_if_known(name: str) -> str | None:
            return name if label_key(name) in known else None

        labels = [self.task.label_reader.rename_label(label, keep_if_known) for label in self.rows[LABEL]]
        kept = np.flatnonzero([label is not None for label in labels])
        if not len(kept):
            return None
        rows = take_rows({**self.rows, LABEL: labels}, kept)
        both = self.task.metrics.with_classes(self.predictions, keep_if_known), self.other_predictions
        scores = (self.task.metrics.row_scores(take_rows(predictions, kept), rows) for predictions in both)
        return PairedComparison.of(*scores)

    def slice_values(self) -> dict[str, list[tuple[str, ...]]]:
        """Returns, for each kind of slice, the slices that each row belongs to."""
        rows, class_names = self.rows, self.task.label_reader.class_names
        lengths = np.sum(
            [[len(text) for text in rows[name]] for name in TEXT_COLUMNS if name in rows], axis=0
        )
        columns = {"text length": np.take(_LENGTH_NAMES, np.digitize(lengths, _LENGTH_EDGES)).tolist()}
        for name in rows:
            if name.startswith(SLICE_PREFIX):
                # The word "column" keeps a user's column named "class" apart from the class slices.
                columns[f"column {name.removeprefix(SLICE_PREFIX)}"] = rows[name]
        classes = [tuple(sorted(set(class_names(label)))) or ("(none)",) for label in rows[LABEL]]
        slices = {CLASS: classes} if self.task.labels else {}
        return slices | {kind: [(value,) for value in values] for kind, values in columns.items()}

    def slices(self) -> dict[tuple[str, str], PairedComparison]:
        """Returns the comparison on each slice. In the pipeline, TFMA computes these instead."""
        members: dict[tuple[str, str], list[int]] = {}
        for kind, column in self.slice_values().items():
            for row, values in enumerate(column):
                for value in values:
                    members.setdefault((kind, value), []).append(row)
        return {
            key: PairedComparison.of(self.scores[indices], self.reference_scores[indices])
            for key, indices in sorted(members.items())
        }

    def confusions(self) -> Confusions:
        records = self.task.metrics.prediction_records(self.predictions, self.rows)
        counts = collections.Counter((record.true, record.predicted) for record in records)
        return [(*pair, count) for pair, count in counts.most_common()]

    def notes(self) -> list[str]:
        """Returns sentences that tell the user which rows were left out."""
        notes = []
        if self.rows_seen_in_training:
            notes.append(
                f"{self.rows_seen_in_training:,} rows are left out of the metrics, because a model was "
                "trained on them or on near copies."
            )
        if self.duplicate_rows:
            notes.append(
                f"The metrics count each text once, which leaves out {self.duplicate_rows:,} duplicates and "
                "near copies."
            )
        return notes


def slice_scores(slices: Mapping[tuple[str, str], PairedComparison]) -> list[SliceScores]:
    return [SliceScores(by=kind, value=value, **paired.to_json()) for (kind, value), paired in slices.items()]
