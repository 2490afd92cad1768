"""The first and last steps on a cluster. They do what `bertline run` does before and after the pipeline."""

import dataclasses

from tfx import types
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.experimental.simple_artifacts import File, Metrics
from tfx.types.standard_artifacts import HyperParameters, PushedModel

from common.progress import log
from common.storage import storage_path, write_file
from components import artifacts
from pipeline import outcome
from pipeline.inputs import inspect_inputs
from pipeline.kubeflow.checks import check_in_pod
from pipeline.privacy import RUN_FOLDERS, make_private
from pipeline.settings import Settings
from registry.records import Decision
from registry.serving_folder import new_run_id

# The property of Survey's output that decides whether the other steps run.
NEW = "new"


@component
def Survey(survey: OutputArtifact[HyperParameters], settings: Parameter[str]) -> None:
    parsed_settings = Settings.model_validate_json(settings)
    check_in_pod(parsed_settings)
    if parsed_settings.private_folders:
        make_private(parsed_settings.out, RUN_FOLDERS)
    inputs = inspect_inputs(parsed_settings)
    unchanged = outcome.summary_if_unchanged(parsed_settings, inputs)
    artifacts.write_json(survey.uri, "survey.json", {})
    for name, value in (dataclasses.asdict(inputs) | {"run": new_run_id()}).items():
        survey.set_string_custom_property(name, str(value))
    survey.set_int_custom_property(NEW, int(not unchanged))
    if unchanged:
        _publish_summary(parsed_settings, outcome.finish_run(parsed_settings, {}) | unchanged, survey)
    else:
        outcome.prune_checkpoints(parsed_settings.out, keep_newest=2)


@component
def Summary(
    pushed_model: InputArtifact[PushedModel],
    metrics: OutputArtifact[Metrics],
    report: OutputArtifact[File],
    settings: Parameter[str],
) -> None:
    parsed_settings = Settings.model_validate_json(settings)
    decision = artifacts.read_record(Decision, pushed_model.uri, artifacts.DECISION)
    summary = outcome.finish_run(parsed_settings, {}, decision)
    page = storage_path(summary["report"])
    write_file(report.uri, page.read_bytes() if page.exists() else b"The report is missing.")
    artifacts.write_json(metrics.uri, "summary.json", summary)
    for name, value in summary["metrics"].items():
        metrics.set_float_custom_property(name, value)
    _publish_summary(parsed_settings, summary, metrics)


def _publish_summary(settings: Settings, summary: outcome.Summary, artifact: types.Artifact) -> None:
    artifact.set_string_custom_property("status", summary["status"])
    artifact.set_string_custom_property("reasons", " ".join(summary["reasons"])[:2000])
    log.info("%s", outcome.describe(summary))
    outcome.notify(settings, summary, outcome.EXIT_STATUS[summary["status"]])
