import numpy as np

from evaluation.comparison import Comparison, OtherModel
from evaluation.model_outputs import ModelOutputs
from models.tasks.classification import Classification


def ragged(*rows):
    return np.fromiter(rows, object)


def assert_identical(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    for value, expected_value in zip(actual.flat, expected.flat, strict=True):
        if isinstance(expected_value, np.ndarray):
            assert_identical(value, expected_value)
        else:
            np.testing.assert_equal(value, expected_value)


def test_stored_predictions_keep_their_values_types_and_shapes():
    predictions = {
        "label": np.array(["café\0", "b"], object),
        "labels": np.broadcast_to(np.array(["a", "b", "c"], object), (2, 3)),
        "tokens": np.array([["a", "b"], ["a", "c"]], object),
        "probabilities": np.array([[0.1, np.nan], [1e-40, 1]], np.float32).T,
        "abstain": np.array([True, False]),
        "types": ragged(np.array(["person"], object), np.array([], object)),
        "starts": ragged(np.array([3], np.int32), np.array([4], np.int32)),
        "scores": ragged(np.zeros(0, np.float32), np.ones((1, 2), np.float32)),
    }
    task, rows = Classification({"a": 1, "b": 1}), {"text": ["x", "y"], "key": [2**63 - 1, -1]}
    comparison = Comparison(task, rows, predictions, OtherModel(predictions, []), 3, 4)
    stored = ModelOutputs(comparison, False, teacher=predictions, must_pass=(rows, predictions)).to_bytes()
    loaded = ModelOutputs.from_bytes(stored, task)
    assert loaded.comparison.rows == rows and loaded.comparison.notes() == comparison.notes()
    assert loaded.baseline is None and loaded.latency_ms is None
    for copy in (loaded.comparison.predictions, loaded.comparison.other_predictions, loaded.must_pass[1]):
        assert list(copy) == list(predictions)
        for name, values in predictions.items():
            assert_identical(copy[name], values)
