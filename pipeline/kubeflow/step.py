"""Every container's entry point. It mends what the orchestrator sends, and then calls TFX's own."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence
from typing import Any

from common.console import Console
from common.errors import DataRejected
from models.training import multi_worker
from pipeline import outcome
from pipeline.beam.settings import listen_on_loopback_only
from pipeline.settings import Settings

# The input that TFX's compiler gives each step under the condition.
_SURVEY = "_survey.survey"
_BLANK = re.compile(r"@survey\.(\w+)@")
# Where KFP's launcher puts a step's inputs and collects its outputs (`LocalPathForURI`).
_STAGED = {"gs": "/gcs", "minio": "/minio", "s3": "/s3"}
_TFX_TYPES = {"system.Metrics": "tfx.Metrics", "system.HTML": "tfx.File"}


def blank(name: str) -> str:
    """Stands in a step's parameters for a property of Survey's output."""
    return f"@survey.{name}@"


def entry_point(settings: Settings) -> list[str]:
    return ["bertline", "step", "--settings", settings.model_dump_json(exclude_defaults=True)]


def main(arguments: argparse.Namespace, console: Console) -> int:
    settings = Settings.model_validate_json(arguments.settings)
    request = json.loads(arguments.json_serialized_invocation_args)
    inputs = request.setdefault("inputs", {}).setdefault("artifacts", {})
    survey = inputs.pop(_SURVEY)["artifacts"][0]["metadata"] if _SURVEY in inputs else {}
    try:
        is_trainer = arguments.executor_class_path.startswith("tfx.components.trainer.")
        if is_trainer and settings.training_machines and not arguments.in_training_job:
            from pipeline.kubeflow.vertex import run_training_job

            run_training_job(settings, ["bertline", *arguments.argv, "--in-training-job"])
        else:
            with multi_worker.attended():
                _execute(arguments, request, survey, settings)
        return 0
    except DataRejected as rejection:
        outcome.record_stop(settings, rejection, survey["everything"], survey["run"])
        summary = outcome.conclude(settings, {})
        status = outcome.EXIT_STATUS["rejected"]
        console.say(outcome.describe(summary))
    except (Exception, KeyboardInterrupt) as error:
        status, message = console.explain(error)
        summary = {"status": "failed", "reasons": [message]}
        console.say(f"bertline: {message}")
    if not arguments.in_training_job:
        outcome.notify(settings, summary, status)
    return status


def _execute(
    arguments: argparse.Namespace, request: dict[str, Any], survey: dict[str, str], settings: Settings
) -> None:
    from tfx.dsl.io import fileio
    from tfx.orchestration.kubeflow.v2.container import kubeflow_v2_run_executor

    parameters = request["inputs"].get("parameterValues", {})
    for name, value in parameters.items():
        if isinstance(value, str):
            parameters[name] = _BLANK.sub(lambda match: survey[match[1]], value)
    outputs = request["outputs"]
    # KFP's `provisionOutputs` adds it, and no executor knows it.
    outputs["artifacts"].pop("executor-logs", None)
    _complete_artifacts(request, json.loads(arguments.json_serialized_inputs_spec_args))
    if settings.target == "kfp":
        for artifact in _artifacts(request["inputs"], outputs):
            artifact["uri"] = _staged(artifact["uri"])
    elif settings.beam != "local":
        # Beam's temporary files go beside it, and its workers have no /gcs mount.
        outputs["outputFile"] = re.sub("^/gcs/", "gs://", outputs["outputFile"])

    # `BaseBeamExecutor.__init__` parses the process's arguments as absl flags.
    del sys.argv[1:]
    listen_on_loopback_only()
    arguments.json_serialized_invocation_args = json.dumps(request)
    kubeflow_v2_run_executor.main((arguments, arguments.beam_options))

    if settings.target == "kfp":
        # `mergeRuntimeArtifacts` would record the staged paths, and keeps its own addresses if given none.
        with fileio.open(outputs["outputFile"]) as file:
            reply = json.load(file)
        for artifact in _artifacts(reply):
            del artifact["uri"]
        with fileio.open(outputs["outputFile"], "w") as file:
            json.dump(reply, file)


def _complete_artifacts(request: dict[str, Any], definitions: dict[str, Any]) -> None:
    """KFP sends inputs with an empty type, and `_retrieve_class_path` knows only TFX's own types."""
    for key, listed in request["inputs"]["artifacts"].items():
        for artifact in listed["artifacts"]:
            artifact["type"] = definitions["artifacts"][key]["artifactType"]
    for artifact in _artifacts(request["outputs"]):
        if own := _TFX_TYPES.get(artifact["type"].get("schemaTitle")):
            artifact["type"] = {"schemaTitle": own}


def _artifacts(*sides: dict[str, Any]) -> Sequence[dict[str, Any]]:
    return [
        artifact
        for side in sides
        for listed in side["artifacts"].values()
        for artifact in listed["artifacts"]
    ]


def _staged(uri: str) -> str:
    scheme, _, rest = uri.partition("://")
    # The variable lets a spec be run outside a pod, where those folders are not ours to write.
    root = os.environ.get("BERTLINE_STAGING_ROOT", "")
    return f"{root}{_STAGED[scheme]}/{rest}" if scheme in _STAGED else uri
