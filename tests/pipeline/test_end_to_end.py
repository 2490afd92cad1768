"""One real pipeline run for single texts and one for text pairs, with checks of the models they push."""

import contextlib
import csv
import json
import random
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tensorflow as tf
from ml_metadata import metadata_store
from ml_metadata.proto import metadata_store_pb2

from common.errors import RunFailed
from models.inference import predictor
from registry.push_check import check_in_fresh_process
from tests import ROOT
from tests.cli import Started, bertline
from tests.toys import FILLER, VOCABULARY, messages, write_csv, write_encoder


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """A run of local_runner.py. The model is then moved and its inputs removed, so it must stand alone."""
    folder = tmp_path_factory.mktemp("job") / "a folder"
    rows = [
        (text, label.upper() if index == 0 else label) for index, (text, label) in enumerate(messages(400))
    ]
    write_csv(
        folder / "data.csv", [*rows[:200], ("no label here", ""), *rows[200:]], ("Message", "Topic"), ";"
    )
    write_encoder(folder / "encoder")
    (folder / "job.yaml").write_text("data: data.csv\nencoder: encoder\nlearning-rate: 3e-3\nout: out\n")
    command = [sys.executable, ROOT / "local_runner.py", folder / "job.yaml", "--epochs", "2", "--json"]
    result = subprocess.run(command, capture_output=True, text=True, cwd=folder.parent)
    assert result.returncode == 0, result.stderr
    summary = json.loads(result.stdout)
    moved = folder.parent / "moved"
    moved.mkdir()
    shutil.move(folder / "out" / "serving", moved)
    shutil.rmtree(folder / "encoder")
    (folder / "out" / "pipeline").rename(folder / "out" / "elsewhere")
    return SimpleNamespace(
        summary=summary, stderr=result.stderr, out=folder / "out", moved=moved, model=moved / "serving" / "1"
    )


def test_the_summary(job):
    summary = job.summary
    assert (summary["status"], summary["model"]) == ("pushed", str(job.out / "serving" / "1"))
    assert "beats the majority class" in summary["reasons"][0]
    rows = summary["rows"]
    assert (rows["read"], rows["skipped"], rows["train"] + rows["validation"] + rows["test"]) == (401, 1, 400)
    assert summary["metrics"]["accuracy"] > 0.85
    assert set(summary["metrics"]) == {"accuracy", "macro_f1", "ece"}
    assert summary["training"]["examples_per_second"] > 0 and summary["training"]["resumed_from_step"] == 0
    assert {"example-gen", "transform", "trainer", "evaluator", "pusher"} < set(summary["seconds"])


def test_the_report_lists_tfma_slices_and_the_skipped_row(job):
    report = Path(job.summary["report"])
    slices = json.loads(report.with_suffix(".json").read_text())["gate"]["slices"]
    classes = [data_slice for data_slice in slices if data_slice["by"] == "class"]
    assert [data_slice["value"] for data_slice in classes] == ["billing", "bug", "delivery"]
    correct = sum(data_slice["rows"] * data_slice["score"] for data_slice in classes)
    assert correct == pytest.approx(job.summary["rows"]["test"] * job.summary["metrics"]["accuracy"])
    [_, (file, line, reason)] = csv.reader(report.with_name("skipped-rows.csv").open())
    assert (Path(file).name, line, reason) == ("data.csv", "202", "no label in column 'Topic'")


def test_the_terminal_shows_steps_and_no_noise(job):
    assert len(re.findall(r"^\[[ \d]\d/12\] ", job.stderr, re.MULTILINE)) == 12
    assert all(line.startswith(("[", " " * 8, "Starting")) for line in job.stderr.splitlines())
    assert not re.search("WARNING|tensorflow|Warning|absl", job.stderr)
    assert "epoch 1" in Path(job.summary["report"]).with_name("run.log").read_text()


def test_lineage_and_tensorboard_logs(job):
    config = metadata_store_pb2.ConnectionConfig()
    config.sqlite.filename_uri = str(job.out / "metadata.sqlite")
    store = metadata_store.MetadataStore(config)
    [context] = store.get_contexts_by_type("pipeline_run")
    states = [execution.last_known_state for execution in store.get_executions_by_context(context.id)]
    assert states == [metadata_store_pb2.Execution.COMPLETE] * 12
    [events] = job.out.glob("elsewhere/trainer/model_run/*/events.*")
    tags = {
        value.tag
        for event in tf.compat.v1.train.summary_iterator(str(events))
        for value in event.summary.value
    }
    assert {"fine-tuning/loss", "fine-tuning/validation_accuracy"} < tags


def test_the_manifest_holds_no_text(job):
    text = (job.model / "manifest.json").read_text()
    manifest = json.loads(text)
    assert (manifest["format_version"], manifest["labels"]) == (1, ["billing", "bug", "delivery"])
    assert manifest["metrics"] == job.summary["metrics"] and manifest["settings"]["epochs"] == 2
    assert len(manifest["data"]["digest"]) == len(manifest["encoder"]["digest"]) == 64
    assert not any(message in text for message, _ in messages(400))


def test_the_signatures_agree(job):
    signatures = predictor.load(str(job.model)).signatures
    texts = ["zebra refund invoice", "", "CRASH freeze"]
    outputs = signatures["serving_default"](text=tf.constant(texts))
    assert {name: value.shape for name, value in outputs.items()} == {
        "label": [3], "score": [3], "labels": [3, 3], "probabilities": [3, 3]
    }  # fmt: skip
    assert outputs["label"].numpy()[::2].tolist() == [b"billing", b"bug"]
    examples = [tf.train.Example() for _ in texts]
    for example, text in zip(examples, texts, strict=True):
        example.features.feature["text"].bytes_list.value.append(text.encode())
    parsed = signatures["serving_examples"](
        examples=tf.constant([example.SerializeToString() for example in examples])
    )
    np.testing.assert_array_equal(parsed["probabilities"], outputs["probabilities"])
    tokens = signatures["tokenize"](text=tf.constant(texts))
    decoded = [VOCABULARY[token_id] for token_id in tokens["token_ids"][2]]
    assert decoded == ["[CLS]", "crash", "freeze", "[SEP]", "[PAD]"]
    assert tokens["length"].numpy().tolist() == [5, 2, 4]


def test_any_text_gets_the_same_prediction_in_any_batch(job):
    unusual = [b"", b"\xff\xfe late parcel", b"refund " * 3_000_000, b"x" * 1_000_000, b"zebra", b"walrus"]
    texts = unusual + [text.encode() for text, _ in messages(10_000, seed=1)]
    batched = predictor.predict(str(job.model), {"text": texts})["probabilities"]
    np.testing.assert_allclose(batched.sum(axis=1), 1, atol=1e-5)
    for row in (*range(len(unusual)), 5_000, 10_005):
        alone = predictor.predict(str(job.model), {"text": [texts[row]]})["probabilities"]
        np.testing.assert_allclose(alone[0], batched[row], atol=1e-5)
    # Training saw neither word, and each still has a distinct embedding.
    assert abs(batched[4] - batched[5]).max() > 1e-3
    assert predictor.predict(str(job.model), {"text": []})["probabilities"].shape == (0, 3)


def test_the_export_is_float32_and_names_no_gpu(job):
    from tensorflow.python.tools.saved_model_utils import get_meta_graph_def

    graph = get_meta_graph_def(str(job.model), "serve").graph_def
    serving = [function for function in graph.library.function if "__traced_" not in function.signature.name]
    assert not {node.device for function in serving for node in function.node_def} - {"", "/device:CPU:0"}
    assert {variable.dtype for variable in predictor.load(str(job.model)).weights.values()} == {tf.float32}


def test_the_check_before_a_push_refuses_an_op_that_servers_lack(tmp_path):
    import tensorflow_text

    module = tf.Module()
    inner = tf.function(
        lambda ids: tensorflow_text.RoundRobinTrimmer(4).trim([tf.RaggedTensor.from_tensor(ids)])[0].values
    )
    module.serve = tf.function(
        lambda ids: inner(ids), input_signature=[tf.TensorSpec([None, None], tf.int32)]
    )
    tf.saved_model.save(module, str(tmp_path), module.serve)
    with pytest.raises(RunFailed, match="lacks the ops TFText>RoundRobinTrim"):
        check_in_fresh_process(tmp_path)


def test_predict_texts(job):
    result = bertline("predict", job.moved, "refund my invoice", "late parcel courier \x1bc\x9b")
    first, second = map(json.loads, result.stdout.splitlines())
    assert (first["label"], second["label"]) == ("billing", "delivery")
    assert second["text"] == "late parcel courier \x1bc\x9b"
    assert first["score"] == first["probabilities"]["billing"]
    assert result.stderr == "" and not re.search("[\x1b\x9b]", result.stdout)


def test_predict_a_file_keeps_rows_columns_and_order(job, tmp_path):
    rows = [
        ("007", "", "x"),
        ("-1.5", "=1+1 refund", 'a,\n"b"'),
        *((str(n), text, label) for n, (text, label) in enumerate(messages(2500, 2))),
    ]
    source = write_csv(tmp_path / "in.csv", rows, ("id", "message", "label"))
    bertline("predict", job.model, "--input", source, "--output", tmp_path / "out.csv")
    header, *scored = csv.reader((tmp_path / "out.csv").open(newline=""))
    assert header == ["id", "message", "label", "predicted_label", "predicted_score"]
    assert [tuple(row[:3]) for row in scored] == [rows[0], ("-1.5", "'=1+1 refund", 'a,\n"b"'), *rows[2:]]
    assert np.mean([row[2] == row[3] for row in scored]) > 0.85
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.csv", "out.csv"]
    refused = bertline("predict", job.model, "--input", source, "--output", source, expect=2)
    assert "names the input" in refused.stderr


@pytest.mark.long
def test_pairs_from_a_headerless_tsv_on_two_beam_workers(tmp_path, encoder):
    def pairs(count, seed):
        generator = random.Random(seed)
        rows = messages(count, seed, ("billing", "bug"))
        return "".join(
            f'{int(label == "bug")}\t{generator.choice(FILLER)} 27"\t{text}\n' for text, label in rows
        )

    (tmp_path / "train.tsv").write_text(pairs(300, 0))
    (tmp_path / "test.tsv").write_text(pairs(60, 1))
    files = ["--data", tmp_path / "train.tsv", "--test-data", tmp_path / "test.tsv"]
    files += ["--out", tmp_path / "out"]
    columns = ["--text", 2, "--text", 3, "--label", 1]
    options = ["--freeze-encoder", "--set", "max_length=12", "--set", "workers=2", "--json"]
    started, listening = Started("run", *files, *columns, "--encoder", encoder, *options), set()
    while started.process.is_alive():
        with contextlib.suppress(psutil.Error):
            sockets = psutil.Process(started.process.pid).net_connections()
            listening |= {socket.laddr.ip for socket in sockets if socket.status == psutil.CONN_LISTEN}
        time.sleep(0.5)
    assert started.returncode == 0, started.stderr
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    summary = json.loads(started.stdout)
    assert (summary["rows"]["read"], summary["rows"]["test"]) == (360, 60) and summary["metrics"]["f1"] > 0.8

    tokens = predictor.load(summary["model"]).signatures["tokenize"](
        text=tf.constant(["my card"]), text_pair=tf.constant(["slow " * 20])
    )
    assert tokens["segment_ids"].numpy().tolist() == [[0] * 4 + [1] * 8]
    prediction = json.loads(bertline("predict", tmp_path / "out", input="why\tcrash error freeze\r\n").stdout)
    assert (prediction["text_pair"], prediction["label"]) == ("crash error freeze", "1")
    assert "two at a time" in bertline("predict", tmp_path / "out", "alone", expect=2).stderr
