"""Compiles the pipeline with KubeflowV2DagRunner, and completes what it leaves out."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

import yaml
from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineDeploymentConfig
from tfx.dsl.experimental.conditionals.conditional import Cond
from tfx.orchestration.kubeflow.v2 import kubeflow_v2_dag_runner as runner
from tfx.orchestration.pipeline import Pipeline

from common.storage import replacing
from pipeline.inputs import Inputs
from pipeline.kubeflow.ends import NEW, Summary, Survey
from pipeline.kubeflow.step import blank, entry_point
from pipeline.pipeline import create_pipeline
from pipeline.settings import Settings

type Document = dict[str, Any]


def compile_job(settings: Settings) -> Document:
    """A PipelineJob, as Vertex takes it. KFP takes the `pipelineSpec` inside."""
    pipeline = _pipeline(settings)
    for step in pipeline.components:
        step.with_platform_config(_resources(settings, step.id))
    config = runner.KubeflowV2DagRunnerConfig(
        default_image=settings.image,
        default_commands=entry_point(settings),
        # The only schema that KFP accepts.
        use_pipeline_spec_2_1=True,
    )
    job = runner.KubeflowV2DagRunner(config).run(pipeline, write_out=False)
    spec = job["pipelineSpec"]
    for task in spec["root"]["dag"]["tasks"].values():
        # Their caches see no file's content, so a cached schedule would never train again.
        task["cachingOptions"] = {"enableCache": False}
    # Both consoles show numbers and pages only for these types.
    outputs = spec["components"]["summary"]["outputDefinitions"]["artifacts"]
    for name, kind in (("metrics", "system.Metrics"), ("report", "system.HTML")):
        outputs[name]["artifactType"] = {"schemaTitle": kind, "schemaVersion": "0.0.1"}
    if settings.target == "kfp" and settings.pipeline_root:
        spec["defaultPipelineRoot"] = settings.pipeline_root
    return job


def write_package(job: Document, settings: Settings, path: Path) -> None:
    documents = [job]
    if settings.target == "kfp":
        documents = [job["pipelineSpec"], *_kubernetes_platform(job["pipelineSpec"], settings)]
    with replacing(path) as file:
        file.write((json.dumps(job) if path.suffix == ".json" else yaml.safe_dump_all(documents)).encode())


def _pipeline(settings: Settings) -> Pipeline:
    """What `bertline run` finds out beforehand is left blank, for each step to fill in from Survey."""
    recorded = settings.model_dump_json(exclude_defaults=True)
    survey = Survey(settings=recorded).with_id("survey")
    blanks: dict[str, Any] = {
        field.name: blank(field.name) for field in dataclasses.fields(Inputs) if field.type == "str"
    }
    inputs = Inputs(**blanks)

    def surround(steps: Any) -> list[Any]:
        with Cond(survey.outputs["survey"].future()[0].custom_property(NEW) == 1):
            *earlier, pusher = steps()
            summary = Summary(pushed_model=pusher.outputs["pushed_model"], settings=recorded)
        return [survey, *earlier, pusher, summary.with_id("summary")]

    return create_pipeline(
        settings,
        inputs,
        blank("run"),
        name=str(settings.pipeline_name),
        root=settings.pipeline_root,
        surround=surround,
    )


def _resources(settings: Settings, step: Any) -> Any:
    spec = PipelineDeploymentConfig.PipelineContainerSpec.ResourceSpec()
    # With a training job, the step only waits for it.
    if step == "trainer" and settings.training_machines:
        return spec
    wanted = settings.resources_of(step)
    spec.cpu_limit, spec.memory_limit = wanted.cpus or 0, wanted.memory_gb or 0
    if wanted.gpus:
        spec.accelerator.type, spec.accelerator.count = wanted.gpu_type or "nvidia.com/gpu", wanted.gpus
    return spec


def _kubernetes_platform(spec: Document, settings: Settings) -> list[Document]:
    """The second YAML document, which TFX never writes."""
    pod = {
        "pvcMount": [{"constant": claim, "mountPath": path} for claim, path in settings.volumes.items()],
        "secretAsVolume": [
            {"secretName": name, "mountPath": path} for name, path in settings.secret_folders.items()
        ],
        "secretAsEnv": [
            {"secretName": name, "keyToEnv": [{"secretKey": key, "envVar": variable}]}
            for variable, source in settings.secret_variables.items()
            for name, key in [source.split("/")]
        ],
    }
    if not any(pod.values()):
        return []
    # Copies, or YAML would write aliases.
    executors = {label: json.loads(json.dumps(pod)) for label in spec["deploymentSpec"]["executors"]}
    return [{"platforms": {"kubernetes": {"deploymentSpec": {"executors": executors}}}}]
