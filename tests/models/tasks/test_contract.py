"""The contract that every task must meet, tested through the real pipeline and the command line."""

import csv
import json
import random
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from models.encoders.checkpoint import exported_weights, open_checkpoint
from models.inference import predictor
from models.inference.chunks import concatenate_predictions
from models.tasks import TASKS, task_for
from registry.versions import read_manifest
from tests.browser import opened
from tests.cli import Started, run
from tests.commands.server.running import serving
from tests.models.tasks.cases import CASES
from tests.toys import write_encoder, write_roberta

pytestmark = pytest.mark.contract


def command(*arguments):
    finished = Started(*arguments).wait()
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


@pytest.fixture(scope="module", params=TASKS)
def job(request, tmp_path_factory):
    folder, case = tmp_path_factory.mktemp(request.param), CASES[request.param]
    data = case.write(folder, random.Random(0))
    if case.encoder == "wordpiece":
        write_encoder(folder / "encoder")
    else:
        write_roberta(folder / "encoder", case.encoder)
    settings = {
        "task": request.param,
        "data": data.name,
        "encoder": "encoder",
        "out": "out",
        "floors": case.floors,
    }
    schedule = {"learning_rate": 5e-3, "epochs": 8, "batch_size": 16}
    (folder / "job.yaml").write_text(json.dumps(settings | schedule | case.settings))
    summary = run(folder / "job.yaml")
    manifest = read_manifest(folder / "out" / "serving" / "1")
    return SimpleNamespace(
        case=case, data=data, folder=folder, summary=summary, model=summary["model"], manifest=manifest
    )


def test_it_learns_and_passes_the_gate(job):
    assert job.summary["status"] == "pushed" and job.summary["rows"]["skipped"] == 0
    assert job.summary["training"]["epochs"] > 0 and not job.summary["training"]["collapses"]
    overall = job.manifest.gate.overall.score
    assert overall == pytest.approx(job.summary["metrics"][task_for(job.manifest).metrics.primary_metric])
    assert list(job.summary["metrics"]) == task_for(job.manifest).metrics.metric_names()
    assert json.loads(command("check", job.folder / "job.yaml", "--json"))["rows"] == job.summary["rows"]


def test_its_report_opens_in_a_browser(job, browser):
    assert opened(browser, job.summary["report"]).inner_text("h1") == "Pushed"


def test_its_report_and_model_card_have_the_parts_that_suit_the_task(job):
    report, task = Path(job.summary["report"]), task_for(job.manifest)
    titles = set(re.findall(r'<img[^>]* alt="([^"]*)"', report.read_text()))
    assert titles == {"Length in tokens", "Learning curves", "Time by step", *job.case.charts}
    assert ("TF-IDF" in report.read_text()) == task.finds_suspect_labels
    assert report.with_name("suspect-labels.csv").exists() == task.finds_suspect_labels
    assert f"| {task.metrics.primary_metric} |" in Path(job.model, "MODEL_CARD.md").read_text()


def test_explain_finds_a_key_word_or_is_refused(job):
    finished = Started("predict", job.model, "--explain", *job.case.texts).wait()
    if not job.case.key_words:
        assert finished.returncode == 2 and "--explain works for" in finished.stderr
        return
    strongest = json.loads(finished.stdout)["explanation"][0]
    assert strongest["text"] == job.case.texts[0][strongest["start"] : strongest["end"]]
    assert strongest["text"] in job.case.key_words


def test_evaluate_gives_the_run_s_metrics_on_the_rows_it_was_not_trained_on(job):
    result = json.loads(command("evaluate", job.model, "--data", job.data, "--against", job.model, "--json"))
    assert result["rows"]["trained_on"] == job.summary["rows"]["train"] + job.summary["rows"]["validation"]
    assert (
        result["metrics"] == result["against"]["metrics"] == pytest.approx(job.summary["metrics"], rel=1e-4)
    )
    assert "<h1>Evaluation</h1>" in Path(result["report"]).read_text()


def test_predict_prints_the_expected_json(job):
    job.case.check(json.loads(command("predict", job.folder / "out", *job.case.texts)))


def test_serve_gives_the_saved_model_s_outputs(job):
    columns = {name: [*job.case.texts, "", "my [MASK] refund é😀"] for name in job.manifest.inputs}
    with serving(job.model) as server:
        outputs = server.predict(inputs=columns).json()["outputs"]
        # The classifier's case reads windows, which only the SavedModel does.
        has_onnx_model = job.manifest.task in ("multilabel", "regression", "embedding")
        assert ("ONNX Runtime, float32" in server.process.stderr) == has_onnx_model
    expected = predictor.predict(job.model, columns)
    outputs = outputs if len(expected) > 1 else dict.fromkeys(expected, outputs)
    assert outputs.keys() == expected.keys()
    for name, values in expected.items():
        if values.dtype.kind == "f":
            np.testing.assert_allclose(outputs[name], values, rtol=1e-4, atol=1e-4)
        else:
            assert outputs[name] == values.tolist()


def test_predict_scores_a_file_in_the_training_format(job):
    command("predict", job.model, "--input", job.data, "--output", job.folder / "scored.csv")
    rows = list(csv.DictReader((job.folder / "scored.csv").open(newline="")))
    assert len(rows) == job.summary["rows"]["read"] and list(rows[0])[-1].startswith("predicted_")


def test_any_text_gets_the_same_prediction_alone_and_in_a_batch(job):
    inputs, task = job.manifest.inputs, task_for(job.manifest)
    texts = [b"", b" ", b"\xff\xfe late [MASK] \xc3", b"refund [MASK] " * 1000]
    texts += [job.case.texts[-1], *[b"my crash"] * 40]
    batched = predictor.predict(job.model, dict.fromkeys(inputs, texts))
    alone = concatenate_predictions(
        predictor.predict(job.model, {name: [text] for name in inputs}) for text in texts
    )
    assert batched.keys() == alone.keys()
    for name, values in concatenate_predictions([batched]).items():
        assert len(values) == len(texts)
        for row, expected in zip(map(np.asarray, values), map(np.asarray, alone[name]), strict=True):
            assert row.shape == expected.shape, name
            if row.dtype.kind == "f":
                np.testing.assert_allclose(row, expected, atol=1e-4, rtol=1e-4, equal_nan=False, err_msg=name)
            else:
                np.testing.assert_array_equal(row, expected, err_msg=name)
    assert len(json.loads(json.dumps(task.head.to_json_rows(batched), allow_nan=False))) == len(texts)
    empty = predictor.predict(job.model, {name: [] for name in inputs})
    assert {len(values) for values in empty.values()} == {0}


def test_the_embed_examples_and_tokenize_signatures(job):
    signatures, inputs = predictor.load(job.model).signatures, job.manifest.inputs
    vectors = signatures["embed"](text=tf.constant(["refund", ""]))["embedding"]
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1, 1], atol=1e-5)
    example = tf.train.Example()
    for name, text in zip(inputs, job.case.texts, strict=True):
        example.features.feature[name].bytes_list.value.append(text.encode())
    texts = {name: tf.constant([text]) for name, text in zip(inputs, job.case.texts, strict=True)}
    parsed = signatures["serving_examples"](examples=tf.constant([example.SerializeToString()]))
    for name, values in signatures["serving_default"](**texts).items():
        np.testing.assert_array_equal(parsed[name], values)
    assert signatures["tokenize"](**texts)["length"][0] <= job.manifest.tokens.max_length


def test_a_pushed_version_can_be_used_as_an_encoder(job):
    version, original = (open_checkpoint(str(job.folder / name)) for name in ("out", "encoder"))
    assert (version.vocabulary, version.architecture) == (original.vocabulary, original.architecture)
    assert version.digest() == open_checkpoint(job.model).digest() != original.digest()
    assert set(version.weights()) == set(original.weights())
    for name, variable in predictor.load(job.model).weights.items():
        np.testing.assert_array_equal(exported_weights(job.model)[name], variable)


@pytest.mark.parametrize("export_format", ["huggingface", pytest.param("onnx-int8", marks=pytest.mark.long)])
def test_an_export_has_the_metrics_of_the_saved_model(job, export_format):
    output = job.folder / export_format
    finished = Started(
        "export", job.model, "--format", export_format, "--output", output, "--json", "--max-loss", 0.15
    ).wait()
    if "windows" in job.case.settings:
        assert finished.returncode == 2 and "only its SavedModel" in finished.stderr and not output.exists()
        return
    assert finished.returncode == 0, finished.stderr + finished.stdout
    findings = json.loads(finished.stdout)
    assert findings["saved_model"] == pytest.approx(job.summary["metrics"], rel=1e-3)
    assert (output / "tokenizer.json").exists() and not list(job.folder.glob(".bertline-*"))


@pytest.mark.long
def test_a_worse_candidate_is_rejected_against_the_live_model(job):
    (job.folder / "more").mkdir()
    must_pass = job.case.write(job.folder / "more", random.Random(1))
    # This encoder has the same embedding for every token, and it is frozen so that it cannot recover.
    blind = shutil.copytree(job.folder / "encoder", job.folder / "blind")
    weights = safetensors.numpy.load_file(blind / "model.safetensors")
    weights["embeddings.word_embeddings.weight"] *= 0
    safetensors.numpy.save_file(weights, blind / "model.safetensors")
    overrides = ["--encoder", blind, "--freeze-encoder", f"--set=must_pass={must_pass}"]
    summary = run(job.folder / "job.yaml", *overrides, expect=3)
    assert summary["model"] == job.model and any("must-pass" in reason for reason in summary["reasons"])
    assert any("It is worse than the live model" in reason for reason in summary["reasons"])
    assert "Live model" in Path(summary["report"]).read_text()
