"""The Python API, through real processes."""

import gc
import json
import signal
import stat

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import bertline
from bertline.api.frames import frame_as_file
from tests import cli
from tests.toys import messages, write_csv


def frame_of(rows):
    return pd.DataFrame(rows, columns=["[body]", "topic"])


@pytest.fixture(scope="module", autouse=True)
def cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BERTLINE_CACHE", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module")
def settings(tmp_path_factory, encoder):
    return {
        "data": frame_of(messages(300)),
        "text": "[body]",
        "label": "topic",
        "encoder": encoder,
        "freeze_encoder": True,
        "label_map": {"bug": "défaut 🐛"},
        "floors": {"accuracy": np.float32(0.5)},
        "group": None,
        "out": tmp_path_factory.mktemp("out"),
    }


@pytest.fixture(scope="module")
def result(settings):
    return bertline.run(**settings)


@pytest.fixture(scope="module")
def model(settings, result):
    with bertline.load(settings["out"]) as loaded:
        yield loaded


def test_a_data_frame_trains_a_model_once_and_leaves_no_copy(settings, result, cache):
    assert (result.status, result.model) == ("pushed", str(settings["out"] / "serving" / "1"))
    assert result.metrics["accuracy"] > 0.8 and result.rows["read"] == 300
    assert bertline.run(**settings).status == "unchanged"
    assert not any((cache / "frames").iterdir())


def test_predictions_are_the_command_s_for_any_text(model, result):
    texts = ["crash error freeze", "two\nlines\tand\u2028more", "", "--help", "é🐛"]
    printed = cli.Started("predict", result.model, "--", *texts).wait().stdout
    assert model.predict(pd.Series(texts)) == [json.loads(line) for line in printed.split("\n")[:-1]]
    assert model.predict(texts[:1])[0]["label"] == "défaut 🐛" and model.path == result.model
    assert model.predict([]) == [] and model.predict(texts[:1], explain=True)[0]["explanation"]


@pytest.mark.parametrize("texts", ["one text", [None], [("a", "pair")], [b"bytes"], frame_of([("a", "b")])])
def test_what_is_not_a_list_of_texts_is_refused(model, texts):
    with pytest.raises(bertline.InputError):
        model.predict(texts)


def test_an_interrupted_call_does_not_answer_the_next(model):
    # Python ignores an interrupt that lands in a finalizer, and earlier tests leave many to run.
    gc.collect()
    earlier = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            model.predict(["refund invoice charge"] * 20_000, explain=True)
    finally:
        signal.signal(signal.SIGALRM, earlier)
    assert [row["text"] for row in model.predict(["crash"])] == ["crash"]


def test_evaluate_takes_a_data_frame(result):
    scored = bertline.evaluate(result.model, frame_of(messages(90, seed=7)), against=result.model)
    assert scored.metrics["accuracy"] > 0.8 and scored.against["verdict"] == "within noise"


def test_check_reads_a_settings_file_and_keywords_override_it(tmp_path, encoder):
    write_csv(tmp_path / "data.csv", [*messages(90), ("no label", "")])
    (tmp_path / "job.yaml").write_text(f"data: data.csv\nencoder: {encoder}\nmax_length: 32\n")
    checked = bertline.check(tmp_path / "job.yaml", max_length=16)
    assert checked.max_length == 16 and [row["line"] for row in checked.skipped] == [92]


def test_bad_input_raises_with_the_command_s_message(tmp_path, capsys):
    with pytest.raises(bertline.InputError, match=r"^Bad settings:\n  epoch: .* Did you mean epochs\?$"):
        bertline.run(data="data.csv", epoch=3, out=tmp_path)
    assert "Did you mean" in capsys.readouterr().err
    with pytest.raises(bertline.InputError, match=str(tmp_path)):
        bertline.load(tmp_path)
    with pytest.raises(bertline.InputError, match="not a Series"):
        bertline.check(data=pd.Series(["a"]))


def test_a_missing_label_does_not_rename_the_classes():
    for labels in ([1, None, 2], pd.array([1, None, 2], "Int64"), pd.Categorical([1, None, 2])):
        with frame_as_file(pd.DataFrame({0: labels})) as path:
            assert path.read_text() == '{"0": 1}\n{"0": null}\n{"0": 2}\n'


def test_each_kind_of_frame_gives_the_same_private_rows():
    rows = [
        {"text": "é\n", "label": 0.123456789012345, "tags": ["a"]},
        {"text": "b", "label": None, "tags": []},
    ]
    with frame_as_file(rows) as first:
        for frame in (pd.DataFrame(rows, index=[7, 7]), pa.Table.from_pylist(rows), rows):
            with frame_as_file(frame) as path:
                assert [json.loads(line) for line in path.read_text().splitlines()] == rows
                assert stat.S_IMODE(path.stat().st_mode) == 0o600
        assert first.exists()
    assert not any(first.parent.iterdir())
