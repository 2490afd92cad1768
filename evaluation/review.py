"""Collects what a run's report shows beyond the verdict: test details, the baseline and suspect labels."""

import io
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from common.spreadsheet import write_rows
from evaluation.comparison import Comparison
from evaluation.details import MAX_SHOWN_ROWS, report_details, row_for_display
from evaluation.tfidf_baseline import MAX_BASELINE_ROWS
from models.inference.decoders import Predictions
from preprocessing.features import KEY
from preprocessing.labels.base import Rows
from registry.records import JobProfile


@dataclass(frozen=True)
class ReportContents:
    comparison: Comparison
    profile: JobProfile
    suspects: Mapping[str, Any]  # the result of `find_suspects`
    # Takes a split, text column names and ascending row numbers. Returns those columns and INDEX_COLUMNS.
    read_rows: Callable[[str, Sequence[str], np.ndarray], Rows]

    def suspect_labels_csv(self) -> str | None:
        """Returns the table of suspect labels, or None if the task has no such check."""
        if not self.comparison.task.finds_suspect_labels:
            return None
        header = ["file", "line", *self._text_names, "given", "suggested"]
        rows = zip(*(self._suspect_columns[name] for name in header), strict=True)
        write_rows(table := io.StringIO(), [header, *rows])
        return table.getvalue()

    def details(self, baseline: Predictions | None) -> dict[str, Any]:
        task, count = self.comparison.task, len(self.suspects["rows"])
        shown = [row_for_display(self._suspect_columns, row) for row in range(min(count, MAX_SHOWN_ROWS))]
        return report_details(self.comparison, self.profile.task) | {
            "baseline": task.metrics.compute(baseline, self.comparison.rows) if baseline else None,
            "baseline_rows": MAX_BASELINE_ROWS,
            "suspects": shown if task.finds_suspect_labels else None,
            "suspect_count": count,
            "checked_rows": self.suspects["checked"],
        }

    @property
    def _text_names(self) -> Sequence[str]:
        return self.profile.data.text_features

    @cached_property
    def _suspect_columns(self) -> dict[str, list[Any]]:
        """The suspect rows as columns, with the most suspect row first."""
        suspects, names = self.suspects["rows"], (*self._text_names, KEY, "file", "line", "given")
        by_position: dict[tuple[str, int], dict[str, Any]] = {}
        for split in {suspect["split"] for suspect in suspects}:
            numbers = sorted(suspect["row"] for suspect in suspects if suspect["split"] == split)
            rows = dict(self.read_rows(split, self._text_names, np.array(numbers)))
            rows["given"] = self.comparison.task.metrics.format_label(rows)
            for index, number in enumerate(numbers):
                by_position[split, number] = {name: rows[name][index] for name in names}
        ranked = [by_position[suspect["split"], suspect["row"]] for suspect in suspects]
        columns = {name: [row[name] for row in ranked] for name in names}
        return columns | {"suggested": [suspect["suggested"] for suspect in suspects]}
