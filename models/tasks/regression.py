"""Regression: a number for each text or pair of texts, in the units of the label."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from models.inference.decoders import Predictions, RegressionDecoder, rounded
from models.metric_specs import METRIC_SPECS
from models.tasks import base
from models.tasks.base import Metrics
from models.tasks.label_noise import Likelihoods
from models.tasks.pooled import PooledHead, PooledObjective, PooledTask
from preprocessing.features import LABEL
from preprocessing.labels.base import Rows
from preprocessing.labels.by_task import label_reader_for

# Closeness falls linearly from 1, at no error, to 0 at this many standard deviations of the labels.
_WORST_ERROR = 2.0
# Beyond this many standard deviations the loss is linear (Huber), so that one outlier cannot ruin a model.
_OUTLIER_ERROR = 3.0
_MAX_CHART_POINTS = 600


class RegressionObjective(PooledObjective):
    width = 1
    validation_score, validation_format = "closeness", "Pearson {pearson:.3f}"

    def targets(self, labels: Sequence[str]) -> np.ndarray:
        return np.array((np.array(labels, float) - self.options["mean"]) / self.options["spread"], np.float32)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        errors = tf.abs(outputs[:, 0] - targets)
        clipped = tf.minimum(errors, _OUTLIER_ERROR)
        return clipped * (2 * errors - clipped)

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        errors = outputs[:, 0] - targets
        return {
            "loss": float(np.mean(self.losses(outputs.astype(np.float32), targets))),
            "closeness": float(_closeness(errors).mean()),
            "pearson": _pearson(outputs[:, 0], targets),
        }

    def label_likelihoods(self, outputs: np.ndarray, targets: np.ndarray) -> Likelihoods:
        """Models the residuals of correct labels as Laplace, and wrong labels as heavy-tailed Cauchy."""
        errors = np.abs(outputs[:, 0].astype(float) - targets)
        median_error = max(float(np.median(errors)), 1e-6)

        def likelihoods(temperature: float) -> tuple[np.ndarray, np.ndarray]:
            scale = median_error * temperature
            return np.exp(-errors / scale) / (2 * scale), 1 / (np.pi * (1 + np.square(targets, dtype=float)))

        return likelihoods


class RegressionHead(RegressionDecoder, PooledHead):
    problem_type = "regression"


class RegressionMetrics(base.TaskMetrics):
    specs = METRIC_SPECS["regression"]
    primary_metric = "closeness"
    trivial_model = "the best constant answer"
    passing_score = 1 - 0.25 / _WORST_ERROR

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return _closeness((predictions["value"] - np.array(rows[LABEL], float)) / self.options["spread"])

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        constants = np.quantile(np.array(rows[LABEL], float), np.linspace(0, 1, 21))
        return max((self.row_scores({"value": constant}, rows) for constant in constants), key=np.sum)

    def difficulty(self, row_count: int) -> float:
        return float(1 / self.options["spread"])

    def compute(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        from scipy.stats import rankdata

        predicted, true = predictions["value"].astype(float), np.array(rows[LABEL], float)
        return {
            "pearson": _pearson(predicted, true),
            "spearman": _pearson(rankdata(predicted), rankdata(true)),
            "mae": float(np.abs(predicted - true).mean()),
            "rmse": float(np.sqrt(np.square(predicted - true).mean())),
            "closeness": float(self.row_scores(predictions, rows).mean()),
        }

    def format_prediction(self, predictions: Predictions, rows: Rows) -> list[str]:
        return [f"{value:.4g}" if abs(value) < 1e4 else f"{value:.0f}" for value in predictions["value"]]

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return np.asarray(np.abs(predictions["value"] - np.array(rows[LABEL], float)))

    def report_charts(self, predictions: Predictions, rows: Rows) -> dict[str, Any]:
        points = np.column_stack([np.array(rows[LABEL], float), predictions["value"]])
        return {"values": rounded(np.random.default_rng(0).permutation(points)[:_MAX_CHART_POINTS])}

    def contradicts_label(self, predictions: Predictions, rows: Rows, validation: Metrics) -> np.ndarray:
        typical_error = np.sqrt(validation["loss"]) * self.options["spread"]
        return np.asarray(self.confidence(predictions, rows) > _OUTLIER_ERROR * typical_error)


class Regression(PooledTask):
    label_reader = label_reader_for("regression")
    parts = RegressionObjective, RegressionHead, RegressionMetrics
    prefers_bi_encoder = True


def _closeness(errors: np.ndarray) -> np.ndarray:
    return np.maximum(1 - np.abs(errors) / _WORST_ERROR, 0)


def _pearson(first: np.ndarray, second: np.ndarray) -> float:
    return float(np.corrcoef(first, second)[0, 1]) if np.ptp(first) and np.ptp(second) else 0.0
