"""A pushed and then a rejected run, on data with wrong labels and with markup wherever it can stand."""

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
from models.tasks import task_for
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
PLANTED = range(7, 600, 25)


@pytest.fixture(scope="module")
def job(tmp_path_factory, encoder):
    folder, names = tmp_path_factory.mktemp("report"), list(NAMES.values())

    def table(count, seed, wrong):
        return [
            (f"=<i> {text}", names[(row + (row in wrong)) % 3], ("@web", MARKUP)[row % 2])
            for row, (text, _) in enumerate(messages(count, seed))
        ]

    data = write_csv(folder / "=<img src=x onerror=alert(1)>.csv", table(600, 0, PLANTED), HEADER)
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
    manifest = json.loads(Path(summary["model"], "manifest.json").read_text())
    return SimpleNamespace(
        folder=folder, data=data, summary=summary, model=summary["model"], manifest=manifest
    )


def assert_plain(page):
    shown = page.inner_text("body")
    assert NAMES["delivery"] in shown and "{{7*7}}" in shown and "=<i> " in shown and "\x1b" not in shown
    assert not page.query_selector("i, td.text b, h3 b") and not page.query_selector(
        "img:not([src^='data:'])"
    )
    return shown


def test_a_pushed_run_s_report(job, browser):
    shown = assert_plain(opened(browser, job.summary["report"]))
    assert shown.startswith("Pushed") and job.summary["reasons"][0] in shown
    for words in (
        "TF-IDF",
        "Majority class",
        "Labels that may be wrong",
        f"{job.data.name}, line",
        "Live after it",
    ):
        assert words in shown
    details = json.loads(Path(job.summary["report"]).with_name("details.json").read_text())
    assert [row["line"] for row in details["mistakes"]["rows"][:2]] in ([6, 52], [52, 6])
    for name, (low, high) in details["intervals"].items():
        assert low <= job.summary["metrics"][name] <= high
    assert details["baseline"]["accuracy"] > 0.9
    assert sum(count for *_, count in details["confusion"]) == job.summary["rows"]["test"]


def test_planted_labels_lead_the_suspects_and_stay_text_in_a_spreadsheet(job):
    with Path(job.summary["report"]).with_name("suspect-labels.csv").open(newline="") as file:
        suspects = list(csv.DictReader(file))
    with job.data.open(newline="") as file:
        rows = list(csv.reader(file))
    assert list(suspects[0]) == ["file", "line", "text", "given", "suggested"]
    first = suspects[:15]
    assert sum(int(one["line"]) - 2 in PLANTED for one in first) >= 13
    for one in suspects:
        text, label, _ = rows[int(one["line"]) - 1]
        assert (one["file"], one["text"], one["given"].removeprefix("'")) == (
            str(job.data),
            f"'{text}",
            label,
        )
        assert one["given"] != one["suggested"] and not any(cell.startswith("=") for cell in one.values())


def test_a_version_holds_no_text_and_its_card_no_name_either(job):
    card = Path(job.model, "MODEL_CARD.md").read_text()
    assert "3 labels" in card and f"{job.summary['metrics']['accuracy']:.3f}" in card
    assert not re.search("script|calc|channel|csv|" + re.escape(str(job.folder.parent)), card)
    stored = b"".join(path.read_bytes() for path in Path(job.model).rglob("*") if path.is_file())
    assert not any(text.encode() in stored for text, _ in messages(600))


def test_the_export_abstains_under_its_threshold(job, tmp_path):
    threshold = job.manifest["training"]["validation"]["abstain_below"]
    texts = [text for text, _ in messages(50, seed=5)] + ["refund crash parcel", "", "zebra", "card late"]
    found = predictor.predict(job.model, {"text": texts})
    assert found["abstain"].tolist() == (found["score"] < threshold).tolist()
    assert 0 < found["abstain"].mean() < 0.5 and "holds the target of 80%" in job.summary["reasons"][1]

    source, scored = (
        write_csv(tmp_path / "in.csv", [("=1 Café 😀 refund",)], ("text",)),
        tmp_path / "out.csv",
    )
    assert (
        Started("predict", job.model, "--input", source, "--output", scored, "--explain").wait().returncode
        == 0
    )
    [row] = csv.DictReader(scored.open(newline=""))
    spans = {(one["text"], one["start"], one["end"]) for one in json.loads(row["explanation"])}
    assert row["predicted_abstain"] in ("True", "False") and row["text"].startswith("'=1")
    assert spans == {("=", 0, 1), ("1", 1, 2), ("Café", 3, 7), ("😀", 8, 9), ("refund", 10, 16)}


def test_deleting_the_top_words_costs_far_more_than_deleting_others(job):
    task, chance, falls = task_for(job.manifest), random.Random(0), []
    for text in (f"=<i> {text}" for text, _ in messages(40, seed=7)):
        words = explain(task, job.model, {"text": text}, 64)
        variants = [text]
        for gone in (words[:3], chance.sample(words, 3)):
            deleted = {place for one in gone for place in range(one["start"], one["end"])}
            variants.append("".join(one for place, one in enumerate(text) if place not in deleted))
        chances = predictor.predict(job.model, {"text": variants})["probabilities"]
        own = chances[:, chances[0].argmax()]
        falls.append(own[0] - own[1:])
    top, others = np.mean(falls, axis=0)
    assert top > 0.3 and top > 3 * others


def test_a_rejected_run_s_report_shows_what_flipped(job, browser):
    blind = write_encoder(job.folder / "blind", toy_weights(word_scale=0))
    finished = Started("run", job.folder / "job.yaml", "--encoder", blind, "--freeze-encoder").wait()
    assert finished.returncode == 3 and "\x1b" not in finished.stdout + finished.stderr
    assert "would abstain on every test row" in finished.stdout

    opener = job.folder / "opener"
    opener.write_text(f'#!/bin/sh\necho "$1" > {job.folder}/opened\n')
    opener.chmod(0o755)
    report = bertline("report", job.folder / "out", env=os.environ | {"BROWSER": str(opener)}).stdout.strip()
    assert (job.folder / "opened").read_text().strip() == Path(report).as_uri()
    shown = assert_plain(opened(browser, report))
    assert shown.startswith("Rejected") and "Live model" in shown and "The mix of labels" in shown
    assert int(re.search(r"Right before, and wrong now: (\d+)", shown)[1]) > 50
    earlier = Path(job.summary["report"])
    assert bertline("report", job.folder / "out", earlier.parent.name, "--no-open").stdout == f"{earlier}\n"


@pytest.mark.long
def test_a_new_target_trains_nothing_and_a_stopped_run_has_a_report_too(job, browser):
    command = [job.folder / "job.yaml", "--out", job.folder / "again"]
    run(*command)
    stricter = run(*command, "--set=target_precision=0.85")
    assert stricter["status"] == "pushed" and stricter["training"]["resumed_from_step"] > 0
    assert "History" in opened(browser, stricter["report"]).inner_text("body")

    few = write_csv(
        job.folder / "few.csv", [(text, "ab"[n % 2], "") for n, (text, _) in enumerate(messages(60))], HEADER
    )
    stopped = run(*command, "--data", few, "--set=test_data=", expect=3)
    assert "trainer" not in steps_run(stopped)
    assert "The data gate stopped" in opened(browser, stopped["report"]).inner_text("header")
