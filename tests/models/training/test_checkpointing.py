import dataclasses

import numpy as np
import pytest

from models.training.checkpointing import TrainingCheckpoints, TrainingState
from models.training.frozen import FrozenStart, OutOfFoldPredictions
from models.training.loop import Attempt, Candidate, Schedule


@pytest.fixture
def state():
    kernel = np.random.default_rng(0).normal(size=(3, 2)).astype(np.float32).T
    metrics = {"loss": 1 / 3, "thresholds": [0.1, 0.7], "longest_answer": 30}
    model = Candidate("head", {"head/output/kernel": kernel}, metrics, np.zeros((2, 0)), np.arange(2))
    start = FrozenStart(model, 12.5, (OutOfFoldPredictions(np.arange(2), kernel, np.array([True, False])),))
    attempts = [
        Attempt("first", Schedule(2, 1.0, 2), finished=True, collapse="NaN", losses=[np.inf, np.nan]),
        Attempt("retry", Schedule(2, 0.2, 2), step=7, best=model, epoch_metrics={1: metrics}),
    ]
    return TrainingState(start, attempts, [kernel, np.array(3, np.float32)])


def test_a_checkpoint_restores_every_value_and_type_without_pickle(state, tmp_path):
    TrainingCheckpoints(str(tmp_path / "state")).save(state)
    loaded = TrainingCheckpoints(str(tmp_path / "state")).load()
    np.testing.assert_equal(dataclasses.asdict(loaded), dataclasses.asdict(state))
    assert repr(loaded) == repr(state)
    with np.load(tmp_path / "state", allow_pickle=False) as entries:
        assert not any(array.dtype.hasobject for array in entries.values())


def test_a_scalar_variable_keeps_its_type(state, tmp_path):
    checkpoints = TrainingCheckpoints(str(tmp_path / "state"))
    checkpoints.save(dataclasses.replace(state, variables=[np.float32(0.1)]))
    np.testing.assert_array_equal(checkpoints.load().variables[0], np.float32(0.1), strict=True)


@pytest.mark.parametrize(
    "damage",
    [lambda _: b"", lambda _: bytes(4), lambda content: content[:-1], lambda content: b"?" + content[1:]],
    ids=["empty", "zeros", "truncated", "changed"],
)
def test_a_damaged_checkpoint_is_ignored(state, tmp_path, damage):
    checkpoints = TrainingCheckpoints(str(path := tmp_path / "state"))
    checkpoints.save(state)
    path.write_bytes(damage(path.read_bytes()))
    assert checkpoints.load() is None


def test_nothing_is_saved_before_the_interval_has_passed(state, tmp_path):
    for interval_seconds, is_saved in ((1e9, False), (0, True)):
        TrainingCheckpoints(str(tmp_path / "state"), interval_seconds).save_if_due(lambda: state)
        assert (tmp_path / "state").exists() == is_saved
