"""`bertline run`: one run on this machine, from the lock to the summary."""

from __future__ import annotations

import argparse
import json
import shlex
import subprocess
import time
from pathlib import Path
from typing import Any

from components.serving_folder import ServingFolder
from pipeline.console import Console
from pipeline.inputs import Inputs, survey
from pipeline.settings import Settings, settings_from
from pipeline.workspace import Workspace
from preprocessing.errors import DataRejected

_EXIT_STATUS = {"pushed": 0, "unchanged": 0, "rejected": 3}
_NOTIFY_SECONDS = 120
_SHOWN_REASONS = 8


def main(arguments: argparse.Namespace, console: Console) -> int:
    settings = settings_from(arguments)
    try:
        with Workspace(settings.out) as workspace:
            console.divert(workspace.log)
            summary = _run(settings, workspace, console)
        status = _EXIT_STATUS[summary["status"]]
        console.result(json.dumps(summary) if arguments.json else _describe(summary))
    except (Exception, KeyboardInterrupt) as error:
        status, message = console.explain(error)
        summary = {"status": "failed", "reasons": [message]}
        console.say(f"bertline: {message}")
        if arguments.json:
            console.result(json.dumps(summary))
    if settings.notify:
        folder = Path(arguments.config or "").parent
        _notify(settings.notify, folder, summary | {"exit_status": status, "out": settings.out}, console)
    return status


def _run(settings: Settings, workspace: Workspace, console: Console) -> dict[str, Any]:
    started, serving = time.monotonic(), ServingFolder(settings.out)
    inputs, decision = survey(settings), serving.decision()
    seconds: dict[str, float] = {}
    if decision and _still_holds(decision, inputs, settings, serving):
        reasons = ["The data, settings, encoder and code are as in the last decided run."]
        if decision["status"] == "rejected":
            reasons += [f"Its candidate was rejected: {reason}" for reason in decision["reasons"]]
        outcome = {"status": "unchanged", "reasons": reasons}
    else:
        console.say("Starting TFX")
        from pipeline.local import run_locally

        try:
            run_locally(settings, inputs, workspace, console, seconds)
        except DataRejected as rejection:
            reasons = [
                *rejection.args[0],
                "The data gate stopped the run before training; --force overrides it.",
            ]
            serving.record(
                {"status": "rejected", "reasons": reasons, "digest": inputs.everything, "run": workspace.run}
            )
        decision, outcome = serving.decision(), {}
        assert decision is not None
    # Also when nothing is new, in case the run that decided was killed before it got here.
    workspace.ensure_report(decision | {"seconds": seconds})
    workspace.forget_checkpoints(keep_newest=1)
    serving.prune(settings.keep_versions)
    workspace.prune_runs(keep=decision["run"])

    live = serving.live()
    return {
        **{key: decision.get(key, {}) for key in ("status", "reasons", "rows", "metrics", "training")},
        **outcome,
        "model": live and str(serving.folder(live)),
        "report": str(workspace.report(decision["run"])),
        "seconds": seconds | {"total": round(time.monotonic() - started, 1)},
    }


def _still_holds(
    decision: dict[str, Any], inputs: Inputs, settings: Settings, serving: ServingFolder
) -> bool:
    if decision["digest"] != inputs.everything:
        return False
    # --force reopens any decision, and an emptied serving folder one that had filled it.
    return not settings.force and (decision["status"] == "rejected" or serving.live() is not None)


def _describe(summary: dict[str, Any]) -> str:
    reasons = summary["reasons"]
    lines = [f"{summary['status'].capitalize()}.", *(f"  {reason}" for reason in reasons[:_SHOWN_REASONS])]
    if len(reasons) > _SHOWN_REASONS:
        lines.append(f"  The report has {len(reasons) - _SHOWN_REASONS} more.")
    if summary["metrics"] and summary["status"] != "unchanged":
        lines.append(
            "Test:   " + ", ".join(f"{name} {value:.3f}" for name, value in summary["metrics"].items())
        )
    return "\n".join(
        [*lines, f"Live:   {summary['model'] or 'no model yet'}", f"Report: {summary['report']}"]
    )


def _notify(command: str, folder: Path, summary: dict[str, Any], console: Console) -> None:
    """The summary goes to standard input and never through a shell, since it quotes labels and file names."""
    try:
        subprocess.run(
            shlex.split(command),
            cwd=folder,
            input=json.dumps(summary),
            text=True,
            check=True,
            timeout=_NOTIFY_SECONDS,
        )
    except (OSError, ValueError, subprocess.SubprocessError) as error:
        # Not the error's own text, which repeats the command and any token in it.
        cause = getattr(error, "strerror", None) or getattr(error, "returncode", None) or type(error).__name__
        console.say(f"bertline: the notify command failed ({cause}).")
