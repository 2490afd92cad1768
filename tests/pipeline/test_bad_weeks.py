"""Runs weeks of good and bad data through the real pipeline, and tests `evaluate` and `purge` on them."""

import csv
import json
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.browser import opened
from tests.cli import Started, run, steps_run
from tests.toys import TOPICS, messages, write_csv

pytestmark = pytest.mark.long

ROWS = messages(800, topics=list(TOPICS))
MORE = messages(200, seed=1, topics=list(TOPICS))
SWAP = {"billing": "bug", "bug": "billing"}


def command(*arguments, expect=0):
    finished = Started(*arguments).wait()
    assert finished.returncode == expect and "Traceback" not in finished.stderr, (
        finished.stderr + finished.stdout
    )
    return finished


def relabelled(rows, names):
    return [(text, names.get(label, label)) for text, label in rows]


@pytest.fixture(scope="module")
def first_week(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("first")
    # A few labels are wrong, so that the report and the suspects quote some rows.
    rows = [
        (text, ROWS[row + 1 + row % 3][1] if row % 25 == 0 else label)
        for row, (text, label) in enumerate(ROWS)
    ]
    data = write_csv(folder / "data.csv", rows)
    run("--data", data, "--encoder", encoder, "--freeze-encoder", "--out", folder / "out")
    return SimpleNamespace(out=folder / "out", rows=rows)


@pytest.fixture
def run_week(first_week, tmp_path, encoder):
    """Returns a function that runs the pipeline on a copy of the first week's output folder."""
    shutil.copytree(
        first_week.out, tmp_path / "out", ignore=shutil.ignore_patterns("pipeline", "metadata.sqlite")
    )

    def run_on(rows, *options, expect=0):
        data = write_csv(tmp_path / "data.csv", rows)
        arguments = ["--data", data, "--encoder", encoder, "--out", tmp_path / "out"]
        return run(*arguments, "--freeze-encoder", *options, expect=expect)

    return run_on


def test_swapped_labels_in_the_new_rows_are_stopped_before_training(run_week, first_week):
    stopped = run_week(first_week.rows + relabelled(MORE, SWAP), expect=3)
    assert all(
        word in stopped["reasons"][0] for word in ("swapped", "'billing'", "'bug'", "Correct the labels")
    )
    assert "transform" not in stopped["seconds"] and "--force" in stopped["reasons"][-1]


def test_a_rolled_back_swap_is_stopped_even_if_a_row_changes(run_week, first_week, tmp_path):
    swapped = relabelled(first_week.rows, SWAP)
    assert any("Forced, although: The labels" in reason for reason in run_week(swapped, "--force")["reasons"])
    command("rollback", tmp_path / "out")
    assert "seem to be swapped" in run_week(swapped[1:], expect=3)["reasons"][0]


def test_a_rename_is_stopped_until_it_is_declared(run_week, first_week):
    # Older rows may still have the old name.
    rows = first_week.rows + relabelled(MORE, {"bug": "app-fault"})
    assert "--set label_map.bug=app-fault" in " ".join(run_week(rows, expect=3)["reasons"])
    declared = run_week(rows, "--set", "label_map.bug=app-fault")
    assert declared["status"] == "pushed" and "within noise of the live model" in declared["reasons"][1]
    assert (
        json.loads(command("predict", declared["model"], "crash freeze error").stdout)["label"] == "app-fault"
    )


def test_a_leaked_label_stops_a_first_run_and_check(tmp_path, encoder):
    data = write_csv(tmp_path / "data.csv", [(f"{text} [{label}]", label) for text, label in ROWS])
    options = ["--data", data, "--encoder", encoder, "--out", tmp_path / "out"]
    assert "is in 100% of the texts labelled" in run(*options, expect=3)["reasons"][0]
    assert "give the label away" in command("check", *options, expect=3).stdout
    command("check", *options, "--set=allow_leaks=true")


def test_a_floor_on_a_metric_that_the_task_lacks_exits_2_before_training(run_week, first_week):
    refused = run_week(first_week.rows, "--set=floors.f1=0.5", expect=2)
    assert "floors.f1" in refused["reasons"][0] and "] transform" not in refused["stderr"]


def test_a_repeated_test_text_counts_once_in_every_metric(tmp_path, encoder):
    names = {"billing": "fraud", "bug": "legit", "delivery": "legit", "account": "legit"}
    rows, held_out = relabelled(ROWS, names), relabelled(MORE, names)
    held_out = relabelled(held_out[:20], {"fraud": "legit"}) + held_out[20:]
    repeats = [(f"{held_out[21][0]} #{number % 700}", "legit") for number in range(1500)]
    test = write_csv(tmp_path / "test.csv", held_out + repeats)
    plain = write_csv(tmp_path / "plain.csv", held_out)
    options = ["--data", write_csv(tmp_path / "data.csv", rows), "--test-data", test, "--encoder", encoder]
    options += ["--freeze-encoder", "--out", tmp_path / "out"]
    summary = run(*options)
    accuracy = summary["metrics"]["accuracy"]
    assert summary["metrics"] == pytest.approx(
        json.loads(command("evaluate", summary["model"], "--data", plain, "--json").stdout)["metrics"]
    )
    assert accuracy <= 0.975 and f"accuracy of {accuracy:.1%}" in summary["reasons"][0]
    assert f"passed the gate with {accuracy:.1%}" in Path(summary["model"], "MODEL_CARD.md").read_text()
    assert summary["positive_class"] == "fraud"
    assert "f1 for &#39;fraud&#39;" in Path(summary["report"]).read_text()
    assert "f1 for 'fraud'" in command("models", tmp_path / "out").stdout

    rejected = run(*options, "--set=floors.f1=0.95", "--set=ceilings.ece=0", expect=3)
    assert rejected["reasons"][0].startswith("Its f1 for 'fraud' of")
    assert "over the ceiling" in rejected["reasons"][1]
    assert not {"transform", "trainer"} & steps_run(rejected)


def test_evaluate_compares_two_versions_and_writes_a_report(run_week, first_week, tmp_path, browser):
    run_week(relabelled(first_week.rows, SWAP), "--force")
    file = write_csv(tmp_path / "other.tsv", [row[::-1] for row in MORE], ("topic", "message"), "\t")
    models = [tmp_path / "out", "--against", tmp_path / "out" / "serving" / "1"]
    result = json.loads(command("evaluate", *models, "--data", file, "--json").stdout)
    assert result["metrics"]["accuracy"] == pytest.approx(0.5, abs=0.05)
    assert result["against"]["verdict"] == "worse"
    assert result["against"]["change"] == pytest.approx(
        result["metrics"]["accuracy"] - result["against"]["metrics"]["accuracy"]
    )
    shown = opened(browser, result["report"]).inner_text("body")
    assert "Other model" in shown and "Right before, and wrong now" in shown and "Live" not in shown
    trained_on = write_csv(tmp_path / "trained_on.csv", first_week.rows[:1])
    assert "was trained on" in command("evaluate", *models, "--data", trained_on, expect=2).stderr


def test_texts_are_private_and_the_models_are_not(first_week):
    def is_world_readable(path):
        return all(
            entry.stat().st_mode & stat.S_IROTH
            for entry in (path, *path.parents)
            if entry.is_relative_to(first_week.out)
        )

    files = [path for path in first_week.out.rglob("*") if path.is_file()]
    assert {path.relative_to(first_week.out).parts[0] for path in files if is_world_readable(path)} <= {
        "serving", "decision.json", "metadata.sqlite", ".last-version.json", ".run.lock", ".serving.lock"
    }  # fmt: skip
    assert all(is_world_readable(path) for path in files if path.is_relative_to(first_week.out / "serving"))
    stored = b"".join(path.read_bytes() for path in files if is_world_readable(path))
    assert not any(text.encode() in stored for text, _ in ROWS)


def test_purge_removes_what_has_left_the_data_and_names_the_versions(run_week, first_week, tmp_path):
    out, data = tmp_path / "out", tmp_path / "data.csv"
    run_week(first_week.rows + MORE)
    assert json.loads(command("purge", out, "--json").stdout)["versions"] == []
    suspects = (Path(command("report", out, "--no-open").stdout.strip())).with_name("suspect-labels.csv")
    listed = [row["text"] for row in csv.DictReader(suspects.read_text().splitlines())]
    assert len(listed) > 5

    run_week(first_week.rows + MORE, "--set=floors.accuracy=0.5")
    removed = {*listed[1:], *(text for text, _ in MORE)}
    write_csv(data, [row for row in first_week.rows if row[0] not in removed])
    result = json.loads(command("purge", out, "--json").stdout)
    assert [entry["version"] for entry in result["versions"]] == [1, 2]
    assert result["versions"][0]["rows"] == len(listed) - 1 < result["versions"][1]["rows"]
    stored = b"".join(path.read_bytes() for path in out.rglob("*") if path.is_file())
    assert not any(text.encode() in stored for text in removed) and not list(out.rglob("*.gz"))
    assert listed[0] in suspects.read_text() and listed[0] in suspects.with_name("report.html").read_text()
    assert run_week(first_week.rows[40:] + MORE, "--force")["status"] == "pushed"
