"""Classification: one class for each text or pair of texts."""

import collections
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Self

import numpy as np
import scipy.special
import tensorflow as tf

from common.errors import InputError
from models.early_exit.cascade import ConfidenceOps
from models.inference.decoders import ClassificationDecoder, Predictions, rounded
from models.metric_specs import METRIC_SPECS, POSITIVE_CLASS_METRICS
from models.tasks import base
from models.tasks.base import Metrics, PredictionRecord
from models.tasks.calibration import abstention_threshold, calibrate, calibration_error, precision_curve
from models.tasks.label_noise import Likelihoods
from models.tasks.pooled import PooledHead, PooledObjective, PooledTask
from preprocessing.features import LABEL
from preprocessing.label_names import label_key
from preprocessing.labels.base import Rename, Rows
from preprocessing.labels.by_task import label_reader_for
from preprocessing.reading.rows import format_list

_CURVE_POINTS = 200


class ClassificationObjective(PooledObjective):
    can_freeze_lowest_layers = True
    validation_score, validation_format = "accuracy", "accuracy {accuracy:.1%}"

    def __init__(self, label_counts: Mapping[str, int], options: Mapping[str, Any], scope: str) -> None:
        super().__init__(label_counts, options, scope)
        weights = _class_weights(label_counts, options)
        self._class_weights = np.array([weights.get(label_key(name), 1) for name in self.labels], np.float32)

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        index = {label: position for position, label in enumerate(self.labels)}
        return np.array([index[label] for label in labels], np.int32)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(targets, outputs)

    def loss_weights(self, targets: np.ndarray) -> np.ndarray:
        return np.asarray(self._class_weights[targets])

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        accuracy = float(np.mean(outputs.argmax(axis=1) == targets))
        return calibrate(outputs, targets, self.loss_weights(targets)) | {"accuracy": accuracy}

    def detect_collapse(self, outputs: np.ndarray, targets: np.ndarray) -> str | None:
        # On imbalanced data a sound model may predict one class too, but its loss beats the labels' entropy.
        predicted = np.unique(outputs.argmax(axis=1))
        class_totals = np.bincount(targets, self.loss_weights(targets))
        entropy = scipy.special.entr(class_totals / class_totals.sum()).sum()
        if len(predicted) > 1 or not entropy or self.validate(outputs, targets)["loss"] < 0.97 * entropy:
            return None
        return f"it predicts {self.labels[predicted[0]]!r} for every text"

    def fit_thresholds(self, outputs: np.ndarray, targets: np.ndarray, validation: Metrics) -> Metrics:
        if not (target := self.options.get("target_precision")):
            return {}
        scores = tf.nn.softmax(tf.constant(outputs, tf.float32) / validation["temperature"]).numpy().max(1)
        return {"abstain_below": abstention_threshold(scores, outputs.argmax(1) == targets, target)}

    def label_likelihoods(self, outputs: np.ndarray, targets: np.ndarray) -> Likelihoods:
        # Training with class weights shifted the logits towards the heavier classes, which this undoes.
        logits = outputs - np.log(self._class_weights)
        class_frequencies = np.bincount(targets)[targets] / len(targets)

        def likelihoods(temperature: float) -> tuple[np.ndarray, np.ndarray]:
            losses = self.losses((logits / temperature).astype(np.float32), targets)
            return np.exp(-losses.numpy().astype(float)), class_frequencies

        return likelihoods


class ClassificationHead(ClassificationDecoder, PooledHead):
    problem_type, answer_output = "single_label_classification", "label"
    min_exit_confidence = 0.8

    def exit_confidence(self, ops: ConfidenceOps, logits: Any, validation: Mapping[str, Any]) -> Any:
        return ops.row_max(ops.softmax(logits))


class ClassificationMetrics(base.TaskMetrics):
    specs = METRIC_SPECS["classification"]
    primary_metric = "accuracy"
    trivial_model = "the majority class"

    def __init__(self, label_counts: Mapping[str, int], options: Mapping[str, Any]) -> None:
        if name := options.get("positive_class"):
            [self.positive_class] = _find_classes([name], label_counts, "positive_class")
        elif len(label_counts) == 2:
            # The rarer class is positive. In a tie it is the one that sorts last, as in 0/1 or no/yes.
            last_first = sorted(sorted(label_counts), key=label_key)[::-1]
            self.positive_class = min(last_first, key=label_counts.__getitem__)
        super().__init__(label_counts, {**options, "positive_class": self.positive_class})
        self._weight_by_key = _class_weights(label_counts, options)

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        # An earlier version may have been trained on the same class in another letter case.
        pairs = zip(predictions["label"], rows[LABEL], strict=True)
        return np.array([label_key(predicted) == label_key(label) for predicted, label in pairs], float)

    def answered_rows(self, predictions: Predictions) -> np.ndarray:
        return np.flatnonzero(~predictions["abstain"]) if "abstain" in predictions else np.zeros(0, int)

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        totals: dict[str, float] = collections.defaultdict(float)
        for label, weight in zip(rows[LABEL], self.row_weights(rows), strict=True):
            totals[label_key(label)] += weight
        majority = max(totals, key=totals.__getitem__)
        return np.array([label_key(label) == majority for label in rows[LABEL]], float)

    def row_weights(self, rows: Rows) -> np.ndarray:
        return np.array([self._weight_by_key.get(label_key(label), 1.0) for label in rows[LABEL]])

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

    def compute(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        from sklearn.metrics import precision_recall_fscore_support

        correct = self.row_scores(predictions, rows)
        keys, ids = np.unique([*map(label_key, (*rows[LABEL], *predictions["label"]))], return_inverse=True)
        precision, recall, f1, _ = precision_recall_fscore_support(*np.split(ids, 2), zero_division=0)
        metrics = {"accuracy": float(correct.mean()), "macro_f1": float(f1.mean())}
        metrics["ece"] = calibration_error(predictions["score"], correct)
        if self.positive_class:
            # The sum is 0 if the class is neither among the labels nor predicted.
            values = np.array([f1, precision, recall])[:, keys == label_key(self.positive_class)].sum(axis=1)
            metrics |= zip(POSITIVE_CLASS_METRICS, values.tolist(), strict=True)
        if "abstain" in predictions:
            covered = ~predictions["abstain"]
            metrics["coverage"] = float(covered.mean())
            metrics["precision"] = float(correct[covered].sum() / max(covered.sum(), 1))
        return metrics

    def format_prediction(self, predictions: Predictions, rows: Rows) -> list[str]:
        return list(predictions["label"].tolist())

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return predictions["score"]

    def prediction_records(self, predictions: Predictions, rows: Rows) -> list[PredictionRecord]:
        return list(map(PredictionRecord, rows[LABEL], predictions["label"], predictions["score"].tolist()))

    def report_charts(self, predictions: Predictions, rows: Rows) -> dict[str, Any]:
        _, covered, precision = precision_curve(predictions["score"], self.row_scores(predictions, rows))
        sampled = np.unique(np.linspace(0, len(covered) - 1, _CURVE_POINTS).astype(int))
        return {"coverage": rounded(np.column_stack([covered / covered[-1], precision])[sampled])}


class Classification(PooledTask):
    label_reader = label_reader_for("classification")
    parts = ClassificationObjective, ClassificationHead, ClassificationMetrics
    supported_settings = (*PooledTask.supported_settings, "class_weights", "target_precision")

    def with_positive_class(self, name: str | None) -> Self:
        return type(self)(self.label_counts, self.options | {"positive_class": name}, self.name)


def _class_weights(label_counts: Mapping[str, int], options: Mapping[str, Any]) -> dict[str, float]:
    """Returns the weights that `class_weights` sets, by `label_key`. Other classes have weight 1."""
    weights = options.get("class_weights") or {}
    if weights == "balanced":
        weights = {name: 1 / count for name, count in label_counts.items()}
    classes = _find_classes(weights, label_counts, "class_weights")
    return dict(zip(map(label_key, classes), weights.values(), strict=True))


def _find_classes(names: Collection[str], label_counts: Mapping[str, int], setting: str) -> list[str]:
    """Returns the classes that a setting names, as the data spells them."""
    classes = {label_key(name): name for name in sorted(label_counts)}
    for name in names:
        if label_key(name) not in classes:
            known = format_list(sorted(label_counts))
            raise InputError(f"{setting}: there is no class {name!r}. The classes are {known}.")
    return [classes[label_key(name)] for name in names]
