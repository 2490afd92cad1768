"""`bertline run` on two real processes that TF_CONFIG joins."""

import json
import time

import numpy as np
import pytest

from models import machines, predictor
from preprocessing.errors import InputError
from tests.commands import Started, free_addresses, machine, run
from tests.toys import messages, toy_weights, write_csv, write_encoder


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("machines")
    write_csv(folder / "data.csv", messages(295))
    write_encoder(folder / "encoder", toy_weights(word_scale=0.001))
    settings = {"data": "data.csv", "out": "out", "encoder": "encoder", "checkpoint_seconds": 0, "dropout": 0}
    schedule = {"learning_rate": 1e-3, "epochs": 6, "patience": 6, "batch_size": 5}
    (folder / "job.yaml").write_text(json.dumps(settings | schedule))
    return folder / "job.yaml"


def start(job):
    cluster = {"worker": free_addresses(2)}
    chief = Started("run", job, "--json", prepare=machine(cluster, "worker", 0))
    return chief, Started("run", prepare=machine(cluster, "worker", 1))


def test_two_workers_fail_together_resume_and_match_one(job):
    chief, worker = start(job)
    while not [path for path in job.parent.glob("out/checkpoints/[!.]*") if path.stat().st_size > 100_000]:
        assert chief.returncode is None, chief.stderr
        time.sleep(0.01)
    worker.process.kill()
    assert chief.wait(90).returncode == 1 and "Start them all again" in chief.stderr
    assert not (job.parent / "out" / "serving").exists()

    chief, worker = (process.wait() for process in start(job))
    assert (chief.returncode, worker.returncode) == (0, 0), chief.stderr + worker.stderr
    together, alone = json.loads(chief.stdout), run(job, "--out", job.parent / "alone")
    assert together["training"]["resumed_from_step"] > 0 and "2 machines" in together["training"]["hardware"]
    # Batches of five are shared three to two, and the last one leaves a worker with nothing.
    assert together["rows"]["train"] % 10 == 1 and together["training"]["kept"].startswith("fine-tuning")
    texts = {"text": [text for text, _ in messages(30, seed=9)]}
    np.testing.assert_allclose(
        *(predictor.predict(one["model"], texts)["probabilities"] for one in (together, alone)), atol=1e-3
    )

    chief, worker = (process.wait() for process in start(job))
    assert json.loads(chief.stdout)["status"] == "unchanged"
    assert worker.returncode == 0 and "nothing to train" in worker.stderr


@pytest.mark.parametrize(
    ("cluster", "task", "role"),
    [
        ({"chief": ["a:1"]}, ("chief", 0), None),
        ({"chief": ["a:1"], "worker": ["b:1"]}, ("chief", 0), "chief"),
        ({"chief": ["a:1"], "worker": ["b:1"]}, ("worker", 0), "worker"),
        ({"worker": ["a:1", "b:1"]}, ("worker", 0), "chief"),
        ({"worker": ["a:1", "b:1"]}, ("worker", 2), InputError),
        ({"worker": ["a:1"], "ps": ["b:1"]}, ("worker", 0), InputError),
        ("a:1", ("worker", 0), InputError),
    ],
)
def test_the_role_comes_from_tf_config(monkeypatch, cluster, task, role):
    monkeypatch.setenv(
        "TF_CONFIG", json.dumps({"cluster": cluster, "task": {"type": task[0], "index": task[1]}})
    )
    if role is InputError:
        with pytest.raises(InputError, match="TF_CONFIG must read like"):
            machines.role()
    else:
        assert machines.role() == role
