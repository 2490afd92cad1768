"""Any number of labels for each text, each with its own threshold."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from models.tasks.base import Metrics, PredictionRecord, Predictions, Rows, balance_empty_rows, f1, rounded
from models.tasks.calibration import binary_temperature
from models.tasks.label_noise import Likelihoods
from models.tasks.pooled import PooledTask
from models.tasks.serving_graph import Results
from preprocessing.features import LABEL
from preprocessing.label_names import label_key
from preprocessing.labels.base import Rename
from preprocessing.labels.by_task import label_reader_for

_CUTS = np.linspace(-3.5, 3, 27)  # as logits
# An output near a cut counts as partly on each side, so that no threshold hangs on one row.
_SOFTNESS = 0.3
# A label with fewer validation rows than this takes the threshold that suits all labels together.
_FEWEST_ROWS = 5
_MOST_LABEL_SETS = 200


class Multilabel(PooledTask):
    label_reader = label_reader_for("multilabel")
    problem_type = "multi_label_classification"
    primary_metric = "row_f1"
    trivial_model = "the best constant answer"
    keeps_lowest_layers = True

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        return self._matrix(map(self.label_reader.names, labels), self.labels)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(
            tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(targets, tf.float32), outputs), 1
        )

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        chosen = (scipy.special.expit((outputs - cut) / _SOFTNESS) for cut in _CUTS)
        hits, predicted = np.stack([[(one * targets).sum(0), one.sum(0)] for one in chosen], axis=1)
        true = targets.sum(0)
        shared = (
            f1(hits.sum(1), predicted.sum(1), true.sum()).argmax() if true.any() else _CUTS.searchsorted(0)
        )
        cuts = _CUTS[np.where(true >= _FEWEST_ROWS, f1(hits, predicted, true).argmax(0), shared)]
        temperature = binary_temperature(
            lambda temperature: (
                scipy.special.log_expit(outputs / temperature),
                scipy.special.log_expit(-outputs / temperature),
            ),
            targets,
        )
        return {
            "temperature": temperature,
            "loss": float(np.mean(self.losses(outputs.astype(np.float32), targets))),
            **_figures(outputs >= cuts, targets),
            # Not rounded: under a low temperature the lowest cuts would become 0, and select every text.
            "thresholds": scipy.special.expit(cuts / temperature).tolist(),
        }

    def label_likelihoods(self, outputs: np.ndarray, targets: np.ndarray) -> Likelihoods:
        """Labels are not independent, so a row's set competes with the sets that other rows commonly have."""
        sets, own, counts = np.unique(targets, axis=0, return_inverse=True, return_counts=True)
        common, own = np.argsort(-counts)[:_MOST_LABEL_SETS], own.ravel()
        logits = outputs.astype(float)
        rivals = np.where(own[:, None] == common, -np.inf, logits @ sets[common].T)
        logits = np.column_stack([(logits * targets).sum(1), rivals])

        def likelihoods(temperature: float) -> tuple[np.ndarray, np.ndarray]:
            right = scipy.special.softmax(logits / temperature, axis=1)[:, 0]
            return right, (1 - right) * counts[own] / len(own)

        return likelihoods

    def decode(self, outputs: tf.Tensor, validation: Mapping[str, Any]) -> Results:
        probabilities = tf.sigmoid(outputs * self.scaling(validation)[0])
        labels, thresholds = (
            tf.tile(tf.constant([values]), [tf.shape(outputs)[0], 1])
            for values in (self.labels, validation["thresholds"])
        )
        return {
            "labels": labels,
            "probabilities": probabilities,
            "thresholds": thresholds,
            "selected": probabilities >= thresholds,
        }

    def answers(self, predictions: Predictions) -> list[dict[str, Any]]:
        return [
            {"labels": chosen, "probabilities": dict(zip(self.labels, row, strict=True))}
            for chosen, row in zip(_chosen(predictions), rounded(predictions["probabilities"]), strict=True)
        ]

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return _row_f1(*self._both(_chosen(predictions), rows))

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        counts = collections.Counter(name for label in rows[LABEL] for name in self.label_reader.names(label))
        commonest = [name for name, _ in counts.most_common()]
        constants = (_row_f1(*self._both([commonest[:count]] * len(rows[LABEL]), rows)) for count in range(4))
        return max(constants, key=self.row_weights(rows).dot)

    def with_classes(self, predictions: Predictions, rename: Rename) -> Predictions:
        names = np.array([rename(name) or "" for name in predictions["labels"][0]], object)
        selected = predictions["selected"] & (names != "")
        return {**predictions, "labels": np.broadcast_to(names, selected.shape), "selected": selected}

    def row_weights(self, rows: Rows) -> np.ndarray:
        return balance_empty_rows(np.array([not self.label_reader.names(label) for label in rows[LABEL]]))

    def metric_names(self) -> list[str]:
        return ["macro_f1", "micro_f1", "row_f1"]

    def metrics(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        return _figures(*self._both(_chosen(predictions), rows))

    def support(self, predictions: Predictions) -> np.ndarray:
        """The log odds of the chosen labels together, or of the likeliest if none is chosen."""
        chances = predictions["probabilities"].astype(float)
        chosen = predictions["selected"][0] if predictions["selected"][0].any() else [chances[0].argmax()]
        return scipy.special.logit(np.clip(chances[:, chosen], 1e-30, 1 - 1e-7)).sum(1)

    def format_prediction(self, predictions: Predictions, rows: Rows) -> list[str]:
        return [" | ".join(sorted(chosen)) for chosen in _chosen(predictions)]

    def format_label(self, rows: Rows) -> list[str]:
        return [" | ".join(sorted(self.label_reader.names(label))) for label in rows[LABEL]]

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        true = self._matrix(map(self.label_reader.names, rows[LABEL]), predictions["labels"][0])
        return (np.abs(predictions["probabilities"] - true) * (predictions["selected"] != true)).max(1)

    def prediction_records(self, predictions: Predictions, rows: Rows) -> list[PredictionRecord]:
        """A wrong label and a missed one in the same row make one confusion."""
        calls = []
        for names, chosen, chances, label in zip(
            *(predictions[name] for name in ("labels", "selected", "probabilities")), rows[LABEL], strict=True
        ):
            missed = {label_key(name): name for name in self.label_reader.names(label)}
            found, wrong = set(), []
            for column in sorted(np.flatnonzero(chosen), key=lambda column: -chances[column]):
                key, answer = label_key(names[column]), (names[column], float(chances[column]))
                if key in missed:
                    calls.append(PredictionRecord(missed.pop(key), *answer))
                elif key not in found:
                    wrong.append(answer)
                found.add(key)
            pairs = itertools.zip_longest(missed.values(), wrong)
            calls += [PredictionRecord(true, *(answer or (None, 0.0))) for true, answer in pairs]
        return calls

    def _both(self, chosen: Sequence[Sequence[str]], rows: Rows) -> tuple[np.ndarray, np.ndarray]:
        true = [self.label_reader.names(label) for label in rows[LABEL]]
        names = sorted({label_key(name) for row in (*chosen, *true) for name in row})
        return self._matrix(chosen, names), self._matrix(true, names)

    @staticmethod
    def _matrix(rows: Iterable[Sequence[str]], names: Sequence[str]) -> np.ndarray:
        index, listed = {label_key(name): number for number, name in enumerate(names)}, list(rows)
        matrix = np.zeros((len(listed), len(names)), bool)
        for row, own in enumerate(listed):
            matrix[row, [index[key] for key in map(label_key, own) if key in index]] = True
        return matrix


def _chosen(predictions: Predictions) -> list[list[str]]:
    """Each row's labels, the likeliest first."""
    rows = zip(*(predictions[name] for name in ("labels", "selected", "probabilities")), strict=True)
    return [labels[selected][np.argsort(-chances[selected])].tolist() for labels, selected, chances in rows]


def _row_f1(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    return f1((predicted & true).sum(1), predicted.sum(1), true.sum(1))


def _figures(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    counts = np.array([(predicted & true).sum(0), predicted.sum(0), true.sum(0)])
    present = counts[:, counts.any(0)]
    return {
        "macro_f1": float(f1(*present).mean()) if present.size else 1.0,
        "micro_f1": float(f1(*counts.sum(1))),
        "row_f1": float(_row_f1(predicted, true).mean()),
    }
