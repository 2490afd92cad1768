"""The start and end of a run on every orchestrator: change detection, report, retention and notification."""

import json
import re
import shlex
import subprocess
from pathlib import Path
from typing import Any

from common import integrity
from common.errors import DataRejected
from common.progress import log
from common.storage import list_folder, modification_time, remove, storage_path
from evaluation.metric_names import describe_metrics
from pipeline.environment import user_environment
from pipeline.inputs import Inputs
from pipeline.report.page import PAGE, is_intact_page, write_report
from pipeline.settings import Settings
from registry.records import Decision
from registry.serving_folder import REPORT_JSON, ServingFolder

EXIT_STATUS = {"pushed": 0, "unchanged": 0, "rejected": 3}
_NOTIFY_SECONDS = 120
_SHOWN_REASONS = 8
_KEPT_RUNS = 100
# Only files with our naming pattern are removed, because --out may contain the user's files too.
_CHECKPOINT_NAME = re.compile(r"[0-9a-f]{16}|\.[0-9a-f]{16}\.[0-9a-f]{8}\.partial")

type Summary = dict[str, Any]


def summary_if_unchanged(settings: Settings, inputs: Inputs) -> Summary | None:
    """Returns a status and reasons if the last decision still holds, or None if the pipeline must run."""
    serving = ServingFolder(settings.out)
    decision = serving.decision()
    # --force always starts a new run, and so does a serving folder that was emptied after a push.
    if not decision or decision.digest != inputs.everything or settings.force:
        return None
    reasons = ["The data, settings, encoder and code are unchanged since the last decision."]
    if decision.status == "rejected":
        reasons += [f"Its candidate was rejected: {reason}" for reason in decision.reasons]
    elif serving.live() is None:
        return None
    return {"status": "unchanged", "reasons": [*reasons, *inputs.notes]}


def record_data_rejection(settings: Settings, rejection: DataRejected, digest: str, run: str) -> None:
    reasons = [*rejection.args[0], "The data gate stopped the run before training; --force overrides it."]
    recorded = settings.recorded()
    decision = Decision(status="rejected", reasons=reasons, digest=digest, run=run, settings=recorded)
    ServingFolder(settings.out).record(decision)


def finish_run(settings: Settings, seconds: dict[str, float], decision: Decision | None = None) -> Summary:
    """Writes the report of `decision` (by default the last), deletes old files and returns the summary.

    It is also called when nothing has changed, in case the deciding run was killed before it got here.
    """
    serving = ServingFolder(settings.out)
    decision = decision or serving.decision()
    assert decision is not None
    report = serving.run_folder(decision.run) / PAGE
    if not Decision.read_or_none(report.parent / REPORT_JSON):
        integrity.write_json(report.parent / REPORT_JSON, decision.to_json() | {"seconds": seconds})
    if not is_intact_page(report):
        try:
            write_report(serving, decision.run)
        # The decision is already recorded and a model may be live, so a chart error must not fail the run.
        except Exception as error:
            log.warning("The report could not be written (%s). Try `bertline report`.", error)
    prune_checkpoints(settings.out, keep_newest=1)
    serving.prune(settings.keep_versions)
    for path in serving.runs()[:-_KEPT_RUNS]:
        if path.name != decision.run:
            remove(path)
    live = serving.live()
    return {
        **decision.model_dump(include={"status", "reasons", "rows", "metrics", "positive_class"}),
        "training": decision.training.to_json("curves") if decision.training else {},
        "model": live and str(serving.folder(live)),
        "report": str(report),
    }


def prune_checkpoints(out: str, keep_newest: int) -> None:
    """Removes old checkpoints. The newest avoids retraining when only test rows, slices or floors change."""
    folder = storage_path(out) / "checkpoints"
    files = [path for path in list_folder(folder) if _CHECKPOINT_NAME.fullmatch(path.name)]
    # Partial files sort last, so that they never displace a complete checkpoint.
    files.sort(key=lambda path: (path.name.startswith("."), -modification_time(path)))
    for path in files[keep_newest:]:
        remove(path)


def describe(summary: Summary) -> str:
    reasons = summary["reasons"]
    lines = [f"{summary['status'].capitalize()}.", *(f"  {reason}" for reason in reasons[:_SHOWN_REASONS])]
    if len(reasons) > _SHOWN_REASONS:
        lines.append(f"  The report has {len(reasons) - _SHOWN_REASONS} more.")
    if summary["status"] == "rejected" and summary["metrics"]:
        lines.append("  To push this model anyway, use --force.")
    if summary["metrics"] and summary["status"] != "unchanged":
        lines.append(f"Test:   {describe_metrics(summary['metrics'], summary['positive_class'])}")
    lines += [f"Live:   {summary['model'] or 'no model yet'}", f"Report: {summary['report']}"]
    return "\n".join(lines)


def notify(settings: Settings, summary: Summary, status: int, folder: Path | None = None) -> None:
    """Pipes the summary to the notify command. No shell is used, as it quotes labels and file names."""
    if not settings.notify:
        return
    message = json.dumps(summary | {"exit_status": status, "out": settings.out}).encode()
    try:
        command, env = shlex.split(settings.notify), user_environment()
        subprocess.run(command, cwd=folder, env=env, input=message, check=True, timeout=_NOTIFY_SECONDS)
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        # The error's text is left out, because it repeats the command and any token in it.
        cause = getattr(error, "strerror", None) or getattr(error, "returncode", None) or type(error).__name__
        log.warning("bertline: the notify command failed (%s).", cause)
