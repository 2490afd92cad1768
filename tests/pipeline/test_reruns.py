"""Which steps run again after a change, and how an interrupted run resumes."""

import json
import os
import shutil
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from models.inference import predictor
from tests.cli import Started, bertline, run, steps_run
from tests.toys import messages, toy_weights, write_csv, write_encoder

pytestmark = pytest.mark.long

HEADER = ("text", "label", "channel")


def with_channel(rows):
    return [(*row, ("web", "app")[index % 2]) for index, row in enumerate(rows)]


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reruns") / "job"
    write_csv(folder / "data.csv", with_channel(messages(600)), HEADER)
    write_encoder(folder / "encoder", toy_weights(word_scale=0.001))
    settings = {
        "data": "data.csv",
        "out": "out",
        "encoder": "encoder",
        "slices": "channel",
        "checkpoint_seconds": 0,
    }
    (folder / "job.yaml").write_text(
        json.dumps(settings | {"learning_rate": 1e-3, "epochs": 8, "batch_size": 4, "patience": 8})
    )
    return folder


def signal_during_training(started, folder, signal_number):
    """Sends the signal after three fine-tuning checkpoints. Their optimizer state makes them large."""
    modification_times = set()
    while len(modification_times) < 3:
        assert started.process.is_alive(), started.stderr
        saved = [path.stat() for path in folder.glob("out/checkpoints/[!.]*")]
        modification_times |= {stat.st_mtime_ns for stat in saved if stat.st_size > 100_000}
        time.sleep(0.01)
    os.kill(started.process.pid, signal_number)
    return started.wait(60)


@pytest.fixture(scope="module")
def resumed(shared_folder):
    """The summary of a run that finished after being stopped by SIGKILL, SIGTERM and SIGINT in turn."""
    first = Started("run", shared_folder / "job.yaml")
    while "example-gen" not in first.stderr:
        assert first.process.is_alive(), first.stderr
        time.sleep(0.05)
    overlap = bertline("run", shared_folder / "job.yaml", expect=1)
    assert f"Another run (process {first.process.pid})" in overlap.stderr

    assert signal_during_training(first, shared_folder, signal.SIGKILL).returncode == -signal.SIGKILL
    for signal_number in (signal.SIGTERM, signal.SIGINT):
        stopped = signal_during_training(
            Started("run", shared_folder / "job.yaml"), shared_folder, signal_number
        )
        assert stopped.returncode == 1 and stopped.stderr.endswith("bertline: Stopped.\n")
    assert not (shared_folder / "out" / "serving").exists()
    summary = run(shared_folder / "job.yaml")
    shutil.copytree(shared_folder, shared_folder.with_name("snapshot"))
    return summary


@pytest.fixture
def folder(shared_folder, resumed):
    """The folder as the resumed run left it. It is restored in place, since TFX stores absolute paths."""
    shutil.rmtree(shared_folder)
    shutil.copytree(shared_folder.with_name("snapshot"), shared_folder)
    return shared_folder


def test_a_stopped_run_resumes_and_reaches_the_uninterrupted_model(folder, resumed):
    assert resumed["status"] == "pushed" and resumed["training"]["resumed_from_step"] > 2
    assert "transform" not in steps_run(resumed)
    uninterrupted = run(folder / "job.yaml", "--out", folder / "uninterrupted")
    assert uninterrupted["training"]["resumed_from_step"] == 0 and uninterrupted["training"][
        "kept"
    ].startswith("fine-tuning")
    texts = {"text": [text for text, _ in messages(30, seed=9)]}
    np.testing.assert_array_equal(
        *(predictor.predict(summary["model"], texts)["probabilities"] for summary in (resumed, uninterrupted))
    )
    slices = json.loads(Path(uninterrupted["report"]).with_suffix(".json").read_text())["gate"]["slices"]
    assert [data_slice["value"] for data_slice in slices if data_slice["by"] == "column channel"] == [
        "app",
        "web",
    ]


def test_a_new_gate_does_not_retrain(folder, resumed):
    must_pass = write_csv(folder / "must.csv", [messages(1)[0], (messages(3)[2][0], "delivery")])
    strict = run(folder / "job.yaml", "--set", f"must_pass={must_pass}", expect=3)
    assert strict["reasons"][0].startswith(f"It fails the must-pass examples on lines 3 of {must_pass}.")
    assert steps_run(strict) == {"live-model", "data-gate", "predict", "evaluator", "pusher"}

    mild = run(folder / "job.yaml", "--set", "floors.accuracy=0.5")
    assert (mild["status"], mild["model"]) == ("unchanged", resumed["model"])
    assert not {"transform", "trainer"} & steps_run(mild)


def test_a_warm_start_learns_a_new_class_and_is_not_pushed_again_after_a_rollback(folder):
    rows = messages(600) + messages(120, seed=1, topics=["account"])
    write_csv(folder / "data.csv", with_channel(rows), HEADER)
    command = [folder / "job.yaml", "--warm-start", "--epochs", 1]
    warm = run(*command)
    assert (warm["status"], warm["training"]["warm_started_from"]) == ("pushed", 1)
    assert predictor.predict(warm["model"], {"text": [rows[-1][0]]})["label"] == ["account"]

    bertline("rollback", folder / "out")
    write_csv(folder / "data.csv", with_channel(rows[::-1]), HEADER)
    retried = run(*command, expect=3)
    assert retried["reasons"][0].startswith(
        "A model trained on these very rows and settings was rolled back."
    )


def test_severe_drift_stops_before_training_unless_forced(folder):
    renamed = [(text, f"new {label}") for text, label in messages(600)]
    write_csv(folder / "data.csv", with_channel(renamed), HEADER)
    command = [folder / "job.yaml", "--freeze-encoder"]
    stopped = run(*command, expect=3)
    assert "label_map.billing=new billing" in stopped["reasons"][0] and "transform" not in stopped["seconds"]

    # The encoder's files are also replaced, at the same path.
    write_encoder(folder / "encoder", toy_weights(seed=1))
    forced = run(*command, "--force")
    assert forced["status"] == "pushed" and any(
        reason.startswith("Forced, although: The data lacks 3 classes") for reason in forced["reasons"]
    )
    assert "profile" in steps_run(forced) and "example-gen" not in steps_run(forced)
    assert json.loads(bertline("models", folder / "out", "--json").stdout)["versions"][0]["forced"]
