"""A run's details for its report: those of the test rows, the TF-IDF baseline and the suspect labels."""

from __future__ import annotations

import io
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from common.spreadsheet import write_rows
from components import artifacts
from evaluation.comparison import Comparison
from evaluation.details import SHOWN_ROWS, report_details, shown_row
from evaluation.suspect_labels import MOST_BASELINE_ROWS, has_baseline, tfidf_predictions
from models.tasks.base import Task
from preprocessing.datasets.sampling import sample_rows
from preprocessing.features import KEY, LABEL, TEXTS
from registry.serving_folder import DETAILS, SUSPECT_LABELS
from registry.versions import SUSPECTS, Manifest


def write_review(
    folder: str, examples: str, candidate: str, manifest: Manifest, comparison: Comparison
) -> None:
    task, rows = comparison.task, comparison.rows
    columns = [name for name in (*TEXTS, LABEL) if name in rows]
    doubted = artifacts.read_json(candidate, SUSPECTS)
    suspects = _suspects(task, examples, doubted["rows"], columns[:-1])
    if task.doubts_labels:
        table = io.StringIO()
        heading = ["file", "line", *columns[:-1], "given", "suggested"]
        write_rows(table, [heading, *zip(*(suspects[name] for name in heading), strict=True)])
        artifacts.write_text(folder, SUSPECT_LABELS, table.getvalue())
    baseline = None
    if has_baseline(task):
        samples = (
            _read(examples, split, columns, sample_rows(manifest["data"]["rows"][split], MOST_BASELINE_ROWS))
            for split in ("train", "validation")
        )
        baseline = tfidf_predictions(task, next(samples), next(samples), rows)
    count = len(doubted["rows"])
    details = report_details(comparison, manifest["task"]) | {
        "baseline": task.metrics(baseline, rows) if baseline else None,
        "baseline_rows": MOST_BASELINE_ROWS,
        "suspects": [shown_row(suspects, row) for row in range(count)[:SHOWN_ROWS]]
        if task.doubts_labels
        else None,
        "suspect_count": count,
        "checked_rows": doubted["checked"],
    }
    artifacts.write_json(folder, DETAILS, details)


def _read(examples: str, split: str, columns: Sequence[str], rows: np.ndarray) -> dict[str, list[Any]]:
    return artifacts.read_columns(examples, split, dict.fromkeys(columns, tf.string), rows)


def _suspects(
    task: Task, examples: str, doubted: list[dict[str, Any]], texts: Sequence[str]
) -> dict[str, list[Any]]:
    """Returns the doubted rows by column, in the order given."""
    found: dict[str, Any] = {}
    for split in {one["split"] for one in doubted}:
        numbers = np.sort([one["row"] for one in doubted if one["split"] == split])
        rows = (
            _read(examples, split, texts, numbers)
            | artifacts.read_index(examples, split).take(numbers).to_pydict()
        )
        found[split] = numbers, rows | {"given": task.format_label(rows)}
    columns: dict[str, list[Any]] = {name: [] for name in (*texts, KEY, "file", "line", "given")}
    for one in doubted:
        numbers, rows = found[one["split"]]
        for name, column in columns.items():
            column.append(rows[name][np.searchsorted(numbers, one["row"])])
    return columns | {"suggested": [one["suggested"] for one in doubted]}
