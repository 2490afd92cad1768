"""`bertline kubeflow compile`, `run` and `schedule`, through the real SDKs."""

import functools
import json
import os
import signal
import subprocess
import sys
import time
import typing

import pytest
import yaml
from google.protobuf import json_format
from kfp.kubernetes import kubernetes_executor_config_pb2
from kfp.pipeline_spec import pipeline_spec_pb2

from common.digests import CODE_ROOT
from pipeline.kubeflow.settings import Step
from registry.records import Decision
from registry.serving_folder import ServingFolder
from tests.cli import Started, set_environment
from tests.pipeline.cluster import stand_ins

JOB = {"data": "gs://texts/weeks", "window": 4, "out": "gs://models/tickets", "image": "bertline:1"}


@pytest.fixture
def kubeflow(tmp_path):
    def call(action, settings, *options, expect=0, **environment):
        (tmp_path / "Weekly tickets.yaml").write_text(json.dumps(JOB | settings))
        prepare = functools.partial(set_environment, {"HOME": str(tmp_path), **environment})
        process = Started(
            "kubeflow", action, tmp_path / "Weekly tickets.yaml", *options, prepare=prepare
        ).wait()
        assert process.returncode == expect and "Traceback" not in process.stderr, process.stderr
        return process

    return call


@pytest.fixture(params=["kfp", "vertex"])
def service(request):
    with {"kfp": stand_ins.Kfp, "vertex": stand_ins.Vertex}[request.param]() as server:
        server.is_kfp = request.param == "kfp"
        server.settings = {"target": request.param, "service_account": "trainer"} | (
            {"kfp_host": server.url, "kfp_namespace": "team"}
            if server.is_kfp
            else {"vertex_endpoint": server.url, "project": "shop", "region": "europe-west4"}
        )
        yield server


def test_the_kfp_spec_fits_kfps_protos_and_holds_resources_volumes_and_secret_names(kubeflow, tmp_path):
    settings = {
        "resources": {"all": {"cpus": 2, "memory_gb": 16}, "trainer": {"memory_gb": 32, "gpus": 2}},
        "volumes": {"texts": "/mnt/texts"},
        "secret_variables": {"HF_TOKEN": "hub/token"},
        "secret_folders": {"gcp": "/secrets/gcp"},
        "pipeline_root": "s3://artifacts/bertline",
    }
    output = tmp_path / "spec.yaml"
    kubeflow(
        "compile", settings, "--target", "kfp", "--output", output, HF_TOKEN="s3cret-1", KFP_TOKEN="s3cret-2"
    )
    assert "s3cret" not in output.read_text()
    spec, platform = yaml.safe_load_all(output.read_text())

    parsed = json_format.ParseDict(spec, pipeline_spec_pb2.PipelineSpec())
    assert (parsed.schema_version, parsed.pipeline_info.name) == ("2.1.0", "bertline-weekly-tickets")
    assert parsed.default_pipeline_root == "s3://artifacts/bertline"
    assert set(parsed.root.dag.tasks) == set(typing.get_args(Step)) - {"all"}
    executors = json_format.ParseDict(
        spec["deploymentSpec"], pipeline_spec_pb2.PipelineDeploymentConfig()
    ).executors
    resources = {
        name: executors[component.executor_label].container.resources
        for name, component in parsed.components.items()
    }
    assert (resources["example-gen"].cpu_limit, resources["example-gen"].memory_limit) == (2, 16)
    trainer = resources.pop("trainer")
    assert (trainer.cpu_limit, trainer.memory_limit, trainer.accelerator.count) == (2, 32, 2)
    assert trainer.accelerator.type == "nvidia.com/gpu" and not any(
        limits.accelerator.count for limits in resources.values()
    )

    json_format.ParseDict(platform, pipeline_spec_pb2.PlatformSpec())
    pods = platform["platforms"]["kubernetes"]["deploymentSpec"]["executors"]
    assert set(pods) == set(executors)
    for pod in pods.values():
        config = json_format.ParseDict(pod, kubernetes_executor_config_pb2.KubernetesExecutorConfig())
        assert (config.pvc_mount[0].constant, config.secret_as_volume[0].mount_path) == (
            "texts",
            "/secrets/gcp",
        )
        assert config.secret_as_env[0].key_to_env[0].env_var == "HF_TOKEN"


def test_the_runner_script_compiles_for_vertex_with_dataflow(tmp_path):
    settings = {
        "beam": "dataflow",
        "project": "shop",
        "region": "europe-west4",
        "scratch": "gs://models/scratch",
    }
    (tmp_path / "job.yaml").write_text(json.dumps(JOB | settings))
    command = ["compile", "job.yaml", "--target", "vertex", "--output", "job.json"]
    subprocess.run([sys.executable, CODE_ROOT / "kubeflow_runner.py", *command], cwd=tmp_path, check=True)
    job = json_format.Parse((tmp_path / "job.json").read_text(), pipeline_spec_pb2.PipelineJob())
    assert job.runtime_config.gcs_output_directory == "gs://models/tickets/pipeline"
    executors = json_format.MessageToDict(job.pipeline_spec)["deploymentSpec"]["executors"]
    on_beam = {
        label.removesuffix("_executor"): executor["container"]["args"]
        for label, executor in executors.items()
        if "--runner=DataflowRunner" in executor["container"]["args"]
    }
    assert set(on_beam) >= {"example-gen", "statistics-gen", "transform", "predict", "evaluator"}
    assert {"--sdk_container_image=bertline:1", "--temp_location=gs://models/scratch"} < set(
        on_beam["predict"]
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"beam_args": ["--s3_secret_access_key=s3cret"]}, "beam_args holds a credential"),
        ({"data": "s3://me:s3cret@texts/weeks"}, "data holds a credential"),
        ({"notify": "curl https://chat.example/s3cret"}, "notify: name a program in the image"),
        ({"secret_variables": {"HF_TOKEN": "s3cret"}}, "secret_variables.HF_TOKEN: "),
        ({"label": "$(HOME)"}, "would take for a template"),
        ({"resources": {"trainr": {"cpus": 1}}}, "resources.trainr"),
        ({"target": "vertex", "resources": {"trainer": {"gpus": 1}}}, "needs a gpu_type"),
        ({"target": "vertex", "volumes": {"texts": "/mnt"}}, "volumes works only with --target kfp"),
        ({"beam": "flink"}, "KFP copies artifacts into each pod"),
        ({"beam": "dataflow"}, "needs image, project, region"),
        ({"out": "out"}, "the models are lost"),
        ({"force": True}, "would push every model"),
        ({"image": ""}, "Give --image"),
    ],
)
def test_bad_settings_are_refused_before_any_call(kubeflow, settings, cause):
    with stand_ins.Kfp() as server:
        endpoints = {"target": "kfp", "kfp_host": server.url, "vertex_endpoint": server.url}
        message = kubeflow("schedule", endpoints | settings, expect=2).stderr
    assert cause in message and "s3cret" not in message and not server.requests


def test_run_starts_an_uncached_run(kubeflow, service):
    started = kubeflow("run", service.settings, KFP_TOKEN="s3cret")
    [(name, run)] = service.runs.items()
    assert started.stdout == f"Started {name}\n" and "s3cret" not in json.dumps(run)
    if service.is_kfp:
        assert service.requests[-1].headers["authorization"] == "Bearer s3cret"
        assert (run["service_account"], service.experiments[0]["namespace"]) == ("trainer", "team")
    else:
        assert "authorization" not in service.requests[-1].headers
        assert run["serviceAccount"] == "trainer"
        assert run["runtimeConfig"]["gcsOutputDirectory"] == "gs://models/tickets/pipeline"
    tasks = run["pipeline_spec" if service.is_kfp else "pipelineSpec"]["root"]["dag"]["tasks"]
    assert not any(task["cachingOptions"].get("enableCache") for task in tasks.values())


def test_waiting_gives_the_exit_status_of_a_local_run(kubeflow, service, bucket):
    def state(name, **more):
        return {"state": name if service.is_kfp else f"PIPELINE_STATE_{name}", **more}

    def wait(expect):
        return kubeflow("run", service.settings, "--wait", expect=expect, STORAGE_EMULATOR_HOST=bucket.url)

    service.states = [state("RUNNING"), *([] if service.is_kfp else [503]), state("SUCCEEDED")]
    assert wait(0).stdout.endswith("Unchanged.\n") and not service.states
    service.states = [state("FAILED", error={"message": "The trainer ran out of memory."})]
    assert "ran out of memory" in wait(1).stderr

    class StatesThatRecordARejection(list):
        def pop(self, _):
            ServingFolder(JOB["out"]).record(
                Decision(status="rejected", reasons=["It is worse."], digest="", run="")
            )
            return state("SUCCEEDED")

    service.states = StatesThatRecordARejection()
    assert wait(3).stdout.endswith("Rejected.\n  It is worse.\n")


def test_a_schedule_replaces_one_of_the_same_name_on_any_page_and_never_overlaps(kubeflow, service):
    key = "display_name" if service.is_kfp else "displayName"
    service.schedules = {f"other-{number}": {key: f"bertline-weekly-tickets-{number}"} for number in range(5)}
    kubeflow("schedule", service.settings)
    assert "It replaces" in kubeflow("schedule", service.settings, "--cron", "30 2 * * 6-7").stdout
    assert len(service.schedules) == 6
    schedule = list(service.schedules.values())[-1]
    if service.is_kfp:
        assert schedule["trigger"] == {"cron_schedule": {"cron": "0 30 2 * * 0,6"}}
        assert (schedule["max_concurrency"], schedule["no_catchup"], len(service.experiments)) == (1, True, 1)
    else:
        assert (schedule["cron"], schedule["maxConcurrentActiveRunCount"]) == ("30 2 * * 0,6", "1")
        assert not schedule.get("allowQueueing")
        assert schedule["createPipelineJobRequest"]["pipelineJob"]["pipelineSpec"]["schemaVersion"] == "2.1.0"

    # A refusal at any call leaves a schedule active.
    for call, status, count in (("GET .*(runs|schedules)", 403, 6), ("POST", 400, 6), ("DELETE", 403, 7)):
        service.refusals = {call: status}
        message = kubeflow("schedule", service.settings, expect=1).stderr
        assert "Refused on purpose." in message and len(service.schedules) == count
    assert "is still there too" in message


def test_an_unreachable_service_is_reported(kubeflow, service):
    service.__exit__()
    assert "Cannot reach" in kubeflow("run", service.settings, expect=1).stderr


def test_a_training_job_that_fails_or_is_abandoned_ends_the_step():
    with stand_ins.Vertex() as vertex:
        location = {"project": "shop", "region": "europe-west4", "vertex_endpoint": vertex.url}
        gpus = {"resources": {"trainer": {"gpus": 2, "gpu_type": "NVIDIA_TESLA_T4"}}, "training_machines": 1}
        step = ["step", "--settings", json.dumps(JOB | location | gpus)]
        step += ["--executor_class_path", "tfx.components.trainer.executor.GenericExecutor"]
        step += ["--json_serialized_invocation_args", "{}", "--json_serialized_inputs_spec_args", "{}"]
        vertex.train = lambda _: lambda: {"state": "JOB_STATE_FAILED", "error": {"message": "No quota."}}
        failed = Started(*step).wait()
        assert failed.returncode == 1 and failed.stderr.endswith("failed: No quota.\n")
        [pool] = json.loads(vertex.requests[0].body)["jobSpec"]["workerPoolSpecs"]
        assert pool["machineSpec"]["acceleratorCount"] == 2

        vertex.jobs.clear()
        vertex.requests.clear()
        vertex.train = lambda _: lambda: {"state": "JOB_STATE_RUNNING"}
        waiting = Started(*step)
        while len(vertex.requests) < 2:
            assert waiting.returncode is None, waiting.stderr
            time.sleep(0.05)
        os.kill(waiting.process.pid, signal.SIGTERM)
        assert waiting.wait().returncode == 1 and not vertex.jobs
