import dataclasses

import numpy as np
import pytest

from common.errors import InputError
from evaluation.data_gate.checks import check_gate_settings
from evaluation.data_gate.drift import check_drift
from evaluation.gate import CLASS, Evidence, apply_rules
from evaluation.paired import PairedComparison
from evaluation.settings import GateSettings
from models.tasks.classification import Classification
from preprocessing.label_names import LabelMap
from tests.records import toy_manifest

ROWS, DISAGREEMENT, TRIALS = 1000, 0.08, 2000


def evidence(candidate, live=None, classes=None, trivial=None, shortfall=0.0):
    trivial = np.zeros_like(candidate) if trivial is None else trivial
    reference = trivial if live is None else live
    names = [] if classes is None else np.unique(classes)
    return Evidence(
        metric="accuracy",
        metrics={"accuracy": candidate.mean()},
        trivial_model="the majority class",
        against_trivial=PairedComparison.of(candidate, trivial),
        against_live=None if live is None else PairedComparison.of(candidate, live),
        slices={
            (CLASS, str(name)): PairedComparison.of(candidate[classes == name], reference[classes == name])
            for name in names
        },
        shortfall=shortfall,
    )


def failures(*arguments, settings=None, **options):
    return apply_rules(evidence(*arguments, **options), settings or GateSettings()).faults


def correct_rows(count, rows=ROWS, start=0):
    """Returns row scores that are 1 for `count` rows from `start` on, and 0 elsewhere."""
    return np.roll(np.arange(rows) < count, start).astype(float)


def rejection_rate(classes, loss):
    rng, rejected = np.random.default_rng(classes), 0
    probabilities = [(DISAGREEMENT - loss) / 2, (DISAGREEMENT + loss) / 2, 0.85, 0.15 - DISAGREEMENT]
    for _ in range(TRIALS):
        # The outcomes: only the candidate is right, only the live model is, both are, or neither is.
        outcomes = rng.choice(4, ROWS, p=probabilities)
        candidate, live = np.isin(outcomes, (0, 2)).astype(float), np.isin(outcomes, (1, 2)).astype(float)
        rejected += bool(failures(candidate, live, rng.integers(classes, size=ROWS)))
    return rejected / TRIALS


@pytest.mark.parametrize("classes", [5, 77])
def test_simulated_error_rates(classes):
    equal_rejected, worse_accepted = rejection_rate(classes, 0), 1 - rejection_rate(classes, 0.03)
    print(f"{classes} classes: equal rejected {equal_rejected:.1%}, worse accepted {worse_accepted:.1%}")
    assert equal_rejected <= 0.10
    assert worse_accepted <= 0.05


@pytest.mark.parametrize("fresh_rows", [True, False])
def test_simulated_26_weeks_of_equal_models(fresh_rows):
    rng, rejected = np.random.default_rng(0), []

    def model():
        # Any two of these disagree on half of the 160 hard rows.
        return np.concatenate([np.ones(840), rng.integers(2, size=160)])

    for _ in range(200):
        live, shortfall = model(), 0.0
        for _ in range(26):
            candidate, live = model(), model() if fresh_rows else live
            verdict = apply_rules(evidence(candidate, live, shortfall=shortfall), GateSettings())
            rejected.append(bool(verdict.faults))
            if not verdict.faults:
                live, shortfall = candidate, verdict.shortfall
    print(f"fresh rows {fresh_rows}: rejected {np.mean(rejected):.1%}")
    assert np.mean(rejected) <= 0.10


def test_a_first_model_must_beat_the_majority_class():
    task, labels = Classification({"ok": 950, "spam": 50}), ["ok"] * 95 + ["spam"] * 5
    trivial = task.metrics.trivial_scores({}, {"label": labels})
    assert "does not beat the majority class (95.0%)" in failures(trivial, trivial=trivial)[0]
    assert failures(correct_rows(97, 100), trivial=trivial)
    assert not failures(correct_rows(100, 100), trivial=trivial)
    # The majority is that of the test rows, whatever it was in training.
    assert task.metrics.trivial_scores({}, {"label": ["ok"] * 47 + ["spam"] * 53}).mean() == 0.53


def test_small_losses_do_not_add_up():
    live, shortfall, accepted = 900, 0.0, 0
    for _ in range(20):
        verdict = apply_rules(
            evidence(correct_rows(live - 5, start=40), correct_rows(live), shortfall=shortfall),
            GateSettings(),
        )
        if not verdict.faults:
            live, shortfall, accepted = live - 5, verdict.shortfall, accepted + 1
    assert accepted == 5 and "earlier small losses" in verdict.faults[0]
    recovered = apply_rules(
        evidence(correct_rows(905), correct_rows(live), shortfall=shortfall), GateSettings()
    )
    assert (recovered.faults, recovered.shortfall) == ([], 0)


def test_a_tie_on_mislabelled_test_rows_is_rejected_but_a_gain_on_harder_rows_is_not():
    def run_gate(candidate, live):
        measured = dataclasses.replace(evidence(candidate, live), live_record=(500, 0.93))
        return apply_rules(measured, GateSettings()).faults

    assert "labels may be wrong" in run_gate(correct_rows(600, start=30), correct_rows(600))[0]
    assert not run_gate(correct_rows(700), correct_rows(600))
    assert not run_gate(correct_rows(900, start=30), correct_rows(900))


def test_a_forced_push_resets_the_shortfall():
    measured = evidence(correct_rows(800), correct_rows(900))
    assert apply_rules(measured, GateSettings()).shortfall == pytest.approx(0.1)
    forced = apply_rules(measured, GateSettings(force=True))
    assert forced.faults and forced.shortfall == 0


def test_a_regression_on_one_class_is_caught_although_overall_accuracy_is_equal():
    classes = np.repeat(np.arange(20), 50)
    [failure] = failures(correct_rows(975, start=25), (np.arange(ROWS) % 40 != 39).astype(float), classes)
    assert failure.startswith("On class '0' (50 rows) it is worse than the live model")


def test_floors():
    candidate, classes = correct_rows(900), np.repeat(["a", "b", "c"], [898, 4, 98])
    assert failures(candidate, settings=GateSettings(floors={"accuracy": 0.95})) == [
        "Its accuracy of 90.0% is under the floor of 95.0%. Improve the data, try `bertline tune`, or lower "
        "floors.accuracy."
    ]
    assert not failures(candidate, settings=GateSettings(floors={"accuracy": 0.9}))
    # Class 'b' has two of four rows right, which does not prove that it is under 80%.
    [failure] = failures(candidate, classes=classes, settings=GateSettings(class_floor=0.8))
    assert failure.startswith("On class 'c'")


def test_ceilings():
    measured = dataclasses.replace(evidence(correct_rows(900)), metrics={"accuracy": 0.9, "ece": 0.08})
    assert (
        apply_rules(measured, GateSettings(ceilings={"ece": 0.05}))
        .faults[0]
        .startswith("Its ece of 0.08 is over")
    )
    assert not apply_rules(measured, GateSettings(ceilings={"ece": 0.08})).faults
    with pytest.raises(ValueError, match=r"ceilings\.mae"):
        GateSettings(floors={"mae": 0.5})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"floors": {"f1": 0.5}}, "f1 needs positive_class"),
        ({"floors": {"coverage": 0.5}}, "coverage needs target_precision"),
        ({"ceilings": {"mae": 2}}, "It has accuracy, macro_f1, ece"),
        ({"positive_class": "d"}, "there is no class 'd'"),
    ],
)
def test_a_limit_that_cannot_be_checked_is_refused(settings, cause):
    task = Classification(dict.fromkeys("abc", 5))
    with pytest.raises(InputError, match=cause):
        check_gate_settings(task, GateSettings(**settings))
    check_gate_settings(task, GateSettings(floors={"f1": 0.5}, positive_class="B"))


def test_new_classes_must_not_lower_the_score_overall_or_on_the_old_classes():
    def run_gate(candidate, live, restricted):
        known = PairedComparison.of(restricted, live[: len(restricted)])
        return apply_rules(
            dataclasses.replace(evidence(candidate, live), on_known_classes=known), GateSettings()
        )

    # The last 200 rows are of new classes, and 40 old rows are wrongly predicted as those.
    live = correct_rows(700)
    verdict = run_gate(correct_rows(860, start=-200), live, correct_rows(700, 800))
    assert not verdict.faults and verdict.merits[1].startswith(
        "Among the classes that both know, it is within"
    )
    assert "cost more than they gain" in run_gate(correct_rows(650), live, correct_rows(700, 800)).faults[0]
    assert "is worse" in run_gate(correct_rows(860, start=-200), live, correct_rows(660, 800)).faults[0]


def test_the_positive_class_is_the_rarer_one_unless_it_is_named():
    task = Classification({"fraud": 50, "legit": 950})
    labels = {"label": ["fraud"] * 4 + ["legit"] * 96}
    predictions = {"label": np.array(["fraud"] * 3 + ["legit"] * 95 + ["fraud"] * 2), "score": np.ones(100)}
    metrics = task.metrics.compute(predictions, labels)
    assert (task.metrics.positive_class, metrics["positive_precision"], metrics["positive_recall"]) == (
        "fraud",
        0.6,
        0.75,
    )
    assert metrics["f1"] == pytest.approx(2 / 3)
    assert task.with_positive_class("Legit").metrics.compute(predictions, labels)["f1"] == pytest.approx(
        188 / 191
    )
    assert Classification({"no": 5, "yes": 5}).metrics.positive_class == "yes"


def test_the_score_interval_is_the_wilson_interval():
    assert PairedComparison.of(correct_rows(81, 263), correct_rows(0, 263)).interval() == pytest.approx(
        (0.2553, 0.3662), abs=1e-4
    )


def test_metrics_compare_labels_by_name():
    task = Classification({"no": 5, "yes": 3})
    predictions = {"label": np.array(["Yes", "no", "gone", "yes"]), "score": np.array([0.9, 0.9, 0.5, 0.5])}
    metrics = task.metrics.compute(predictions, {"label": ["yes", "no", "yes", "no"]})
    expected = dict.fromkeys(("accuracy", "f1", "positive_precision", "positive_recall"), 0.5)
    assert metrics == pytest.approx(expected | {"macro_f1": (0.5 + 2 / 3) / 3, "ece": 0.3})


def profile(labels=None, digest="one", **tokens):
    labels = labels or {"a": 500, "b": 500}
    data = {"rows": {"train": sum(labels.values())}}
    return toy_manifest(label_counts=labels, encoder={"digest": digest}, data=data, tokens=tokens)


@pytest.mark.parametrize(
    ("new", "phrase", "severe"),
    [
        (profile({"a": 750, "b": 250}), "mix of labels", False),
        (profile({"a": 9990, "b": 10}), "'a' rose from 50% to 100%", False),
        (profile({"a": 50, "b": 50}), "100 training rows, down from 1,000", True),
        (profile(median_length=20), "median text has 20 tokens", False),
        (profile(median_length=90), "median text has 90 tokens", True),
        (profile(unknown_share=0.08), "8.0% of tokens are unknown", True),
        (profile(vocabulary_counts=[9500, 500]), "vocabulary has shifted", True),
    ],
)
def test_drift(new, phrase, severe):
    assert [
        finding.severe for finding in check_drift(new, profile(), LabelMap({})) if phrase in finding.message
    ] == [severe]


@pytest.mark.parametrize(
    ("mean", "std", "expected"),
    [
        (3.1, 2.1, []),
        (4, 2, [("The labels' mean is 4; it was 3.", False)]),
        (3, 9, [("The labels' standard deviation is 9; it was 2. Check that", True)]),
    ],
)
def test_drift_of_numeric_labels(mean, std, expected):
    new, live = (
        profile().model_copy(update={"task": "regression", "label_counts": {}, "task_options": statistics})
        for statistics in ({"mean": mean, "spread": std}, {"mean": 3, "spread": 2})
    )
    for finding, (start, severe) in zip(check_drift(new, live, LabelMap({})), expected, strict=True):
        assert finding.message.startswith(start) and finding.severe == severe


def test_sampling_noise_and_another_vocabulary_are_not_drift():
    rng = np.random.default_rng(0)
    first, second = (profile(vocabulary_counts=rng.multinomial(600, [1 / 128] * 128)) for _ in range(2))
    assert check_drift(first, second, LabelMap({})) == []
    assert check_drift(profile(digest="two", vocabulary_counts=[1, 9999]), profile(), LabelMap({})) == []


def test_the_validation_loss_does_not_depend_on_the_outputs_scale():
    task, targets = Classification({"a": 1, "b": 1}), np.arange(200) % 2
    outputs = np.eye(2)[targets] * 2 + np.random.default_rng(0).normal(size=(200, 2))
    plain, scaled = task.objective.validate(outputs, targets), task.objective.validate(100 * outputs, targets)
    assert scaled["loss"] == pytest.approx(plain["loss"], abs=1e-4)
    assert scaled["temperature"] == pytest.approx(100 * plain["temperature"], rel=1e-3)


def test_predicting_one_class_is_a_collapse_only_if_the_logits_are_uninformative():
    task, targets = Classification({"a": 9, "b": 1}), (np.arange(100) < 10).astype(int)
    constant = np.tile([2.0, 0.0], (100, 1))
    assert task.objective.detect_collapse(constant, targets) == "it predicts 'a' for every text"
    assert task.objective.detect_collapse(constant + np.outer(targets, [0, 1.9]), targets) is None
    assert task.objective.detect_collapse(constant, np.zeros(100, int)) is None
