"""The reports of pushed and rejected runs, on data with wrong labels and with markup in every field."""

import csv
import json
import os
import random
import re
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from models.inference import predictor
from models.inference.explanation import explain
from models.inference.model import load_once
from registry.versions import read_manifest
from tests.browser import opened
from tests.cli import Started, bertline, run, steps_run
from tests.toys import messages, toy_weights, write_csv, write_encoder

MARKUP = "<script>alert(1)</script><img src=x>"
NAMES = {
    "billing": "=cmd|' /C calc'!A0",
    "delivery": f"</text>{MARKUP}&lt;",
    "bug": "$\\bad{$ {{7*7}} \x1b[31m東京",
}
HEADER = ("text", "label", "<b>channel</b>")
MISLABELLED_ROWS = range(7, 600, 25)


@pytest.fixture(scope="module")
def job(tmp_path_factory, encoder):
    folder, names = tmp_path_factory.mktemp("report"), list(NAMES.values())

    def table(count, seed, wrong):
        return [
            (f"=<i> {text}", names[(row + (row in wrong)) % 3], ("@web", MARKUP)[row % 2])
            for row, (text, _) in enumerate(messages(count, seed))
        ]

    data = write_csv(folder / "=<img src=x onerror=alert(1)>.csv", table(600, 0, MISLABELLED_ROWS), HEADER)
    settings = {
        "data": data.name,
        "test_data": write_csv(folder / '"><b>test.csv', table(150, 1, (4, 50)), HEADER).name,
        "label": "label",
        "slices": HEADER[2],
        "encoder": str(encoder),
        "learning_rate": 3e-3,
        "epochs": 3,
        "target_precision": 0.8,
        "out": "out",
    }
    (folder / "job.yaml").write_text(json.dumps(settings))
    summary = run(folder / "job.yaml")
    manifest = read_manifest(Path(summary["model"]))
    return SimpleNamespace(
        folder=folder, data=data, summary=summary, model=summary["model"], manifest=manifest
    )


def text_without_markup(page):
    """Returns the page's text, after asserting that the data's markup is shown and not interpreted."""
    shown = page.inner_text("body")
    assert NAMES["delivery"] in shown and "{{7*7}}" in shown and "=<i> " in shown and "\x1b" not in shown
    assert not page.query_selector("i, td.text b, h3 b")
    assert not page.query_selector("img:not([src^='data:'])")
    return shown


def test_the_page_of_a_pushed_run(job, browser):
    shown = text_without_markup(opened(browser, job.summary["report"]))
    assert shown.startswith("Pushed") and job.summary["reasons"][0] in shown
    for phrase in ("TF-IDF", "Majority class", "Labels that may be wrong", "Live after this run"):
        assert phrase in shown
    assert f"{job.data.name}, line" in shown


def test_the_details_of_a_pushed_run(job):
    details = json.loads(Path(job.summary["report"]).with_name("details.json").read_text())
    assert [row["line"] for row in details["mistakes"]["rows"][:2]] in ([6, 52], [52, 6])
    for name, (low, high) in details["intervals"].items():
        assert low <= job.summary["metrics"][name] <= high
    assert details["baseline"]["accuracy"] > 0.9
    assert sum(count for *_, count in details["confusion"]) == job.summary["rows"]["test"]


def test_mislabelled_rows_lead_the_suspects_and_formulas_are_escaped(job):
    with Path(job.summary["report"]).with_name("suspect-labels.csv").open(newline="") as file:
        suspects = list(csv.DictReader(file))
    with job.data.open(newline="") as file:
        rows = list(csv.reader(file))
    assert list(suspects[0]) == ["file", "line", "text", "given", "suggested"]
    first = suspects[:15]
    assert sum(int(suspect["line"]) - 2 in MISLABELLED_ROWS for suspect in first) >= 13
    for suspect in suspects:
        text, label, _ = rows[int(suspect["line"]) - 1]
        assert (suspect["file"], suspect["text"]) == (str(job.data), f"'{text}")
        assert suspect["given"].removeprefix("'") == label
        assert suspect["given"] != suspect["suggested"]
        assert not any(cell.startswith("=") for cell in suspect.values())


def test_a_version_holds_no_text_and_its_model_card_no_class_or_file_name(job):
    card = Path(job.model, "MODEL_CARD.md").read_text()
    assert "3 labels" in card and f"{job.summary['metrics']['accuracy']:.3f}" in card
    assert not re.search("script|calc|channel|csv|" + re.escape(str(job.folder.parent)), card)
    stored = b"".join(path.read_bytes() for path in Path(job.model).rglob("*") if path.is_file())
    assert not any(text.encode() in stored for text, _ in messages(600))


def test_the_export_abstains_below_its_threshold(job, tmp_path):
    threshold = job.manifest.training.validation["abstain_below"]
    texts = [text for text, _ in messages(50, seed=5)] + ["refund crash parcel", "", "zebra", "card late"]
    outputs = predictor.predict(job.model, {"text": texts})
    assert outputs["abstain"].tolist() == (outputs["score"] < threshold).tolist()
    assert 0 < outputs["abstain"].mean() < 0.5 and "holds the target of 80%" in job.summary["reasons"][1]

    source = write_csv(tmp_path / "in.csv", [("=1 Café 😀 refund",)], ("text",))
    scored = tmp_path / "out.csv"
    finished = Started("predict", job.model, "--input", source, "--output", scored, "--explain").wait()
    assert finished.returncode == 0
    [row] = csv.DictReader(scored.open(newline=""))
    spans = {(span["text"], span["start"], span["end"]) for span in json.loads(row["explanation"])}
    assert row["predicted_abstain"] in ("True", "False") and row["text"].startswith("'=1")
    assert spans == {("=", 0, 1), ("1", 1, 2), ("Café", 3, 7), ("😀", 8, 9), ("refund", 10, 16)}


def test_deleting_the_top_words_costs_far_more_than_deleting_others(job):
    generator, drops = random.Random(0), []
    for text in (f"=<i> {text}" for text, _ in messages(40, seed=7)):
        words = explain(load_once(job.model, "auto"), {"text": text})
        variants = [text]
        for deleted_words in (words[:3], generator.sample(words, 3)):
            deleted = {position for word in deleted_words for position in range(word["start"], word["end"])}
            variants.append(
                "".join(character for position, character in enumerate(text) if position not in deleted)
            )
        probabilities = predictor.predict(job.model, {"text": variants})["probabilities"]
        top_class = probabilities[:, probabilities[0].argmax()]
        drops.append(top_class[0] - top_class[1:])
    top, others = np.mean(drops, axis=0)
    assert top > 0.3 and top > 3 * others


@pytest.fixture(scope="module")
def rejected(job):
    """A second run in the same folder, with an encoder whose word embeddings are all zero."""
    encoder = write_encoder(job.folder / "zero-encoder", toy_weights(word_scale=0))
    return Started("run", job.folder / "job.yaml", "--encoder", encoder, "--freeze-encoder").wait()


def test_a_rejected_run_prints_its_reason_without_escape_codes(rejected):
    assert rejected.returncode == 3 and "\x1b" not in rejected.stdout + rejected.stderr
    assert "would abstain on every test row" in rejected.stdout


def test_the_report_command_opens_the_last_run_or_a_named_one(job, rejected):
    opener = job.folder / "opener"
    opener.write_text(f'#!/bin/sh\necho "$1" > {job.folder}/opened\n')
    opener.chmod(0o755)
    report = bertline("report", job.folder / "out", env=os.environ | {"BROWSER": str(opener)}).stdout.strip()
    assert (job.folder / "opened").read_text().strip() == Path(report).as_uri()
    assert f"Report: {report}" in rejected.stdout
    earlier = Path(job.summary["report"])
    assert bertline("report", job.folder / "out", earlier.parent.name, "--no-open").stdout == f"{earlier}\n"


def test_the_page_of_a_rejected_run_shows_the_new_errors(browser, rejected):
    shown = text_without_markup(opened(browser, re.search("^Report: (.+)", rejected.stdout, re.MULTILINE)[1]))
    assert shown.startswith("Rejected") and "Live model" in shown and "Label distribution" in shown
    assert int(re.search(r"Right before, and wrong now: (\d+)", shown)[1]) > 50


@pytest.fixture(scope="module")
def reruns(job):
    """In another output folder, a run with a stricter target and then one that the data gate stops."""
    command = [job.folder / "job.yaml", "--out", job.folder / "again"]
    run(*command)
    stricter = run(*command, "--set=target_precision=0.85")
    rows = [(text, "ab"[index % 2], "") for index, (text, _) in enumerate(messages(60))]
    data = write_csv(job.folder / "few.csv", rows, HEADER)
    stopped = run(*command, "--data", data, "--set=test_data=", expect=3)
    return SimpleNamespace(stricter=stricter, stopped=stopped)


@pytest.mark.long
def test_neither_a_new_target_nor_a_stopped_run_trains(reruns):
    assert reruns.stricter["status"] == "pushed" and reruns.stricter["training"]["resumed_from_step"] > 0
    assert "trainer" not in steps_run(reruns.stopped)


@pytest.mark.long
def test_the_pages_of_a_second_version_and_of_a_stopped_run(browser, reruns):
    assert "History" in opened(browser, reruns.stricter["report"]).inner_text("body")
    assert "The data gate stopped" in opened(browser, reruns.stopped["report"]).inner_text("header")
