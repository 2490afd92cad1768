"""Compiles the pipeline with TFX's KubeflowV2DagRunner, and adds what that runner leaves out."""

import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import yaml
from kfp.pipeline_spec.pipeline_spec_pb2 import PipelineDeploymentConfig
from tfx.dsl.experimental.conditionals.conditional import Cond
from tfx.orchestration.kubeflow.v2 import kubeflow_v2_dag_runner as runner
from tfx.orchestration.pipeline import Pipeline

from common.storage import atomic_write
from pipeline.inputs import Inputs
from pipeline.kubeflow.placeholders import placeholder
from pipeline.kubeflow.survey_and_summary import NEW, Summary, Survey
from pipeline.pipeline import Steps, create_pipeline
from pipeline.settings import Settings

type Document = dict[str, Any]


def compile_job(settings: Settings) -> Document:
    """Returns a PipelineJob in Vertex's format. KFP takes only the `pipelineSpec` inside it."""
    pipeline = _cluster_pipeline(settings)
    for step in pipeline.components:
        step.with_platform_config(_resource_spec(settings, step.id))
    config = runner.KubeflowV2DagRunnerConfig(
        default_image=settings.image,
        default_commands=["bertline", "step", "--settings", settings.model_dump_json(exclude_defaults=True)],
        # The only schema that KFP accepts.
        use_pipeline_spec_2_1=True,
    )
    job: Document = runner.KubeflowV2DagRunner(config).run(pipeline, write_out=False)
    spec = job["pipelineSpec"]
    for task in spec["root"]["dag"]["tasks"].values():
        # KFP's and Vertex's caches ignore file contents, so a cached schedule would never train again.
        task["cachingOptions"] = {"enableCache": False}
    # The KFP and Vertex consoles display metrics and HTML only for these artifact types.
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
    with atomic_write(path) as file:
        file.write((json.dumps(job) if path.suffix == ".json" else yaml.safe_dump_all(documents)).encode())


def _cluster_pipeline(settings: Settings) -> Pipeline:
    """Returns the pipeline between Survey and Summary, with placeholders for the digests of its inputs."""
    settings_json = settings.model_dump_json(exclude_defaults=True)
    survey = Survey(settings=settings_json).with_id("survey")
    placeholders: dict[str, Any] = {
        field.name: placeholder(field.name) for field in dataclasses.fields(Inputs) if field.type is str
    }
    inputs = Inputs(**placeholders)

    def wrap_steps(create_steps: Callable[[], Steps]) -> Steps:
        with Cond(survey.outputs["survey"].future()[0].custom_property(NEW) == 1):
            *earlier, pusher = create_steps()
            summary = Summary(pushed_model=pusher.outputs["pushed_model"], settings=settings_json)
        return [survey, *earlier, pusher, summary.with_id("summary")]

    return create_pipeline(
        settings,
        inputs,
        placeholder("run"),
        name=str(settings.pipeline_name),
        root=settings.pipeline_root,
        wrap_steps=wrap_steps,
    )


def _resource_spec(settings: Settings, step: Any) -> Any:
    spec = PipelineDeploymentConfig.PipelineContainerSpec.ResourceSpec()
    # With a separate training job this step only waits, so it needs no resources.
    if step == "trainer" and settings.training_machines:
        return spec
    resources = settings.resources_of(step)
    spec.cpu_limit, spec.memory_limit = resources.cpus or 0, resources.memory_gb or 0
    if resources.gpus:
        spec.accelerator.type, spec.accelerator.count = resources.gpu_type or "nvidia.com/gpu", resources.gpus
    return spec


def _kubernetes_platform(spec: Document, settings: Settings) -> list[Document]:
    """Returns the second YAML document, for volumes and secrets, if one is needed. TFX never writes it."""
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
    # Each executor gets a copy, because YAML would write a shared object as an alias.
    executors = {label: json.loads(json.dumps(pod)) for label in spec["deploymentSpec"]["executors"]}
    return [{"platforms": {"kubernetes": {"deploymentSpec": {"executors": executors}}}}]
