"""What the report shows of the test rows beyond the verdict, and the file of suspect labels."""

from __future__ import annotations

import collections
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import scipy.stats
import tensorflow as tf

from components import artifacts
from components.gate import Paired
from components.serving_folder import DETAILS, SUSPECT_LABELS, SUSPECTS
from components.spreadsheet import write_rows
from models.second_opinions import MOST_BASELINE_ROWS, has_baseline, tfidf_predictions
from models.tasks import task_for
from models.tasks.base import Call, Predictions, Rows, Task, f1, rounded
from models.tasks.calibration import reliability
from models.versions import Manifest
from preprocessing.classes import label_key
from preprocessing.features import KEY, LABEL, TEXTS
from preprocessing.profile import sample_rows

_JACKKNIFE_GROUPS = 20
_SHOWN_ROWS, _SHOWN_CHARACTERS = 20, 400
_MOST_CONFUSIONS = 2000


def write_review(
    folder: str,
    examples: str,
    candidate: str,
    manifest: Manifest,
    rows: Rows,
    own: Predictions,
    live: Predictions | None,
) -> None:
    """`rows` are the test rows with their `file` and `line`. `own` and `live` are predictions for them."""
    task, columns = task_for(manifest), [name for name in (*TEXTS, LABEL) if name in rows]
    doubted = artifacts.read_json(candidate, SUSPECTS)
    suspects = _suspects(task, examples, doubted["rows"], columns)
    if task.doubts_labels:
        table = io.StringIO()
        heading = ["file", "line", *columns[:-1], "given", "suggested"]
        write_rows(table, [heading, *([row[name] for name in heading] for row in suspects)])
        artifacts.write_text(folder, SUSPECT_LABELS, table.getvalue())

    baseline = None
    if has_baseline(task):
        samples = (
            _read(examples, split, columns, sample_rows(manifest["data"]["rows"][split], MOST_BASELINE_ROWS))
            for split in ("train", "validation")
        )
        baseline = tfidf_predictions(task, next(samples), next(samples), rows)
    scores, calls = task.row_scores(own, rows), task.calls(own, rows)
    others = {"live": live, "baseline": baseline}
    details = {
        "task": manifest["task"],
        "headline": task.headline,
        "trivial_model": task.trivial_model,
        "trivial_score": float(task.trivial_scores(own, rows).mean()),
        "intervals": _intervals(task, own, rows)
        | {task.headline: Paired(len(set(rows[KEY])), float(scores.mean()), 0, 0).interval()},
        **{
            name: task.metrics(predictions, rows) if predictions else None
            for name, predictions in others.items()
        },
        **_by_class(task, calls),
        **task.views(own, rows),
        **_examples(task, rows, own, live),
        "suspects": [_shortened(row) for row in suspects[:_SHOWN_ROWS]] if task.doubts_labels else None,
        "suspect_count": len(suspects),
        "checked_rows": doubted["checked"],
        "baseline_rows": MOST_BASELINE_ROWS,
        "label_counts": task.label_counts,
        "target_precision": task.options.get("target_precision"),
    }
    artifacts.write_json(folder, DETAILS, details)


def _read(examples: str, split: str, columns: Sequence[str], rows: np.ndarray) -> dict[str, list[Any]]:
    return artifacts.read_columns(examples, split, dict.fromkeys(columns, tf.string), rows)


def _suspects(
    task: Task, examples: str, doubted: list[dict[str, Any]], columns: Sequence[str]
) -> list[dict[str, Any]]:
    found: dict[tuple[str, int], dict[str, Any]] = {}
    for split in {one["split"] for one in doubted}:
        numbers = np.sort([one["row"] for one in doubted if one["split"] == split])
        rows = _read(examples, split, columns, numbers) | artifacts.read_places(examples, split, numbers)
        rows["given"] = task.given(rows)
        found |= {(split, number): _row(rows, place) for place, number in enumerate(numbers.tolist())}
    return [found[one["split"], one["row"]] | {"suggested": one["suggested"]} for one in doubted]


def _intervals(task: Task, predictions: Predictions, rows: Rows) -> dict[str, tuple[float, float]]:
    """95%, from how each metric moves as one group of texts after another is left out, with their copies."""
    keys, texts = np.unique(rows[KEY], return_inverse=True)
    count, whole = len(keys), task.metrics(predictions, rows)
    groups = min(_JACKKNIFE_GROUPS, count)
    if groups < 3:
        return {}
    numbers, partial = np.random.default_rng(0).permutation(count)[texts] % groups, []
    for group in range(groups):
        kept = np.flatnonzero(numbers != group)
        some = {name: [rows[name][row] for row in kept.tolist()] for name in (*TEXTS, LABEL) if name in rows}
        partial.append(task.metrics({name: values[kept] for name, values in predictions.items()}, some))
    reach, intervals = scipy.stats.t.ppf(0.975, groups - 1) * np.sqrt(groups - 1), {}
    for name, value in whole.items():
        spread = float(reach * np.std([one[name] for one in partial]))
        # With no spread, as when every row is right, this method knows nothing.
        if spread:
            low, high = task.bounds(name)
            intervals[name] = (max(value - spread, low), min(value + spread, high))
    return intervals


def _by_class(task: Task, calls: Sequence[Call]) -> dict[str, Any]:
    if not calls:
        return {}
    spelt: dict[str, str] = {label_key(name): name for name in task.labels}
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


def _examples(task: Task, rows: Rows, own: Predictions, live: Predictions | None) -> dict[str, Any]:
    """The surest mistakes, and the rows on which the candidate and the live model part."""
    said = task.said(own, rows)
    if not said:
        return {}
    table = {name: rows[name] for name in (*TEXTS, "file", "line") if name in rows}
    table |= {"given": task.given(rows), "predicted": said} | (
        {"live": task.said(live, rows)} if live else {}
    )
    right, order = (
        task.row_scores(own, rows) >= task.pass_mark,
        np.argsort(-task.confidence(own, rows), kind="stable"),
    )
    groups = {"mistakes": ~right}
    if live:
        was_right = task.row_scores(live, rows) >= task.pass_mark
        groups |= {"broken": was_right & ~right, "mended": right & ~was_right}
    return {
        name: {
            "count": int(chosen.sum()),
            "rows": [_shortened(_row(table, row)) for row in order[chosen[order]][:_SHOWN_ROWS]],
        }
        for name, chosen in groups.items()
    }


def _row(columns: Mapping[str, Sequence[Any]], row: int) -> dict[str, Any]:
    return {name: values[row] for name, values in columns.items()}


def _shortened(row: dict[str, Any]) -> dict[str, Any]:
    return {
        name: f"{value[:_SHOWN_CHARACTERS]}…"
        if isinstance(value, str) and len(value) > _SHOWN_CHARACTERS
        else value
        for name, value in row.items()
    }
