"""What a report shows of the scored rows beyond the verdict. It quotes users' texts."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.stats

from evaluation.comparison import Comparison
from models.tasks.base import PredictionRecord, f1, rounded
from models.tasks.calibration import reliability
from preprocessing.features import KEY, LABEL, TEXTS
from preprocessing.label_names import label_key
from preprocessing.labels.base import take

SHOWN_ROWS = 20
_JACKKNIFE_GROUPS = 20
_SHOWN_CHARACTERS = 400
_MOST_CONFUSIONS = 2000


def report_details(comparison: Comparison, task_name: str) -> dict[str, Any]:
    task, rows, own, other = (
        comparison.task,
        comparison.rows,
        comparison.predictions,
        comparison.other_predictions,
    )
    return {
        "task": task_name,
        "headline": task.primary_metric,
        "trivial_model": task.trivial_model,
        "trivial_score": float(comparison.trivial_scores.mean()),
        "intervals": _intervals(comparison) | {task.primary_metric: comparison.overall.interval()},
        "live": task.metrics(other, rows) if other else None,
        **_by_class(task.labels, task.prediction_records(own, rows)),
        **task.report_charts(own, rows),
        **_examples(comparison),
        "label_counts": task.label_counts,
        "target_precision": task.options.get("target_precision"),
    }


def shown_row(columns: Mapping[str, Sequence[Any]], row: int) -> dict[str, Any]:
    """Returns one row, with its long texts cut."""
    values = {name: column[row] for name, column in columns.items()}
    return {
        name: f"{value[:_SHOWN_CHARACTERS]}…"
        if isinstance(value, str) and len(value) > _SHOWN_CHARACTERS
        else value
        for name, value in values.items()
    }


def _intervals(comparison: Comparison) -> dict[str, tuple[float, float]]:
    """Returns each metric's 95% interval, by the jackknife over groups of rows."""
    task, count = comparison.task, len(comparison.scores)
    groups = min(_JACKKNIFE_GROUPS, count)
    if groups < 3:
        return {}
    rows = {name: comparison.rows[name] for name in (*TEXTS, LABEL) if name in comparison.rows}
    numbers = np.random.default_rng(0).permutation(count) % groups
    partial = [
        task.metrics(take(comparison.predictions, kept), take(rows, kept))
        for kept in (np.flatnonzero(numbers != group) for group in range(groups))
    ]
    reach, intervals = scipy.stats.t.ppf(0.975, groups - 1) * np.sqrt(groups - 1), {}
    for name, value in comparison.metrics.items():
        spread = float(reach * np.std([one[name] for one in partial]))
        # With no spread, as when every row is right, this method knows nothing.
        if spread:
            low, high = task.bounds(name)
            intervals[name] = (max(value - spread, low), min(value + spread, high))
    return intervals


def _by_class(labels: Sequence[str], calls: Sequence[PredictionRecord]) -> dict[str, Any]:
    if not calls:
        return {}
    spelt: dict[str, str] = {label_key(name): name for name in labels}
    pairs = [[name and spelt.setdefault(label_key(name), name) for name in call[:2]] for call in calls]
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
        for name in spelt.values()
        if true[name] or predicted[name]
    ]
    made = np.array([[call.probability, a == b] for call, (a, b) in zip(calls, pairs, strict=True) if b])
    return {
        "classes": sorted(classes, key=lambda one: one["f1"]),
        "confusion": [[*pair, count] for pair, count in counts.most_common(_MOST_CONFUSIONS + len(spelt))],
        "calibration": rounded(reliability(*made.T)) if len(made) else None,
    }


def _examples(comparison: Comparison) -> dict[str, Any]:
    """Returns the most confident mistakes, and the rows on which the two models differ."""
    task, rows, own, other = (
        comparison.task,
        comparison.rows,
        comparison.predictions,
        comparison.other_predictions,
    )
    said = task.format_prediction(own, rows)
    if not said:
        return {}
    table = {name: rows[name] for name in (*TEXTS, KEY, "file", "line") if name in rows}
    table |= {"given": task.format_label(rows), "predicted": said} | (
        {"live": task.format_prediction(other, rows)} if other else {}
    )
    right, order = comparison.scores >= task.pass_mark, np.argsort(-task.confidence(own, rows), kind="stable")
    groups = {"mistakes": ~right}
    if other:
        was_right = comparison.reference_scores >= task.pass_mark
        groups |= {"broken": was_right & ~right, "mended": right & ~was_right}
    return {
        name: {
            "count": int(chosen.sum()),
            "rows": [shown_row(table, row) for row in order[chosen[order]][:SHOWN_ROWS]],
        }
        for name, chosen in groups.items()
    }
