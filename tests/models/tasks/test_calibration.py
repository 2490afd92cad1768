import numpy as np
import pytest
import scipy.special

from models.tasks.calibration import abstention_threshold, calibration_error
from models.tasks.classification import Classification
from models.tasks.multilabel import Multilabel


def overconfident(rng, rows, classes=5):
    logits = 3 * rng.normal(size=(rows, classes))
    return (4 * logits).astype(np.float32), np.argmax(logits + rng.gumbel(size=logits.shape), 1)


def test_a_temperature_from_validation_holds_on_other_rows():
    rng, task = np.random.default_rng(0), Classification(dict.fromkeys("abcde", 1))
    validation, (outputs, targets) = (
        task.objective.validate(*overconfident(rng, 2000)),
        overconfident(rng, 20_000),
    )
    raw, calibrated = (
        task.head.predictions(outputs, fit)["score"] for fit in ({"temperature": 1}, validation)
    )
    correct = outputs.argmax(1) == targets
    assert calibration_error(raw, correct) > 0.15 and calibration_error(calibrated, correct) < 0.02


def test_multilabel_is_calibrated_and_its_thresholds_select_the_same_labels():
    rng, task = np.random.default_rng(0), Multilabel(dict.fromkeys("abc", 1))
    logits = 2 * rng.normal(size=(5000, 3))
    outputs, targets = (
        (2 * logits).astype(np.float32),
        rng.random(logits.shape) < scipy.special.expit(logits),
    )
    validation = task.objective.validate(outputs, targets)
    predictions = task.head.predictions(outputs, validation)
    assert validation["temperature"] == pytest.approx(2, rel=0.1)
    micro_f1 = 2 * (predictions["selected"] & targets).sum() / (predictions["selected"].sum() + targets.sum())
    assert micro_f1 == pytest.approx(validation["micro_f1"], abs=1e-3)


def test_a_low_threshold_at_a_low_temperature_does_not_select_every_text():
    task, targets = Multilabel(dict.fromkeys("abcdefgh", 1)), np.tile(np.arange(400)[:, None] % 2 == 0, 8)
    targets[10:, 0] = False
    outputs = np.where(targets, 0.5, -0.5).astype(np.float32)
    outputs[:, 0] = np.where(targets[:, 0], -2, -7)
    validation = task.objective.validate(outputs, targets)
    assert 0 < validation["thresholds"][0] < 5e-7
    np.testing.assert_array_equal(task.head.predictions(outputs, validation)["selected"], targets)


def test_the_abstention_threshold_usually_reaches_the_target_without_overshooting():
    rng, precisions = np.random.default_rng(0), []
    for _ in range(200):
        confidence = rng.uniform(0.8, 1, 2000)
        threshold = abstention_threshold(confidence, rng.random(2000) < confidence, 0.95)
        precisions.append((1 + min(threshold, 1)) / 2)
    assert np.mean(np.array(precisions) >= 0.95) > 0.85 and np.median(precisions) < 0.965


def test_too_few_rows_or_tied_scores_give_no_threshold():
    assert abstention_threshold(np.linspace(0.9, 1, 30), np.ones(30, bool), 0.98) > 1
    assert abstention_threshold(np.ones(1000), np.arange(1000) < 900, 0.95) > 1
