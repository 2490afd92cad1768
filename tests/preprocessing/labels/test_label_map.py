import json

import pytest

from common.errors import InputError
from pipeline.settings import load_settings
from preprocessing.label_names import LabelMap
from preprocessing.labels.by_task import label_reader_for
from preprocessing.settings import DataSettings
from tests.preprocessing.helpers import dataset_of, delimited, read_dataset, write
from tests.toys import messages

ROWS = messages(200, topics=["billing", "bug", "delivery", "account"])


def test_label_map_is_set_in_a_file_or_one_class_at_a_time(tmp_path):
    (tmp_path / "job.yaml").write_text("label_map:\n  Old-Name: new\n  gone: null\n  also gone:\n")
    settings = load_settings(
        str(tmp_path / "job.yaml"), {}, ["label-map.top-up v1.2=Top up", "label_map.x=null"]
    )
    assert settings.label_map == {
        "Old-Name": "new",
        "gone": None,
        "also gone": None,
        "top-up v1.2": "Top up",
        "x": None,
    }
    with pytest.raises(InputError, match="mapped back to itself"):
        load_settings(None, {}, ["label_map.a=b", "label_map.b=a"])


def test_chains_are_followed_so_that_a_second_use_changes_nothing():
    rename = LabelMap({"a": "b", "B": "c", "c": "C", "d": "e", "e": None})
    assert list(map(rename, "abcdef")) == ["C", "C", "C", None, None, "f"]


def test_rows_are_renamed_merged_and_removed(tmp_path):
    report = dataset_of(tmp_path / "a.csv", ROWS, label_map={"BUG": "account", "delivery": None}).report
    assert report.labels == {"account": 100, "billing": 50}
    assert {row.reason for row in report.skipped} == {"label_map removes its class"}
    assert len(report.skipped) == 50


def test_a_renamed_indicator_column_is_merged_with_the_old_one(tmp_path):
    for name, header, rows in (("a", "old", ROWS[:100]), ("b", "new", ROWS[100:])):
        indicator_rows = [(text, int(label == "bug"), int(label == "billing")) for text, label in rows]
        write(tmp_path / f"{name}.csv", delimited([("text", header, "other"), *indicator_rows]))
    settings = DataSettings(data=str(tmp_path), label_map={"old": "new"})
    assert read_dataset(settings, label_reader=label_reader_for("multilabel")).report.labels == {
        "new": 50,
        "other": 50,
    }


def test_removing_an_entity_type_keeps_its_rows(tmp_path):
    lines = "".join(json.dumps({"text": text, "spans": [[0, 2, label]]}) + "\n" for text, label in ROWS)
    options = {"label_reader": label_reader_for("tagging"), "label_map": {"bug": None, "account": "billing"}}
    report = dataset_of(tmp_path / "a.jsonl", lines, **options).report
    assert (report.labels, report.skipped) == ({"billing": 100, "delivery": 50}, [])


def test_a_task_without_classes_refuses_label_map(tmp_path):
    with pytest.raises(InputError, match="no classes"):
        dataset_of(
            tmp_path / "a.csv",
            [(text, len(text)) for text, _ in ROWS],
            label_reader_for("regression"),
            label_map={"1": "2"},
        )
