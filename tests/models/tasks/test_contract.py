"""What every task must do, through the real pipeline and the command line."""

import csv
import json
import random
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import safetensors.numpy
import tensorflow as tf

from models.encoders.checkpoint import exported_weights, open_checkpoint
from models.inference import predictor
from models.tasks import TASKS, task_for
from tests.browser import opened
from tests.cli import Started, run
from tests.models.tasks.cases import CASES
from tests.toys import write_encoder, write_roberta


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
    manifest = json.loads((folder / "out" / "serving" / "1" / "manifest.json").read_text())
    return SimpleNamespace(
        case=case, data=data, folder=folder, summary=summary, model=summary["model"], manifest=manifest
    )


def test_it_learns_and_passes_the_gate(job):
    assert job.summary["status"] == "pushed" and job.summary["rows"]["skipped"] == 0
    assert job.summary["training"]["epochs"] > 0 and not job.summary["training"]["collapses"]
    overall = job.manifest["gate"]["overall"]["score"]
    assert overall == pytest.approx(job.summary["metrics"][task_for(job.manifest).primary_metric])
    assert list(job.summary["metrics"]) == task_for(job.manifest).metric_names()
    assert json.loads(command("check", job.folder / "job.yaml", "--json"))["rows"] == job.summary["rows"]


def test_its_report_opens_in_a_browser_and_has_what_suits_the_task(job, browser):
    page = opened(browser, job.summary["report"])
    assert page.inner_text("h1") == "Pushed"
    titles = {image.get_attribute("alt") for image in page.query_selector_all("img")}
    assert titles == {"Tokens in a row", "Learning curves", "Time by step", *job.case.pictures}
    task = task_for(job.manifest)
    assert ("TF-IDF" in page.inner_text("body")) == task.doubts_labels
    assert Path(job.summary["report"]).with_name("suspect-labels.csv").exists() == task.doubts_labels
    assert f"| {task.primary_metric} |" in Path(job.model, "MODEL_CARD.md").read_text()


def test_it_explains_itself_or_says_that_it_cannot(job):
    finished = Started("predict", job.model, "--explain", *job.case.texts).wait()
    if not job.case.telling:
        assert finished.returncode == 2 and "--explain works for" in finished.stderr
        return
    strongest = json.loads(finished.stdout)["explanation"][0]
    assert strongest["text"] == job.case.texts[0][strongest["start"] : strongest["end"]]
    assert strongest["text"] in job.case.telling


def test_evaluate_gives_the_run_s_metrics_on_the_rows_that_it_has_not_learnt(job):
    found = json.loads(command("evaluate", job.model, "--data", job.data, "--against", job.model, "--json"))
    assert found["rows"]["trained_on"] == job.summary["rows"]["train"] + job.summary["rows"]["validation"]
    assert found["metrics"] == found["against"]["metrics"] == pytest.approx(job.summary["metrics"], rel=1e-4)
    assert "<h1>Evaluation</h1>" in Path(found["report"]).read_text()


def test_it_answers_for_a_person(job):
    job.case.check(json.loads(command("predict", job.folder / "out", *job.case.texts)))


def test_it_scores_its_own_kind_of_file(job):
    command("predict", job.model, "--input", job.data, "--output", job.folder / "scored.csv")
    rows = list(csv.DictReader((job.folder / "scored.csv").open(newline="")))
    assert len(rows) == job.summary["rows"]["read"] and list(rows[0])[-1].startswith("predicted_")


def test_any_text_gets_an_answer_whatever_its_neighbours(job):
    inputs, task = job.manifest["inputs"], task_for(job.manifest)
    odd = [
        b"",
        b" ",
        b"\xff\xfe late [MASK] \xc3",
        b"refund [MASK] " * 1000,
        job.case.texts[-1],
        *[b"my crash"] * 40,
    ]
    together = predictor.predict(job.model, dict.fromkeys(inputs, odd))
    alone = predictor.stacked(predictor.predict(job.model, {name: [text] for name in inputs}) for text in odd)
    for name, values in predictor.stacked([together]).items():
        assert len(values) == len(odd)
        for row, expected in zip(map(np.asarray, values), alone[name], strict=True):
            if row.dtype.kind == "f":
                np.testing.assert_allclose(row, expected, atol=1e-4, rtol=1e-4, equal_nan=False)
    assert len(json.loads(json.dumps(task.answers(together), allow_nan=False))) == len(odd)
    nothing = predictor.predict(job.model, {name: [] for name in inputs})
    assert {len(values) for values in nothing.values()} == {0}


def test_the_other_signatures(job):
    signatures, inputs = predictor.load(job.model).signatures, job.manifest["inputs"]
    vectors = signatures["embed"](text=tf.constant(["refund", ""]))["embedding"]
    np.testing.assert_allclose(np.linalg.norm(vectors, axis=1), [1, 1], atol=1e-5)
    example = tf.train.Example()
    for name, text in zip(inputs, job.case.texts, strict=True):
        example.features.feature[name].bytes_list.value.append(text.encode())
    texts = {name: tf.constant([text]) for name, text in zip(inputs, job.case.texts, strict=True)}
    parsed = signatures["serving_examples"](examples=tf.constant([example.SerializeToString()]))
    for name, values in signatures["serving_default"](**texts).items():
        np.testing.assert_array_equal(parsed[name], values)
    assert signatures["tokenize"](**texts)["length"][0] <= job.manifest["tokens"]["max_length"]


def test_its_version_can_be_an_encoder(job):
    version, original = (open_checkpoint(str(job.folder / name)) for name in ("out", "encoder"))
    assert (version.vocabulary, version.architecture) == (original.vocabulary, original.architecture)
    assert version.digest() == open_checkpoint(job.model).digest() != original.digest()
    assert set(version.weights()) == set(original.weights())
    for name, variable in predictor.load(job.model).weights.items():
        np.testing.assert_array_equal(exported_weights(job.model)[name], variable)


@pytest.mark.parametrize("kind", ["huggingface", pytest.param("onnx-int8", marks=pytest.mark.long)])
def test_its_export_answers_the_same(job, kind):
    output = job.folder / kind
    finished = Started(
        "export", job.model, "--format", kind, "--output", output, "--json", "--max-loss", 0.15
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
    # An encoder to which all words look alike, and which is given no chance to learn otherwise.
    blind = shutil.copytree(job.folder / "encoder", job.folder / "blind")
    weights = safetensors.numpy.load_file(blind / "model.safetensors")
    weights["embeddings.word_embeddings.weight"] *= 0
    safetensors.numpy.save_file(weights, blind / "model.safetensors")
    ruined = ["--encoder", blind, "--freeze-encoder", f"--set=must_pass={must_pass}"]
    summary = run(job.folder / "job.yaml", *ruined, expect=3)
    assert summary["model"] == job.model and any("must-pass" in reason for reason in summary["reasons"])
    assert any("It is worse than the live model" in reason for reason in summary["reasons"])
    assert "Live model" in Path(summary["report"]).read_text()
