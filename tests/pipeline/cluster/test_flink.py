"""Runs the pipeline through a Beam job server, with the workers in another process."""

import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest
import tensorflow as tf

from components import artifacts
from preprocessing.features import ROW
from scripts import flink
from tests.cli import run
from tests.toys import messages, write_csv

# Beam's own job server speaks the protocol of Flink's, and needs no download.
PORTABLE = [sys.executable, "-m", "apache_beam.runners.portability.local_job_service_main", "--port=8099"]


@pytest.fixture(params=["flink", "portable"])
def server(request):
    if subprocess.run([*flink.isolated([], [])[:6], "true"]).returncode:
        pytest.skip("this system allows no network namespace")
    if request.param == "portable":
        return PORTABLE
    try:
        return flink.flink_server(flink.job_server_jar())
    except RuntimeError:
        pytest.skip("Beam's Flink job server could not be fetched, and FLINK_JOB_SERVER names no copy")


def token_ids(out):
    features = {"text_ids": tf.io.RaggedFeature(tf.int64), ROW: tf.io.FixedLenFeature([], tf.int64)}
    pattern = f"{out}/pipeline/transform/transformed_examples/*/Split-train/*"
    return sorted(
        pair
        for batch in artifacts.read_example_batches([pattern], features)
        for pair in zip(batch[ROW].numpy().tolist(), batch["text_ids"].to_list(), strict=True)
    )


def test_a_job_server_gives_the_same_rows_tokens_and_decision_as_a_local_run(server, tmp_path, encoder):
    def on_server(*arguments):
        command = flink.isolated(server, list(map(str, arguments)))
        result = subprocess.run(command, capture_output=True, text=True, timeout=400)
        assert result.returncode == 0, result.stderr
        return result.stdout

    for number in range(3):
        write_csv(tmp_path / "data" / f"{number}.csv", messages(150, seed=number))
    options = ["--data", tmp_path / "data", "--encoder", encoder, "--freeze-encoder"]
    local = run(*options, "--out", tmp_path / "local")
    remote = json.loads(on_server("run", *options, "--out", tmp_path / "remote", "--json"))
    for key in ("status", "reasons", "rows", "metrics"):
        assert remote[key] == local[key]
    assert token_ids(tmp_path / "remote") == token_ids(tmp_path / "local")
    assert len(token_ids(tmp_path / "local")) == local["rows"]["train"]

    rows, scored, scratch = messages(5000, seed=7), tmp_path / "scored.csv", tmp_path / "scratch"
    table = write_csv(tmp_path / "new.csv", rows)
    on_server("predict", remote["model"], "--input", table, "--output", scored, f"--set=scratch={scratch}")
    predictions = list(csv.DictReader(Path(scored).read_text().splitlines()))
    assert [row["text"] for row in predictions] == [text for text, _ in rows] and not any(scratch.iterdir())
    assert sum(row["label"] == row["predicted_label"] for row in predictions) > 4500
