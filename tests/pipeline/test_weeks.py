"""Retraining as a scheduler does it: the same command, week after week."""

import json
import os
import random
import shlex
import sys
from pathlib import Path

import pytest

from tests.cli import bertline, run, steps_run
from tests.toys import messages, write_csv

pytestmark = pytest.mark.long

FOUR_TOPICS = ("billing", "delivery", "bug", "account")


def versions(out):
    return sorted(path.name for path in (out / "serving").iterdir())


def manifest(summary):
    return json.loads(Path(summary["model"], "manifest.json").read_text())


def test_eight_weeks(tmp_path, encoder):
    data, out, notifications = tmp_path / "data", tmp_path / "out", tmp_path / "notifications.jsonl"
    notify = shlex.join([sys.executable, "-c", f"print(input(), file=open({str(notifications)!r}, 'a'))"])
    config = tmp_path / "weekly.yaml"
    settings = {"data": "data", "out": "out", "encoder": str(encoder), "window": 2, "notify": notify}
    config.write_text(json.dumps(settings | {"learning_rate": 3e-3, "epochs": 4, "keep_versions": 3}))

    def deliver(week, rows):
        return write_csv(data / f"week-{week}" / "rows.csv", rows)

    # 1: the first push.
    first_file = deliver(1, messages(600, seed=1))
    first = run(config)
    assert (first["status"], versions(out)) == ("pushed", ["1"])

    # 2: nothing new, though the file was touched.
    os.utime(first_file)
    second = run(config)
    assert (second["status"], second["model"], steps_run(second)) == ("unchanged", first["model"], set())

    # 3: more data. Retention must leave alone files that it did not create.
    (stray := out / "pipeline" / "trainer" / "model" / ".DS_Store").touch()
    deliver(3, messages(600, seed=3))
    third = run(config)
    assert (third["status"], third["rows"]["read"]) == ("pushed", 1200)
    assert "the live model" in third["reasons"][1]

    # 4: a new class. `window` drops week 1.
    deliver(4, messages(600, seed=4, topics=FOUR_TOPICS))
    fourth = run(config)
    assert fourth["status"] == "pushed" and "New classes: account." in fourth["reasons"]
    weeks = [Path(file["path"]).parent.name for file in manifest(fourth)["data"]["files"]]
    assert weeks == ["week-3", "week-4"]

    # 5: shuffled labels are rejected, and not trained on again by the next run.
    texts, labels = zip(*messages(1200, seed=5, topics=FOUR_TOPICS), strict=True)
    deliver(5, zip(texts, random.Random(0).sample(labels, len(labels)), strict=True))
    fifth = run(config, expect=3)
    assert (fifth["status"], fifth["model"], versions(out)) == ("rejected", fourth["model"], ["1", "2", "3"])
    again = run(config)
    assert (again["status"], steps_run(again)) == ("unchanged", set())
    assert again["reasons"][1].startswith("Its candidate was rejected")
    assert "rejected" in bertline("models", out).stdout

    # 6: a broken file stops the run before training.
    broken = deliver(6, [])
    broken.write_bytes(b"text,label\nrefund \xff\xfe please,billing\n")
    sixth = run(config, expect=2)
    assert "week-6/rows.csv, line 2" in sixth["reasons"][0] and "trainer" not in sixth["stderr"]
    broken.unlink()

    # 7: a rollback, which the next run leaves alone.
    bertline("rollback", out)
    seventh = run(config)
    assert (seventh["status"], versions(out)) == ("unchanged", ["2", "3", "4"])
    assert manifest(seventh)["restored_from"] == 2
    assert manifest(seventh)["labels"] == ["billing", "bug", "delivery"]

    # 8: week 5 is corrected, in a file of the same size and modification time.
    file = data / "week-5" / "rows.csv"
    before = file.stat()
    deliver(5, zip(texts, labels, strict=True))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert file.stat().st_size == before.st_size
    eighth = run(config)
    assert (eighth["status"], versions(out)) == ("pushed", ["3", "4", "5"])
    assert eighth["metrics"]["accuracy"] > 0.9

    statuses = [json.loads(line)["status"] for line in notifications.read_text().splitlines()]
    assert statuses == [
        "pushed",
        "unchanged",
        "pushed",
        "pushed",
        "rejected",
        "unchanged",
        "failed",
        "unchanged",
        "pushed",
    ]
    assert len(list(out.glob("pipeline/trainer/model/[0-9]*"))) == 2 and stray.exists()
    assert len(list(out.glob("checkpoints/*"))) == 1
