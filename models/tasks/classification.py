"""One class for each text, or for each pair of texts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import scipy.special
import tensorflow as tf

from models.served import Results
from models.tasks.base import Call, Figures, Predictions, Rows, f1, rounded
from models.tasks.calibration import abstention_threshold, calibrate, calibration_error, precision_curve
from models.tasks.pooled import PooledTask
from preprocessing.classes import label_key
from preprocessing.errors import InputError
from preprocessing.features import LABEL
from preprocessing.labels.plain import OneClass
from preprocessing.reading.rows import listed

_CURVE_POINTS = 200


class Classification(PooledTask):
    labelling = OneClass()
    problem_type = "single_label_classification"
    headline = "accuracy"
    trivial_model = "the majority class"
    keeps_lowest_layers = True
    settings: ClassVar = (*PooledTask.settings, "class_weights", "target_precision")

    def __init__(self, label_counts: Mapping[str, int], options: Mapping[str, Any] | None = None) -> None:
        super().__init__(label_counts, options)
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

    def settle(self, outputs: np.ndarray, targets: np.ndarray, figures: Figures) -> Figures:
        if not (target := self.options.get("target_precision")):
            return {}
        scores = self.predictions(outputs, figures)["score"]
        return {"abstain_below": abstention_threshold(scores, outputs.argmax(1) == targets, target)}

    def decode(self, outputs: tf.Tensor, validation: Mapping[str, Any]) -> Results:
        probabilities = tf.nn.softmax(outputs / validation["temperature"])
        labels, score = tf.constant(self.labels), tf.reduce_max(probabilities, axis=1)
        return {
            "label": tf.gather(labels, tf.argmax(probabilities, axis=1)),
            "score": score,
            "labels": tf.tile(labels[None], [tf.shape(outputs)[0], 1]),
            "probabilities": probabilities,
            **({"abstain": score < validation["abstain_below"]} if "abstain_below" in validation else {}),
        }

    def answers(self, predictions: Predictions) -> list[dict[str, Any]]:
        fields = self._fields(predictions)
        fields["probabilities"] = [
            dict(zip(self.labels, row, strict=True)) for row in rounded(predictions["probabilities"])
        ]
        return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]

    def columns(self, predictions: Predictions) -> dict[str, list[Any]]:
        return {f"predicted_{name}": values for name, values in self._fields(predictions).items()}

    def _fields(self, predictions: Predictions) -> dict[str, list[Any]]:
        fields = {
            name: predictions[name].tolist() for name in ("label", "score", "abstain") if name in predictions
        }
        return fields | {"score": rounded(predictions["score"])}

    def support(self, predictions: Predictions) -> np.ndarray:
        """Log odds, since a probability near 1 hardly moves."""
        chances = np.maximum(predictions["probabilities"].astype(float), 1e-30)
        own = chances[0].argmax()
        return np.log(chances[:, own] / np.delete(chances, own, 1).sum(1))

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
        right, count = self.row_scores(predictions, rows), len(rows[LABEL])
        keys, codes = np.unique([*map(label_key, (*predictions["label"], *rows[LABEL]))], return_inverse=True)
        sides = ((codes[:count], right), (codes[:count], None), (codes[count:], None))
        by_class = f1(*(np.bincount(own, weights, len(keys)) for own, weights in sides))
        metrics = {
            "accuracy": float(right.mean()),
            "macro_f1": float(by_class.mean()),
            "ece": calibration_error(predictions["score"], right),
        }
        if len(self.labels) == 2:
            # The class that sorts last is the positive one in 0/1, no/yes, false/true and negative/positive.
            metrics["f1"] = float(by_class[keys == max(map(label_key, self.labels))].sum())
        if "abstain" in predictions:
            answered = ~predictions["abstain"]
            metrics["coverage"] = float(answered.mean())
            metrics["precision"] = float(right[answered].sum() / max(answered.sum(), 1))
        return metrics

    def said(self, predictions: Predictions, rows: Rows) -> list[str]:
        return predictions["label"].tolist()

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return predictions["score"]

    def calls(self, predictions: Predictions, rows: Rows) -> list[Call]:
        return list(map(Call, rows[LABEL], predictions["label"], predictions["score"].tolist()))

    def views(self, predictions: Predictions, rows: Rows) -> dict[str, Any]:
        _, answered, precision = precision_curve(predictions["score"], self.row_scores(predictions, rows))
        shown = np.unique(np.linspace(0, len(answered) - 1, _CURVE_POINTS).astype(int))
        return {"coverage": rounded(np.column_stack([answered / answered[-1], precision])[shown])}
