"""Tests of `bertline run` on two real processes that TF_CONFIG connects."""

import json
import time

import numpy as np
import pytest

from common.errors import InputError
from models.hardware import detect_hardware
from models.inference import predictor
from models.settings import TrainingSettings
from models.training import multi_worker
from models.training.job import Job, JobPaths
from models.training.learner import Learner
from models.training.loop import Schedule
from models.training.recipe import compact_embeddings
from tests.cli import FORKS, Started, free_addresses, machine
from tests.models.training.test_training import ClassifierJob, train_on_uneven_batches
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


class ThreeSteps(Job):
    def run(self, folders, strategy=None):
        weights, _, (data, _) = compact_embeddings(self.backbone, self.pretrained, self.splits, self.settings)
        hardware = detect_hardware(self.settings, 32, strategy)
        learner = Learner(self.backbone, self.backbone.task, weights, hardware, self.settings)
        return hardware.devices, train_on_uneven_batches(learner, data)


def run_machine(prepare, job, results):
    prepare()
    results.put(
        multi_worker.run_as_chief(job, JobPaths("unused", "unused")) if job else multi_worker.run_as_worker()
    )


def test_two_workers_give_the_same_update_as_one_on_uneven_batches(encoder):
    toy = ClassifierJob(encoder)
    job = ThreeSteps(toy.backbone, toy.weights, toy.splits, TrainingSettings(), Schedule(1, 1e-3, 1))
    cluster, results = {"worker": free_addresses(2)}, [FORKS.Queue(), FORKS.Queue()]
    for index, machine_job in enumerate((job, None)):
        FORKS.Process(
            target=run_machine, args=(machine(cluster, "worker", index), machine_job, results[index])
        ).start()
    (devices, distributed), worker_trained = (queue.get(timeout=180) for queue in results)
    assert devices == "CPU on each of 2 machines" and worker_trained
    for name, value in job.run(None)[1].items():
        np.testing.assert_allclose(distributed[name], value, atol=2e-5, err_msg=name)


def test_two_workers_fail_together_and_resume(job):
    chief, worker = start(job)
    while not [path for path in job.parent.glob("out/checkpoints/[!.]*") if path.stat().st_size > 100_000]:
        assert chief.returncode is None, chief.stderr
        time.sleep(0.01)
    worker.process.kill()
    assert chief.wait(90).returncode == 1 and "Start them all again" in chief.stderr
    assert not (job.parent / "out" / "serving").exists()

    chief, worker = (process.wait() for process in start(job))
    assert (chief.returncode, worker.returncode) == (0, 0), chief.stderr + worker.stderr
    summary = json.loads(chief.stdout)
    assert summary["training"]["resumed_from_step"] > 0 and "2 machines" in summary["training"]["hardware"]
    assert summary["status"] == "pushed" and summary["training"]["kept"].startswith("fine-tuning")
    texts, labels = zip(*messages(60, seed=9), strict=True)
    assert np.mean(predictor.predict(summary["model"], {"text": texts})["label"] == labels) > 0.8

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
            multi_worker.role()
    else:
        assert multi_worker.role() == role
