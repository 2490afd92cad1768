"""The report's details on the scored rows: intervals, per-class metrics and examples with users' texts."""

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.stats

from evaluation.comparison import Comparison
from models.inference.decoders import rounded
from models.tasks.base import PredictionRecord, f1
from models.tasks.calibration import reliability_diagram
from preprocessing.features import KEY, LABEL, TEXT_COLUMNS
from preprocessing.label_names import label_key
from preprocessing.labels.base import take_rows

MAX_SHOWN_ROWS, _MAX_SHOWN_CHARACTERS = 20, 400
_JACKKNIFE_GROUPS = 20
_MAX_CONFUSIONS = 2000


def report_details(comparison: Comparison, task_name: str) -> dict[str, Any]:
    task, rows, other_predictions = comparison.task, comparison.rows, comparison.other_predictions
    return {
        "task": task_name,
        "headline": task.metrics.primary_metric,
        "trivial_model": task.metrics.trivial_model,
        "trivial_score": float(comparison.trivial_scores.mean()),
        "intervals": _metric_intervals(comparison)
        | {task.metrics.primary_metric: comparison.overall.interval()},
        "live": task.metrics.compute(other_predictions, rows) if other_predictions else None,
        **_class_details(task.labels, task.metrics.prediction_records(comparison.predictions, rows)),
        **task.metrics.report_charts(comparison.predictions, rows),
        **_example_rows(comparison),
        "label_counts": task.label_counts,
        "target_precision": task.options.get("target_precision"),
    }


def row_for_display(columns: Mapping[str, Sequence[Any]], row: int) -> dict[str, Any]:
    """Returns one row of the columns, with long texts truncated."""
    values = {name: column[row] for name, column in columns.items()}
    for name, value in values.items():
        if isinstance(value, str) and len(value) > _MAX_SHOWN_CHARACTERS:
            values[name] = f"{value[:_MAX_SHOWN_CHARACTERS]}…"
    return values


def _metric_intervals(comparison: Comparison) -> dict[str, tuple[float, float]]:
    """Returns each metric's 95% interval, from a jackknife that leaves out one group of rows at a time."""
    task, row_count = comparison.task, len(comparison.scores)
    groups = min(_JACKKNIFE_GROUPS, row_count)
    if groups < 3:
        return {}
    rows = {name: comparison.rows[name] for name in (*TEXT_COLUMNS, LABEL) if name in comparison.rows}
    group_of_row = np.random.default_rng(0).permutation(row_count) % groups
    replicates = [
        task.metrics.compute(take_rows(comparison.predictions, kept), take_rows(rows, kept))
        for kept in (np.flatnonzero(group_of_row != group) for group in range(groups))
    ]
    scale, intervals = scipy.stats.t.ppf(0.975, groups - 1) * np.sqrt(groups - 1), {}
    for name, value in comparison.metrics.items():
        # With no variance, as when every row is right, the jackknife gives no interval.
        if half_width := float(scale * np.std([metrics[name] for metrics in replicates])):
            low, high = task.metrics.metric_bounds(name)
            intervals[name] = (max(value - half_width, low), min(value + half_width, high))
    return intervals


def _class_details(labels: Sequence[str], records: Sequence[PredictionRecord]) -> dict[str, Any]:
    """Returns the per-class metrics, the confusion matrix and the reliability diagram."""
    if not records:
        return {}
    spellings: dict[str, str] = {label_key(name): name for name in labels}
    pairs = [
        [name and spellings.setdefault(label_key(name), name) for name in (record.true, record.predicted)]
        for record in records
    ]
    counts = collections.Counter(map(tuple, pairs))
    true, predicted = (collections.Counter(pair[side] for pair in pairs) for side in (0, 1))
    classes = [
        {
            "name": name,
            "count": true[name],
            "precision": counts[name, name] / predicted[name] if predicted[name] else None,
            "recall": counts[name, name] / true[name] if true[name] else None,
            "f1": float(f1(counts[name, name], predicted[name], true[name])),
        }
        for name in spellings.values()
        if true[name] or predicted[name]
    ]
    outcomes = [
        [record.probability, label == prediction]
        for record, (label, prediction) in zip(records, pairs, strict=True)
        if prediction
    ]
    return {
        "classes": sorted(classes, key=lambda metrics: metrics["f1"]),
        "confusion": [[*pair, count] for pair, count in counts.most_common(_MAX_CONFUSIONS + len(spellings))],
        "calibration": rounded(reliability_diagram(*np.array(outcomes).T)) if outcomes else None,
    }


def _example_rows(comparison: Comparison) -> dict[str, Any]:
    """Returns the most confident mistakes, and the rows that only one of the two models gets right."""
    task, rows, predictions = comparison.task, comparison.rows, comparison.predictions
    if not (predicted := task.metrics.format_prediction(predictions, rows)):
        return {}
    table = {name: rows[name] for name in (*TEXT_COLUMNS, KEY, "file", "line") if name in rows}
    table |= {"given": task.metrics.format_label(rows), "predicted": predicted}
    correct = comparison.scores >= task.metrics.passing_score
    masks = {"mistakes": ~correct}
    if comparison.other_predictions:
        table["live"] = task.metrics.format_prediction(comparison.other_predictions, rows)
        was_correct = comparison.reference_scores >= task.metrics.passing_score
        masks |= {"broken": was_correct & ~correct, "mended": correct & ~was_correct}
    order = np.argsort(-task.metrics.confidence(predictions, rows), kind="stable")
    return {
        name: {
            "count": int(mask.sum()),
            "rows": [row_for_display(table, row) for row in order[mask[order]][:MAX_SHOWN_ROWS]],
        }
        for name, mask in masks.items()
    }
