"""Multi-label classification: any number of labels for each text, with a threshold for each label."""

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.special
import tensorflow as tf

from models.early_exit.cascade import ConfidenceOps
from models.inference.decoders import MultilabelDecoder, Predictions, selected_labels
from models.metric_specs import METRIC_SPECS
from models.tasks import base
from models.tasks.base import Metrics, PredictionRecord, balance_empty_rows, f1
from models.tasks.calibration import binary_temperature
from models.tasks.label_noise import Likelihoods
from models.tasks.pooled import PooledHead, PooledObjective, PooledTask
from preprocessing.features import LABEL
from preprocessing.label_names import label_key
from preprocessing.labels.base import Rename, Rows
from preprocessing.labels.by_task import label_reader_for

_LOGIT_THRESHOLDS = np.linspace(-3.5, 3, 27)
# A logit about this near to a threshold counts partly on each side, so that no single row decides the choice.
_SOFTNESS = 0.3
# A label with fewer positive validation rows than this takes the threshold with the best micro F1.
_MIN_POSITIVE_ROWS = 5
_MAX_LABEL_SETS = 200


class MultilabelObjective(PooledObjective):
    can_freeze_lowest_layers = True
    validation_score, validation_format = "row_f1", "row f1 {row_f1:.1%}"

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        return _multi_hot([Multilabel.label_reader.class_names(label) for label in labels], self.labels)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        by_label = tf.nn.sigmoid_cross_entropy_with_logits(tf.cast(targets, tf.float32), outputs)
        return tf.reduce_sum(by_label, 1)

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        selections = (scipy.special.expit((outputs - logit) / _SOFTNESS) for logit in _LOGIT_THRESHOLDS)
        hits, predicted = np.stack([[(soft * targets).sum(0), soft.sum(0)] for soft in selections], axis=1)
        true = targets.sum(0)
        micro_f1, label_f1 = f1(hits.sum(1), predicted.sum(1), true.sum()), f1(hits, predicted, true)
        shared = micro_f1.argmax() if true.any() else _LOGIT_THRESHOLDS.searchsorted(0)
        thresholds = _LOGIT_THRESHOLDS[np.where(true >= _MIN_POSITIVE_ROWS, label_f1.argmax(0), shared)]

        def log_probs(temperature: float) -> tuple[np.ndarray, np.ndarray]:
            logits = outputs / temperature
            return scipy.special.log_expit(logits), scipy.special.log_expit(-logits)

        temperature = binary_temperature(log_probs, targets)
        return {
            "temperature": temperature,
            "loss": float(np.mean(self.losses(outputs.astype(np.float32), targets))),
            **_f1_metrics(outputs >= thresholds, targets),
            # At a low temperature, rounding would make the lowest thresholds 0, which selects every text.
            "thresholds": scipy.special.expit(thresholds / temperature).tolist(),
        }

    def label_likelihoods(self, outputs: np.ndarray, targets: np.ndarray) -> Likelihoods:
        """Labels are not independent, so a row's label set competes with the most common label sets."""
        label_sets, row_sets, counts = np.unique(targets, axis=0, return_inverse=True, return_counts=True)
        common, row_sets = np.argsort(-counts)[:_MAX_LABEL_SETS], row_sets.ravel()
        logits = outputs.astype(float)
        alternatives = np.where(row_sets[:, None] == common, -np.inf, logits @ label_sets[common].T)
        set_logits = np.column_stack([(logits * targets).sum(1), alternatives])

        def likelihoods(temperature: float) -> tuple[np.ndarray, np.ndarray]:
            if_correct = scipy.special.softmax(set_logits / temperature, axis=1)[:, 0]
            return if_correct, (1 - if_correct) * counts[row_sets] / len(row_sets)

        return likelihoods


class MultilabelHead(MultilabelDecoder, PooledHead):
    problem_type, answer_output = "multi_label_classification", "selected"
    min_exit_confidence = 1.0

    def exit_confidence(self, ops: ConfidenceOps, logits: Any, validation: Mapping[str, Any]) -> Any:
        """Returns the squared distance from its threshold of the logit that is nearest to one."""
        thresholds = scipy.special.logit(np.clip(validation["thresholds"], 1e-12, 1 - 1e-12))
        margins = ops.add(logits, ops.constant(-thresholds))
        return ops.multiply(ops.row_max(ops.multiply(margins, ops.multiply(margins, -1.0))), -1.0)


class MultilabelMetrics(base.TaskMetrics):
    specs = METRIC_SPECS["multilabel"]
    primary_metric = "row_f1"
    trivial_model = "the best constant answer"

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return _row_f1(*_matrices(selected_labels(predictions), rows))

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        counts = collections.Counter(name for names in _true_labels(rows) for name in names)
        by_frequency = [name for name, _ in counts.most_common()]
        constants = ([by_frequency[:count]] * len(rows[LABEL]) for count in range(4))
        scores = (_row_f1(*_matrices(constant, rows)) for constant in constants)
        return max(scores, key=self.row_weights(rows).dot)

    def row_weights(self, rows: Rows) -> np.ndarray:
        return balance_empty_rows(np.array([not names for names in _true_labels(rows)]))

    def with_classes(self, predictions: Predictions, rename: Rename) -> Predictions:
        names = np.array([rename(name) or "" for name in predictions["labels"][0]], object)
        selected = predictions["selected"] & (names != "")
        return {**predictions, "labels": np.broadcast_to(names, selected.shape), "selected": selected}

    def compute(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        return _f1_metrics(*_matrices(selected_labels(predictions), rows))

    def format_prediction(self, predictions: Predictions, rows: Rows) -> list[str]:
        return [" | ".join(sorted(selected)) for selected in selected_labels(predictions)]

    def format_label(self, rows: Rows) -> list[str]:
        return [" | ".join(sorted(names)) for names in _true_labels(rows)]

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        true = _multi_hot(_true_labels(rows), predictions["labels"][0])
        errors = np.abs(predictions["probabilities"] - true) * (predictions["selected"] != true)
        return np.asarray(errors.max(1))

    def prediction_records(self, predictions: Predictions, rows: Rows) -> list[PredictionRecord]:
        """Returns records in which a row's false positives are paired with its misses, as confusions."""
        records = []
        for row, true_names in enumerate(_true_labels(rows)):
            names, probabilities = predictions["labels"][row], predictions["probabilities"][row]
            missed = {label_key(name): name for name in true_names}
            seen, wrong = set(), []
            selected = np.flatnonzero(predictions["selected"][row])
            for column in sorted(selected, key=lambda column: -probabilities[column]):
                key, prediction = label_key(names[column]), (names[column], float(probabilities[column]))
                if key in missed:
                    records.append(PredictionRecord(missed.pop(key), *prediction))
                elif key not in seen:
                    wrong.append(prediction)
                seen.add(key)
            pairs = itertools.zip_longest(missed.values(), wrong)
            records += [PredictionRecord(true, *(predicted or (None, 0.0))) for true, predicted in pairs]
        return records


class Multilabel(PooledTask):
    label_reader = label_reader_for("multilabel")
    parts = MultilabelObjective, MultilabelHead, MultilabelMetrics


def _true_labels(rows: Rows) -> list[list[str]]:
    return [Multilabel.label_reader.class_names(label) for label in rows[LABEL]]


def _matrices(selected: Sequence[Sequence[str]], rows: Rows) -> tuple[np.ndarray, np.ndarray]:
    """Returns the predicted and the true labels as multi-hot matrices with the same columns."""
    true = _true_labels(rows)
    names = sorted({label_key(name) for row in (*selected, *true) for name in row})
    return _multi_hot(selected, names), _multi_hot(true, names)


def _multi_hot(label_sets: Sequence[Sequence[str]], names: Sequence[str]) -> np.ndarray:
    column_of = {label_key(name): column for column, name in enumerate(names)}
    matrix = np.zeros((len(label_sets), len(names)), bool)
    for row, labels in enumerate(label_sets):
        matrix[row, [column_of[key] for key in map(label_key, labels) if key in column_of]] = True
    return matrix


def _row_f1(predicted: np.ndarray, true: np.ndarray) -> np.ndarray:
    return np.asarray(f1((predicted & true).sum(1), predicted.sum(1), true.sum(1)))


def _f1_metrics(predicted: np.ndarray, true: np.ndarray) -> dict[str, float]:
    counts = np.array([(predicted & true).sum(0), predicted.sum(0), true.sum(0)])
    present = counts[:, counts.any(0)]
    return {
        "macro_f1": float(f1(*present).mean()) if present.size else 1.0,
        "micro_f1": float(f1(*counts.sum(1))),
        "row_f1": float(_row_f1(predicted, true).mean()),
    }
