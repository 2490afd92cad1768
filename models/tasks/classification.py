"""One class for each text, or for each pair of texts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import scipy.optimize
import scipy.special
import tensorflow as tf

from models.tasks.base import Predictions, Task
from preprocessing.classes import label_key

_CALIBRATION_BINS = 15
_TEMPERATURES = (0.2, 1000)


class Classification(Task):
    headline = "accuracy"
    trivial_model = "the majority class"

    def __init__(self, label_counts: Mapping[str, int]) -> None:
        super().__init__(label_counts)
        self.labels = sorted(label_counts)

    @property
    def width(self) -> int:
        return len(self.labels)

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        index = {label: position for position, label in enumerate(self.labels)}
        return np.array([index[label] for label in labels], np.int32)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(targets, outputs)

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
        # Log loss varies less than accuracy, and after calibration it does not punish mere over-confidence.
        rows = np.arange(len(targets))
        # One imagined mistake keeps a small, perfect validation set from asking for certainty.
        doubt = 1 / (len(targets) + 2)

        def logs(log_temperature: float) -> np.ndarray:
            return scipy.special.log_softmax(outputs.astype(np.float64) / np.exp(log_temperature), axis=1)

        def doubting_loss(log_temperature: float) -> float:
            values = logs(log_temperature)
            return float(-(1 - doubt) * values[rows, targets].mean() - doubt * values.mean())

        best = scipy.optimize.minimize_scalar(doubting_loss, bounds=np.log(_TEMPERATURES), method="bounded").x
        return {
            "loss": float(-logs(best)[rows, targets].mean()),
            "accuracy": float(np.mean(outputs.argmax(axis=1) == targets)),
            "temperature": float(np.exp(best)),
        }

    def collapse(self, outputs: np.ndarray, targets: np.ndarray) -> str | None:
        # On lopsided data a sound model may also name one class only, but its probabilities still inform.
        chosen = np.unique(outputs.argmax(axis=1))
        shares = np.bincount(targets) / len(targets)
        ignorance = scipy.special.entr(shares).sum()
        if len(chosen) > 1 or not ignorance or self.validate(outputs, targets)["loss"] < 0.97 * ignorance:
            return None
        return f"it predicts {self.labels[chosen[0]]!r} for every text"

    def decode(self, outputs: tf.Tensor, validation: Mapping[str, float]) -> dict[str, tf.Tensor]:
        probabilities = tf.nn.softmax(outputs / validation["temperature"])
        labels = tf.constant(self.labels)
        return {
            "label": tf.gather(labels, tf.argmax(probabilities, axis=1)),
            "score": tf.reduce_max(probabilities, axis=1),
            "labels": tf.tile(labels[None], [tf.shape(outputs)[0], 1]),
            "probabilities": probabilities,
        }

    def answers(self, predictions: Predictions) -> list[dict[str, object]]:
        probabilities = predictions["probabilities"].astype(np.float64).round(6).tolist()
        return [
            {"label": label, "score": max(row), "probabilities": dict(zip(self.labels, row, strict=True))}
            for label, row in zip(predictions["label"].tolist(), probabilities, strict=True)
        ]

    def columns(self, predictions: Predictions) -> dict[str, list[object]]:
        scores = predictions["score"].astype(np.float64).round(6)
        return {"predicted_label": predictions["label"].tolist(), "predicted_score": scores.tolist()}

    def row_scores(self, predictions: Predictions, labels: Sequence[str]) -> np.ndarray:
        # An earlier version may have learnt the same class in another letter case.
        pairs = zip(predictions["label"], labels, strict=True)
        return np.array([label_key(predicted) == label_key(label) for predicted, label in pairs], float)

    def knows(self, labels: Sequence[str]) -> np.ndarray:
        known = set(map(label_key, self.labels))
        return np.array([label_key(label) in known for label in labels])

    def trivial_scores(self, labels: Sequence[str]) -> np.ndarray:
        majority = max(self.labels, key=self.label_counts.__getitem__)
        return self.row_scores({"label": np.full(len(labels), majority, object)}, labels)

    def metrics(self, predictions: Predictions, labels: Sequence[str]) -> dict[str, float]:
        from sklearn.metrics import f1_score  # a second to import, which `predict` should not pay

        correct, confidence = self.row_scores(predictions, labels), predictions["score"]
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
