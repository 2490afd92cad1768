"""Distillation from a pushed model, bfloat16 serving, and `bertline export`."""

import json

import numpy as np
import onnxruntime
import pytest
import tokenizers

from models.encoders.checkpoint import open_checkpoint
from models.inference import predictor
from tests.cli import Started, run
from tests.toys import messages, write_csv

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("teacher")
    write_csv(folder / "data.csv", messages(600))
    head = ["--set=hidden_layers=[16]", "--set=pooling=max", "--set=learning_rate=3e-3"]
    run("--data", folder / "data.csv", "--encoder", encoder, "--out", folder / "out", *head)
    return folder


def failure_output(*arguments, expect=2):
    finished = Started(*arguments).wait()
    assert finished.returncode == expect, finished.stderr
    return finished.stderr + finished.stdout


def test_a_student_with_wrong_labels_learns_from_its_teacher_on_unlabelled_text(teacher, tmp_path):
    # The student's own labels are all wrong, and the unlabelled rows include the test texts.
    shifted = {"billing": "delivery", "delivery": "bug", "bug": "billing"}
    write_csv(tmp_path / "few.csv", [(text, shifted[label]) for text, label in messages(6, seed=1)])
    files = {
        name: write_csv(tmp_path / f"{name}.csv", messages(90, seed))
        for seed, name in ((2, "validation"), (3, "test"))
    }
    (tmp_path / "more.txt").write_text("\n".join(text for text, _ in messages(500, seed=3)))
    arguments = ["--data", tmp_path / "few.csv", "--teacher", teacher / "out", "--out", tmp_path / "out"]
    arguments += [
        "--validation-data",
        files["validation"],
        "--test-data",
        files["test"],
        "--set=learning_rate=3e-3",
    ]
    arguments += [f"--set=unlabelled_data={tmp_path / 'more.txt'}"]

    slow = run(*arguments, "--set=max_latency_ms=0.001", "--set=max_teacher_loss=0.1", expect=3)
    assert "over the limit of 0.001 ms" in slow["reasons"][0]
    summary = run(*arguments, "--set=max_latency_ms=5000", "--set=max_teacher_loss=0.1")
    assert summary["metrics"]["accuracy"] > 0.9 and "behind its teacher" in summary["reasons"][1]
    assert (summary["rows"]["unlabelled"], summary["rows"]["skipped"], summary["rows"]["read"]) == (
        410,
        90,
        686,
    )
    assert open_checkpoint(summary["model"]).architecture.layers == 1
    assert not any(name.startswith("1/") for name in predictor.load(summary["model"]).weights)

    frozen = run(*arguments, "--freeze-encoder", "--out", tmp_path / "frozen", expect=3)
    assert any("more than 2 points behind its teacher" in reason for reason in frozen["reasons"])


def test_a_teacher_that_is_incompatible_is_refused(teacher, tmp_path, encoder):
    data = ["check", "--data", write_csv(tmp_path / "data.csv", messages(200, topics=("billing", "account")))]
    assert "differ in the labels 'account', 'bug', 'delivery'" in failure_output(
        *data, "--teacher", teacher / "out"
    )
    assert "give the output folder of a run" in failure_output(*data, "--teacher", encoder)
    for folder in ("out", "out/serving"):
        assert "would teach the next" in failure_output(
            "run", *data[1:], "--teacher", teacher / folder, "--out", teacher / "out"
        )
    assert "has only 2" in failure_output(*data, "--encoder", encoder, "--set=layers=3")


def test_a_bfloat16_export_needs_no_new_training_and_keeps_its_float32_weights(teacher, encoder, tmp_path):
    arguments = [
        "--data",
        teacher / "data.csv",
        "--encoder",
        encoder,
        "--out",
        tmp_path / "out",
        "--epochs=1",
    ]
    exact, rounded = run(*arguments), run(*arguments, "--set=serving_precision=bfloat16")
    assert rounded["status"] == "pushed" and rounded["training"]["resumed_from_step"] > 0
    assert predictor.load(rounded["model"]).rounded["0/inner/kernel"].dtype.name == "bfloat16"
    texts = {"text": [text for text, _ in messages(40, seed=5)]}
    first, second = (
        predictor.predict(summary["model"], texts)["probabilities"] for summary in (exact, rounded)
    )
    assert 0 < np.abs(first - second).max() < 0.1
    np.testing.assert_equal(*(open_checkpoint(summary["model"]).weights() for summary in (exact, rounded)))
    assert Started("export", rounded["model"], "--output", tmp_path / "onnx").wait().returncode == 0


def test_an_onnx_export_works_with_nothing_but_its_own_files(teacher, tmp_path):
    assert Started("export", teacher / "out", "--output", tmp_path / "onnx").wait().returncode == 0
    texts = ["Refund my INVOICE", "", "crash " * 99, "why is the parcel so very late again"]
    tokenizer_json = (tmp_path / "onnx" / "tokenizer.json").read_text()
    # transformers 5 and transformers.js read only this version of the format.
    assert json.loads(tokenizer_json)["version"] == "1.0"
    encodings = tokenizers.Tokenizer.from_str(tokenizer_json).compile().encode_batch(texts)
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
    [logits] = onnxruntime.InferenceSession(tmp_path / "onnx" / "model.onnx").run(
        ["logits"],
        {
            name: np.array([getattr(encoding, field) for encoding in encodings])
            for name, field in fields.items()
        },
    )
    expected = predictor.predict(str(teacher / "out" / "serving" / "1"), {"text": texts})
    np.testing.assert_allclose(
        np.exp(logits) / np.exp(logits).sum(1, keepdims=True), expected["probabilities"], atol=1e-5
    )
    assert json.loads((tmp_path / "onnx" / "config.json").read_text())["id2label"]["0"] == "billing"
    assert "exists already" in failure_output("export", teacher / "out", "--output", tmp_path / "onnx")


def test_a_classifier_is_exported_for_transformers(teacher, tmp_path):
    output = tmp_path / "export"
    finished = Started("export", teacher / "out", "--format=huggingface", "--output", output, "--json").wait()
    assert finished.returncode == 0, finished.stderr
    summary = json.loads(finished.stdout)
    assert summary["status"] == "written" and summary["largest_difference"] < 1e-4
    assert summary["exported"] == pytest.approx(summary["saved_model"], abs=1e-4)
    files = {"classifier.py", "config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"}
    assert {path.name for path in output.iterdir()} == files
    config = json.loads((output / "config.json").read_text())
    assert config["auto_map"] == {"AutoModelForSequenceClassification": "classifier.PooledClassifier"}
    assert (config["pooling"], config["head_widths"]) == ("max", [16, 3])
    assert config["id2label"] == {"0": "billing", "1": "bug", "2": "delivery"}


def test_an_export_that_loses_too_much_or_cannot_be_checked_is_not_written(teacher, tmp_path):
    export = ["export", teacher / "out", "--output", tmp_path / "small", "--format", "onnx-int8"]
    assert "Nothing was written" in failure_output(*export, "--max-loss=-0.5", expect=3)
    trained = write_csv(teacher / "trained.csv", messages(600)[:1])
    assert "trained on every test row" in failure_output(*export, "--test-data", trained)
    assert not list(tmp_path.iterdir())
