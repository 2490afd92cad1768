"""One class for each text, or for each pair of texts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import scipy.special
import tensorflow as tf

from models.served import Results
from models.tasks.base import Figures, Predictions, Rows, rounded
from models.tasks.calibration import calibrate
from models.tasks.pooled import PooledTask
from preprocessing.classes import label_key
from preprocessing.errors import InputError
from preprocessing.features import LABEL
from preprocessing.labels.plain import OneClass
from preprocessing.reading.rows import listed

_CALIBRATION_BINS = 15


class Classification(PooledTask):
    labelling = OneClass()
    problem_type = "single_label_classification"
    headline = "accuracy"
    trivial_model = "the majority class"
    settings: ClassVar = (*PooledTask.settings, "class_weights")

    def __init__(self, label_counts: Mapping[str, int], options: Mapping[str, Any] | None = None) -> None:
        super().__init__(label_counts, options)
        self.learns_quickly = "pairs" not in self.options
        given = self.options.get("class_weights") or {}
        if given == "balanced":
            given = {name: 1 / count for name, count in label_counts.items()}
        known = set(map(label_key, self.labels))
        if unknown := [name for name in given if label_key(name) not in known]:
            raise InputError(
                f"class_weights: there is no class {unknown[0]!r}. There are {listed(self.labels)}."
            )
        self._weights = {label_key(name): weight for name, weight in given.items()}
        self._class_weights = self.row_weights({LABEL: self.labels}).astype(np.float32)

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        index = {label: position for position, label in enumerate(self.labels)}
        return np.array([index[label] for label in labels], np.int32)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(targets, outputs)

    def weights(self, targets: np.ndarray) -> np.ndarray:
        return self._class_weights[targets]

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Figures:
        accuracy = float(np.mean(outputs.argmax(axis=1) == targets))
        return calibrate(outputs, targets, self.weights(targets)) | {"accuracy": accuracy}

    def collapse(self, outputs: np.ndarray, targets: np.ndarray) -> str | None:
        # On lopsided data a sound model may also name one class only, but its probabilities still inform.
        chosen = np.unique(outputs.argmax(axis=1))
        shares = np.bincount(targets, self.weights(targets))
        ignorance = scipy.special.entr(shares / shares.sum()).sum()
        if len(chosen) > 1 or not ignorance or self.validate(outputs, targets)["loss"] < 0.97 * ignorance:
            return None
        return f"it predicts {self.labels[chosen[0]]!r} for every text"

    def decode(self, outputs: tf.Tensor, validation: Mapping[str, Any]) -> Results:
        probabilities = tf.nn.softmax(outputs / validation["temperature"])
        labels = tf.constant(self.labels)
        return {
            "label": tf.gather(labels, tf.argmax(probabilities, axis=1)),
            "score": tf.reduce_max(probabilities, axis=1),
            "labels": tf.tile(labels[None], [tf.shape(outputs)[0], 1]),
            "probabilities": probabilities,
        }

    def answers(self, predictions: Predictions) -> list[dict[str, Any]]:
        probabilities = rounded(predictions["probabilities"])
        return [
            {"label": label, "score": max(row), "probabilities": dict(zip(self.labels, row, strict=True))}
            for label, row in zip(predictions["label"].tolist(), probabilities, strict=True)
        ]

    def columns(self, predictions: Predictions) -> dict[str, list[Any]]:
        return {
            "predicted_label": predictions["label"].tolist(),
            "predicted_score": rounded(predictions["score"]),
        }

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        # An earlier version may have learnt the same class in another letter case.
        pairs = zip(predictions["label"], rows[LABEL], strict=True)
        return np.array([label_key(predicted) == label_key(label) for predicted, label in pairs], float)

    def row_weights(self, rows: Rows) -> np.ndarray:
        return np.array([self._weights.get(label_key(label), 1.0) for label in rows[LABEL]])

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        heaviest = np.argmax(self._class_weights * [self.label_counts[name] for name in self.labels])
        return self.row_scores({"label": np.full(len(rows[LABEL]), self.labels[heaviest], object)}, rows)

    def metrics(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        from sklearn.metrics import f1_score  # a second to import, which `predict` should not pay

        labels, correct, confidence = rows[LABEL], self.row_scores(predictions, rows), predictions["score"]
        truth, predicted = (
            [label_key(label) for label in labels],
            [label_key(name) for name in predictions["label"]],
        )
        bins = np.minimum((confidence * _CALIBRATION_BINS).astype(int), _CALIBRATION_BINS - 1)
        metrics = {
            "accuracy": float(correct.mean()),
            "macro_f1": float(f1_score(truth, predicted, average="macro", zero_division=0)),
            "ece": float(np.abs(np.bincount(bins, correct - confidence)).sum() / len(labels)),
        }
        if len(self.labels) == 2:
            # The class that sorts last is the positive one in 0/1, no/yes, false/true and negative/positive.
            positive = [max(map(label_key, self.labels))]
            metrics["f1"] = float(
                f1_score(truth, predicted, labels=positive, average="macro", zero_division=0)
            )
        return metrics
