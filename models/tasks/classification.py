"""One class for each text, or for each pair of texts."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import scipy.special
import tensorflow as tf

from common.errors import InputError
from models.tasks.base import Metrics, PredictionRecord, Predictions, Rows, f1, rounded
from models.tasks.calibration import abstention_threshold, calibrate, calibration_error, precision_curve
from models.tasks.label_noise import Likelihoods
from models.tasks.pooled import PooledTask
from models.tasks.serving_graph import Results
from preprocessing.features import LABEL
from preprocessing.label_names import label_key
from preprocessing.labels.base import Rename
from preprocessing.labels.by_task import label_reader_for
from preprocessing.reading.rows import listed

_CURVE_POINTS = 200
_POSITIVE_METRICS = ("f1", "positive_precision", "positive_recall")
_ABSTENTION_METRICS = ("coverage", "precision")


class Classification(PooledTask):
    label_reader = label_reader_for("classification")
    problem_type = "single_label_classification"
    primary_metric = "accuracy"
    trivial_model = "the majority class"
    keeps_lowest_layers = True
    settings: ClassVar = (*PooledTask.settings, "class_weights", "target_precision")

    def __init__(self, label_counts: Mapping[str, int], options: Mapping[str, Any] | None = None) -> None:
        super().__init__(label_counts, options)
        self._spellings = {label_key(name): name for name in self.labels}
        given = self.options.get("class_weights") or {}
        if given == "balanced":
            given = {name: 1 / count for name, count in label_counts.items()}
        self._weights = {
            label_key(self._class(name, "class_weights")): weight for name, weight in given.items()
        }
        if name := self.options.get("positive_class"):
            self.positive_class = self._class(name, "positive_class")
        elif len(self.labels) == 2:
            # Of two equally large classes, the one that sorts last is the positive one in 0/1 and no/yes.
            self.positive_class = min(sorted(self.labels, key=label_key)[::-1], key=label_counts.__getitem__)
        self._class_weights = self.row_weights({LABEL: self.labels}).astype(np.float32)

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        index = {label: position for position, label in enumerate(self.labels)}
        return np.array([index[label] for label in labels], np.int32)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(targets, outputs)

    def weights(self, targets: np.ndarray) -> np.ndarray:
        return self._class_weights[targets]

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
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

    def label_likelihoods(self, outputs: np.ndarray, targets: np.ndarray) -> Likelihoods:
        # Class weights shift the logits towards the heavier classes.
        logits = outputs - np.log(self._class_weights)
        shares = np.bincount(targets)[targets] / len(targets)

        def likelihoods(temperature: float) -> tuple[np.ndarray, np.ndarray]:
            losses = self.losses((logits / temperature).astype(np.float32), targets)
            return np.exp(-losses.numpy().astype(float)), shares

        return likelihoods

    def fit_thresholds(self, outputs: np.ndarray, targets: np.ndarray, figures: Metrics) -> Metrics:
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
        totals: dict[str, float] = collections.defaultdict(float)
        for label, weight in zip(rows[LABEL], self.row_weights(rows), strict=True):
            totals[label_key(label)] += weight
        best = max(totals, key=totals.__getitem__)
        return np.array([label_key(label) == best for label in rows[LABEL]], float)

    def with_classes(self, predictions: Predictions, rename: Rename) -> Predictions:
        names = [rename(name) for name in predictions["labels"][0]]
        kept = list({label_key(name): name for name in names if name}.values())
        if not kept:
            return predictions
        columns = {label_key(name): column for column, name in enumerate(kept)}
        merged = np.zeros((len(predictions["label"]), len(kept)))
        for name, values in zip(names, predictions["probabilities"].T, strict=True):
            if name:
                merged[:, columns[label_key(name)]] += values
        merged /= np.maximum(merged.sum(axis=1, keepdims=True), 1e-30)
        labels = np.array(kept, object)
        return {
            **predictions,
            "label": labels[merged.argmax(axis=1)],
            "score": merged.max(axis=1),
            "labels": np.broadcast_to(labels, merged.shape),
            "probabilities": merged,
        }

    def with_positive_class(self, name: str | None) -> Classification:
        return Classification(self.label_counts, self.options | {"positive_class": name})

    def metric_names(self) -> list[str]:
        return [
            *("accuracy", "macro_f1", "ece"),
            *(_POSITIVE_METRICS if self.positive_class else ()),
            *(_ABSTENTION_METRICS if self.options.get("target_precision") else ()),
        ]

    def how_to_get_metric(self, name: str) -> str:
        if name in _POSITIVE_METRICS:
            return f" With more than two classes, {name} needs positive_class."
        return f" {name} needs target_precision." if name in _ABSTENTION_METRICS else ""

    def metrics(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        right, count = self.row_scores(predictions, rows), len(rows[LABEL])
        keys, codes = np.unique([*map(label_key, (*predictions["label"], *rows[LABEL]))], return_inverse=True)
        sides = ((codes[:count], right), (codes[:count], None), (codes[count:], None))
        counts = np.array([np.bincount(own, weights, len(keys)) for own, weights in sides])
        metrics = {
            "accuracy": float(right.mean()),
            "macro_f1": float(f1(*counts).mean()),
            "ece": calibration_error(predictions["score"], right),
        }
        if self.positive_class:
            hits, predicted, true = counts[:, keys == label_key(self.positive_class)].sum(axis=1).tolist()
            values = (2 * hits / max(predicted + true, 1), hits / max(predicted, 1), hits / max(true, 1))
            metrics |= zip(_POSITIVE_METRICS, values, strict=True)
        if "abstain" in predictions:
            answered = ~predictions["abstain"]
            metrics["coverage"] = float(answered.mean())
            metrics["precision"] = float(right[answered].sum() / max(answered.sum(), 1))
        return metrics

    def _class(self, name: str, setting: str) -> str:
        if label_key(name) not in self._spellings:
            raise InputError(f"{setting}: there is no class {name!r}. There are {listed(self.labels)}.")
        return self._spellings[label_key(name)]

    def format_prediction(self, predictions: Predictions, rows: Rows) -> list[str]:
        return predictions["label"].tolist()

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return predictions["score"]

    def prediction_records(self, predictions: Predictions, rows: Rows) -> list[PredictionRecord]:
        return list(map(PredictionRecord, rows[LABEL], predictions["label"], predictions["score"].tolist()))

    def report_charts(self, predictions: Predictions, rows: Rows) -> dict[str, Any]:
        _, answered, precision = precision_curve(predictions["score"], self.row_scores(predictions, rows))
        shown = np.unique(np.linspace(0, len(answered) - 1, _CURVE_POINTS).astype(int))
        return {"coverage": rounded(np.column_stack([answered / answered[-1], precision])[shown])}
