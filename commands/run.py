"""`bertline run`: runs the pipeline on this machine, prints the summary and calls the notify command."""

import argparse
import json
import time
from pathlib import Path

from common.console import Console
from common.errors import DataRejected, InputError
from models.training import multi_worker
from pipeline import outcome
from pipeline.inputs import inspect_inputs
from pipeline.local.workspace import Workspace
from pipeline.settings import Settings, settings_from


def main(arguments: argparse.Namespace, console: Console) -> int:
    if multi_worker.role() == "worker":
        console.say("TF_CONFIG makes this machine a worker. Waiting for the chief.")
        with console.temporary_log():
            has_trained = multi_worker.run_as_worker()
            console.say("Training is done." if has_trained else "The chief had nothing to train.")
        return 0

    settings = settings_from(arguments)
    try:
        with Workspace(settings.out, settings.private_folders) as workspace:
            console.redirect_to_log(workspace.log)
            with multi_worker.releasing_workers():
                summary = _run(settings, workspace, console)
        status = outcome.EXIT_STATUS[summary["status"]]
        console.result(json.dumps(summary) if arguments.json else outcome.describe(summary))
    except (Exception, KeyboardInterrupt) as error:
        status, message = console.describe_error(error)
        summary = {"status": "failed", "reasons": [message]}
        console.say(f"bertline: {message}")
        if arguments.json:
            console.result(json.dumps(summary))
    outcome.notify(settings, summary, status, Path(arguments.config or "").parent)
    return status


def _run(settings: Settings, workspace: Workspace, console: Console) -> outcome.Summary:
    if settings.beam == "dataflow":
        raise InputError(
            "beam = dataflow: its workers cannot read this machine's files. "
            "Use `bertline kubeflow run --target vertex`, which keeps them in a bucket."
        )
    if settings.beam == "flink" and settings.runs_in_containers():
        raise InputError(
            "beam = flink: workers that start from `image` cannot read this machine's files. "
            "Run a worker pool beside each task manager, and set flink_worker_pool."
        )
    started, inputs = time.monotonic(), inspect_inputs(settings)
    seconds: dict[str, float] = {}
    if not (unchanged := outcome.summary_if_unchanged(settings, inputs)):
        console.say("Starting TFX")
        from pipeline.local.runner import run_locally

        try:
            run_locally(settings, inputs, workspace, console, seconds)
        except DataRejected as rejection:
            outcome.record_data_rejection(settings, rejection, inputs.everything, workspace.run)
    summary = outcome.finish_run(settings, seconds) | (unchanged or {})
    return summary | {"seconds": seconds | {"total": round(time.monotonic() - started, 1)}}
