"""Runs the compiled spec step by step, as KFP and as Vertex would."""

import json

import numpy as np
import pytest

from common.storage import local_folder
from models.inference import predictor
from registry.serving_folder import ServingFolder
from tests.cli import Started, bertline, free_addresses, machine, run
from tests.pipeline.cluster import interpreter, stand_ins
from tests.toys import messages, write_csv

TEXTS = {"text": [text for text, _ in messages(30, seed=9)]}


def probabilities(out):
    serving = ServingFolder(out)
    with local_folder(serving.folder(serving.live())) as folder:
        return predictor.predict(str(folder), TEXTS)["probabilities"]


def write_job(folder, encoder, **settings):
    write_csv(folder / "weeks" / "week-1" / "rows.csv", messages(400))
    common = {
        "data": "weeks",
        "window": 1,
        "encoder": str(encoder),
        "epochs": 1,
        "dropout": 0,
        "image": "bertline:1",
    }
    (folder / "job.yaml").write_text(json.dumps(common | settings))
    return folder / "job.yaml"


def compiled(job, target):
    output = job.with_name("spec.yaml")
    finished = Started("kubeflow", "compile", job, "--target", target, "--output", output).wait()
    assert (finished.returncode, finished.stderr) == (0, "")
    return interpreter.load_spec(output)


def succeeded(results):
    for name, result in results.items():
        assert isinstance(result, dict), f"{name}: {result.stderr[-3000:]}"
    return results


@pytest.fixture(scope="module")
def local_run(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("local")
    return run(write_job(folder, encoder, out="out"))["metrics"], probabilities(folder / "out")


@pytest.mark.parametrize("target", ["vertex", "kfp"])
def test_pushed_then_unchanged_then_rejected(target, tmp_path, encoder, bucket, local_run):
    notifications = tmp_path / "notifications"
    hook = tmp_path / "hook"
    hook.write_text(f"#!/bin/sh\ncat >> {notifications}; echo >> {notifications}\n")
    hook.chmod(0o755)
    if target == "vertex":
        cluster, out, extra = interpreter.Vertex(tmp_path), "gs://models/tickets", {}
    else:
        cluster, out, extra = (
            interpreter.Kfp(tmp_path),
            str(tmp_path / "out"),
            {"volumes": {"work": str(tmp_path)}},
        )
    must_pass = write_csv(tmp_path / "must-pass.csv", [("refund my invoice charge", "billing")])
    job = write_job(tmp_path, encoder, out=out, notify=str(hook), must_pass=str(must_pass), **extra)
    spec = compiled(job, target)

    summary = succeeded(cluster.run(spec))["summary"]
    assert summary["metrics"]["type"]["schemaTitle"] == "system.Metrics"
    assert summary["metrics"]["metadata"]["status"] == "pushed"
    assert summary["metrics"]["metadata"]["accuracy"] == local_run[0]["accuracy"]
    assert summary["report"]["type"]["schemaTitle"] == "system.HTML"
    assert "<h1>Pushed</h1>" in cluster.path(summary["report"]).read_text()
    np.testing.assert_array_equal(probabilities(out), local_run[1])
    assert ServingFolder(out).manifest(1).onnx.precision == "float32"

    second = succeeded(cluster.run(spec))
    assert list(second) == ["survey"] and second["survey"]["survey"]["metadata"]["status"] == "unchanged"

    # A new week, found by the same spec, whose model fails a new must-pass example.
    rows = messages(600, seed=1)
    write_csv(tmp_path / "weeks" / "week-2" / "rows.csv", rows)
    write_csv(must_pass, [("refund my invoice charge", "bug")])
    third = succeeded(cluster.run(spec))["summary"]
    assert "<h1>Rejected</h1>" in cluster.path(third["report"]).read_text()
    report = ServingFolder(out).decision()
    assert (report.status, report.gate.reference) == ("rejected", "live model")
    assert [file.path.split("/")[-2] for file in report.data.files] == ["week-2"]
    assert list(cluster.run(spec)) == ["survey"]

    # Renamed classes stop the run at the data gate, once.
    write_csv(tmp_path / "weeks" / "week-3" / "rows.csv", [(text, f"new {label}") for text, label in rows])
    stopped = cluster.run(spec)
    assert stopped["data-gate"].returncode == 3 and "transform" not in stopped
    assert list(cluster.run(spec)) == ["survey"]

    write_csv(tmp_path / "weeks" / "week-4" / "rows.csv", [])
    assert cluster.run(spec)["example-gen"].stderr.count("has no rows") == 1
    calls = [json.loads(line) for line in notifications.read_text().splitlines()]
    assert [call["exit_status"] for call in calls] == [0, 0, 3, 0, 3, 0, 2]
    listing = json.loads(bertline("models", out, "--json").stdout)
    assert (listing["live"], listing["last_decision"]["status"]) == (1, "rejected")


def test_a_vertex_training_job_on_two_machines(tmp_path, encoder, bucket, local_run):
    def train(pools):
        chief, worker = free_addresses(2)
        cluster, processes = {"chief": [chief], "worker": [worker]}, []
        for kind, pool in zip(cluster, pools, strict=True):
            container = pool["containerSpec"]
            assert (container["imageUri"], int(pool["replicaCount"])) == ("bertline:1", 1)
            assert pool["machineSpec"] == {"machineType": "n1-standard-8"}
            prepare = machine(cluster, kind, 0, STORAGE_EMULATOR_HOST=bucket.url)
            processes.append(Started(*container["command"][1:], *container.get("args", []), prepare=prepare))

        def state():
            if failed := [process for process in processes if process.returncode]:
                return {"state": "JOB_STATE_FAILED", "error": {"message": failed[0].stderr[-300:]}}
            running = any(process.returncode is None for process in processes)
            return {"state": "JOB_STATE_RUNNING" if running else "JOB_STATE_SUCCEEDED"}

        return state

    with stand_ins.Vertex() as vertex:
        vertex.train = train
        location = {"project": "shop", "region": "europe-west4", "vertex_endpoint": vertex.url}
        job = write_job(tmp_path, encoder, out="gs://models/tickets", training_machines=2, **location)
        succeeded(interpreter.Vertex(tmp_path).run(compiled(job, "vertex")))
    assert len(vertex.jobs) == 1
    assert "2 machines" in ServingFolder("gs://models/tickets").manifest(1).training.hardware
    # The head's solver stops at another point when rounding differs.
    # test_multi_worker.py compares exact updates.
    np.testing.assert_array_equal(probabilities("gs://models/tickets").argmax(1), local_run[1].argmax(1))


def test_a_spec_whose_models_would_die_with_the_pod_refuses_to_run(tmp_path, encoder):
    job, output = write_job(tmp_path, encoder, out="out"), tmp_path / "spec.yaml"
    warned = bertline("kubeflow", "compile", job, "--target", "kfp", "--output", output)
    assert "will refuse to run in a pod" in warned.stderr
    [survey] = interpreter.Kfp(tmp_path).run(interpreter.load_spec(output)).values()
    assert survey.returncode == 2 and "the models are lost" in survey.stderr
