"""The entry point of every container. It repairs the orchestrator's request, and then calls TFX's."""

import argparse
import json
import os
import re
from collections.abc import Sequence
from typing import Any

from common.console import Console
from common.errors import DataRejected
from common.storage import read_file, write_file
from models.training import multi_worker
from pipeline import outcome
from pipeline.beam.settings import hide_arguments_from_tfx, listen_on_loopback_only
from pipeline.kubeflow.placeholders import fill_placeholders
from pipeline.settings import Settings

# The name of the input that TFX's compiler adds to each step under the condition.
_SURVEY_INPUT = "_survey.survey"
# Where KFP's launcher puts a step's inputs and collects its outputs (`LocalPathForURI`).
_STAGING_FOLDERS = {"gs": "/gcs", "minio": "/minio", "s3": "/s3"}
_TFX_TYPES = {"system.Metrics": "tfx.Metrics", "system.HTML": "tfx.File"}


def main(arguments: argparse.Namespace, console: Console) -> int:
    settings = Settings.model_validate_json(arguments.settings)
    request = json.loads(arguments.json_serialized_invocation_args)
    inputs = request.setdefault("inputs", {}).setdefault("artifacts", {})
    survey = inputs.pop(_SURVEY_INPUT)["artifacts"][0]["metadata"] if _SURVEY_INPUT in inputs else {}
    try:
        is_trainer = arguments.executor_class_path.startswith("tfx.components.trainer.")
        if is_trainer and settings.training_machines and not arguments.in_training_job:
            from pipeline.kubeflow.vertex import run_training_job

            run_training_job(settings, ["bertline", *arguments.argv, "--in-training-job"])
        else:
            with multi_worker.releasing_workers():
                _execute(arguments, request, survey, settings)
        return 0
    except DataRejected as rejection:
        outcome.record_data_rejection(settings, rejection, survey["everything"], survey["run"])
        summary = outcome.finish_run(settings, {})
        status = outcome.EXIT_STATUS["rejected"]
        console.say(outcome.describe(summary))
    except (Exception, KeyboardInterrupt) as error:
        status, message = console.describe_error(error)
        summary = {"status": "failed", "reasons": [message]}
        console.say(f"bertline: {message}")
    if not arguments.in_training_job:
        outcome.notify(settings, summary, status)
    return status


def _execute(
    arguments: argparse.Namespace, request: dict[str, Any], survey: dict[str, str], settings: Settings
) -> None:
    parameters = request["inputs"].get("parameterValues", {})
    for name, value in parameters.items():
        if isinstance(value, str):
            parameters[name] = fill_placeholders(value, survey)
    outputs = request["outputs"]
    # KFP's `provisionOutputs` adds this output, which no TFX executor expects.
    outputs["artifacts"].pop("executor-logs", None)
    _fix_artifact_types(request, json.loads(arguments.json_serialized_inputs_spec_args))
    if settings.target == "kfp":
        for artifact in _artifacts(request["inputs"], outputs):
            artifact["uri"] = _staged_path(artifact["uri"])
    elif settings.beam != "local":
        # Beam writes temporary files next to this file, and its workers have no /gcs mount.
        outputs["outputFile"] = re.sub("^/gcs/", "gs://", outputs["outputFile"])

    listen_on_loopback_only()
    _call_tfx_entry_point(arguments, request)

    if settings.target == "kfp":
        # KFP's `mergeRuntimeArtifacts` would record the staged paths. Given no URI, it keeps the real one.
        reply = json.loads(read_file(outputs["outputFile"]))
        for artifact in _artifacts(reply):
            del artifact["uri"]
        write_file(outputs["outputFile"], json.dumps(reply).encode())


def _call_tfx_entry_point(arguments: argparse.Namespace, request: dict[str, Any]) -> None:
    """Runs the step's executor. TFX's `main` is meant for absl, so it takes its parser's pair of results."""
    from tfx.orchestration.kubeflow.v2.container import kubeflow_v2_run_executor

    hide_arguments_from_tfx()
    arguments.json_serialized_invocation_args = json.dumps(request)
    kubeflow_v2_run_executor.main((arguments, arguments.beam_options))


def _fix_artifact_types(request: dict[str, Any], definitions: dict[str, Any]) -> None:
    """Sets types that TFX's `_retrieve_class_path` knows. KFP sends inputs with an empty type."""
    for key, artifact_list in request["inputs"]["artifacts"].items():
        for artifact in artifact_list["artifacts"]:
            artifact["type"] = definitions["artifacts"][key]["artifactType"]
    for artifact in _artifacts(request["outputs"]):
        if tfx_type := _TFX_TYPES.get(artifact["type"].get("schemaTitle")):
            artifact["type"] = {"schemaTitle": tfx_type}


def _artifacts(*sections: dict[str, Any]) -> Sequence[dict[str, Any]]:
    artifact_lists = (value for section in sections for value in section["artifacts"].values())
    return [artifact for artifact_list in artifact_lists for artifact in artifact_list["artifacts"]]


def _staged_path(uri: str) -> str:
    scheme, _, rest = uri.partition("://")
    # This variable lets a spec run outside a pod, where /gcs, /minio and /s3 are not writable.
    root = os.environ.get("BERTLINE_STAGING_ROOT", "")
    return f"{root}{_STAGING_FOLDERS[scheme]}/{rest}" if scheme in _STAGING_FOLDERS else uri
