"""`bertline evaluate`: scores a version on any labelled file, optionally against another version."""

from __future__ import annotations

import argparse
import contextlib
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common import integrity
from common.console import Console
from common.errors import InputError
from common.storage import StoragePath, local_folder
from evaluation.metric_names import describe_metrics
from evaluation.paired import PairedComparison
from pipeline.privacy import make_private
from pipeline.report.page import PAGE, write_evaluation
from pipeline.settings import EvaluateSettings, parse_assignments, validated
from preprocessing.datasets.dataset import read_held_out
from preprocessing.features import LABEL
from preprocessing.label_names import LabelMap, label_key
from preprocessing.labels.by_task import label_reader_for
from preprocessing.reading.rows import format_count, format_list
from preprocessing.settings import DataSettings
from registry.records import Manifest, Report, SliceResults
from registry.serving_folder import DETAILS, REPORT_JSON, new_run_id
from registry.versions import find_version, read_verified

if TYPE_CHECKING:
    from evaluation.comparison import Comparison
    from evaluation.evaluated_model import EvaluatedModel

_ONE_SIDED_ALPHA = 0.025


def main(arguments: argparse.Namespace, console: Console) -> int:
    versions = [find_version(name) for name in (arguments.model, arguments.against) if name]
    manifests = [read_verified(version) for version in versions]
    columns = {name: getattr(arguments, name) for name in ("text", "label") if getattr(arguments, name)}
    settings = validated(EvaluateSettings, columns | parse_assignments(arguments.set))
    recorded = manifests[0].settings
    label_map = recorded.get("label_map", {}) | settings.label_map
    with console.temporary_log(), contextlib.ExitStack() as stack:
        rows, skipped, notes = _read_rows(arguments.data, settings, manifests[0], label_map)
        # Imported late because TensorFlow prints on import, and that output belongs in the log.
        from evaluation.comparison import Comparison
        from evaluation.evaluated_model import EvaluatedModel

        model, *others = (
            EvaluatedModel.on_disk(stack.enter_context(local_folder(version)), manifest, LabelMap(label_map))
            for version, manifest in zip(versions, manifests, strict=True)
        )
        if others and not others[0].has_same_task_and_inputs(model.manifest):
            raise InputError(
                f"{versions[0]} and {versions[1]} differ in their task or inputs, and cannot be compared."
            )
        positive_class = settings.positive_class or recorded.get("positive_class")
        comparison = Comparison.of(model, next(iter(others), None), rows, positive_class)
        if not comparison:
            raise InputError(
                f"Every row of {arguments.data} was trained on, so a score would be too high. "
                "Use held-out rows."
            )
        notes = [*comparison.notes(), *_unknown_class_notes(model, comparison), *notes]
        summary = _summarize(comparison, versions, len(rows[LABEL]) + skipped, skipped, notes)
        summary["report"] = str(_write_report(summary, comparison, versions[0], manifests[0]))
    console.result(json.dumps(summary) if arguments.json else _describe(summary))
    return 0


def _read_rows(
    pattern: str, settings: EvaluateSettings, manifest: Manifest, label_map: dict[str, str | None]
) -> tuple[dict[str, list[Any]], int, list[str]]:
    """Returns the rows, the count skipped, and notes. Columns default to the model's, else are detected."""
    label_reader, recorded = label_reader_for(manifest.task), manifest.settings
    overrides = settings.model_dump(exclude={"positive_class"}, exclude_unset=True) | {"label_map": label_map}
    overrides = {"near_copies": recorded.get("near_copies", True)} | overrides
    columns = {name: recorded[name] for name in ("text", "label")}
    try:
        table, skipped, notes = read_held_out(pattern, DataSettings(**columns | overrides), label_reader)
    except InputError:
        if not any(columns.values()):
            raise
        table, skipped, notes = read_held_out(pattern, DataSettings(**overrides), label_reader)
    text_count = len(manifest.data.columns.text)
    if ("text_pair" in table.column_names) != (text_count == 2):
        expected = format_count(text_count, "text column")
        raise InputError(f"The model reads {expected}. Give --text once for each.")
    return table.to_pydict(), len(skipped), notes


def _unknown_class_notes(model: EvaluatedModel, comparison: Comparison) -> list[str]:
    class_names, known = model.task.label_reader.class_names, model.class_keys
    names = {name for label in set(comparison.rows[LABEL]) for name in class_names(label)}
    if not (unknown := sorted(name for name in names if label_key(name) not in known)):
        return []
    return [
        f"The model lacks the classes {format_list(unknown)}, so their rows count as errors. "
        "If they were renamed, declare that in label_map."
    ]


def _summarize(
    comparison: Comparison, versions: list[StoragePath], read_rows: int, skipped_rows: int, notes: list[str]
) -> dict[str, Any]:
    task, overall = comparison.task, comparison.overall
    low, high = overall.interval()
    reasons = [
        f"Its {task.metrics.primary_metric} is {overall.score:.1%} (95% interval {low:.1%} to {high:.1%}) on "
        f"{overall.rows:,} rows."
    ]
    against = None
    if comparison.other_predictions is not None:
        verdict = _verdict(overall)
        preposition = "of" if verdict == "within noise" else "than"
        reasons.append(f"It is {verdict} {preposition} {versions[1]} ({overall}).")
        against = {
            "model": str(versions[1]),
            "metrics": task.metrics.compute(comparison.other_predictions, comparison.rows),
            "verdict": verdict,
            "change": overall.change,
            "change_interval": overall.change_interval(),
            "wins": int(np.sum(comparison.scores > comparison.reference_scores)),
            "losses": int(np.sum(comparison.scores < comparison.reference_scores)),
        }
    return {
        "model": str(versions[0]),
        "reasons": reasons + notes,
        "rows": {
            "read": read_rows,
            "skipped": skipped_rows,
            "trained_on": comparison.rows_seen_in_training,
            "repeated": comparison.duplicate_rows,
            "scored": overall.rows,
        },
        "metrics": comparison.metrics,
        "positive_class": task.metrics.positive_class,
        "against": against,
    }


def _verdict(paired: PairedComparison) -> str:
    if abs(paired.change) <= paired.margin(_ONE_SIDED_ALPHA):
        return "within noise"
    return "better" if paired.change > 0 else "worse"


def _write_report(
    summary: dict[str, Any], comparison: Comparison, version: StoragePath, manifest: Manifest
) -> Path:
    from evaluation.comparison import slice_scores
    from evaluation.details import report_details

    run_id, folder = new_run_id(), None
    if isinstance(version, Path) and version.parent.name == "serving":
        # A user without write access to the output folder gets a temporary folder instead.
        with contextlib.suppress(OSError):
            make_private(version.parents[1], ("evaluations",), restrict_others=False)
            (version.parents[1] / "evaluations" / run_id).mkdir()
            folder = version.parents[1] / "evaluations" / run_id
    folder = folder or Path(tempfile.mkdtemp(prefix="bertline-"))
    reference = "live model" if comparison.other else ""
    gate = SliceResults(reference=reference, slices=slice_scores(comparison.slices()))
    report = Report(**summary, status="evaluation", run=run_id, gate=gate)
    integrity.write_json(folder / REPORT_JSON, report.to_json())
    integrity.write_json(folder / DETAILS, report_details(comparison, manifest.task))
    write_evaluation(folder)
    return folder / PAGE


def _describe(summary: dict[str, Any]) -> str:
    lines = [summary["model"], *(f"  {reason}" for reason in summary["reasons"])]
    for heading, result in (("Model:  ", summary), ("Other:  ", summary["against"])):
        if result:
            lines.append(heading + describe_metrics(result["metrics"], summary["positive_class"]))
    return "\n".join([*lines, f"Report: {summary['report']}"])
