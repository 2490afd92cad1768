import json
import shutil
from pathlib import Path

import pytest

from common.errors import InputError
from models.encoders.checkpoint import open_checkpoint
from models.inference import predictor
from models.inference.chunks import split_into_chunks
from registry.serving_folder import LiveVersionChanged, ServingFolder
from registry.versions import find_version
from tests import FIXTURES
from tests.cli import bertline, run
from tests.records import toy_manifest
from tests.toys import messages, write_csv

# Output folders as release 0.1 wrote them. They are never rewritten: every later release must open them.
STORED_FOLDER = FIXTURES / "format-1.tar.xz"


@pytest.fixture
def serving(tmp_path):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / "saved_model.pb").write_text("graph")
    return ServingFolder(tmp_path)


def push(serving, model_id, **options):
    live = serving.live()
    manifest = toy_manifest(model_id=str(model_id), withdrawn=serving.withdrawn())
    return serving.push(serving.out / "model", manifest, **{"over": live} | options)


def test_a_version_is_hidden_until_it_has_passed_its_check(serving):
    def check(staged):
        assert (staged / "saved_model.pb").exists() and serving.versions() == []
        raise ValueError("bad model")

    with pytest.raises(ValueError, match="bad model"):
        push(serving, "a", check=check)
    assert list(serving.path.iterdir()) == []


def test_a_push_refuses_if_the_live_version_changed(serving):
    push(serving, "a")
    with pytest.raises(LiveVersionChanged, match="from none to 1"):
        push(serving, "b", over=None)
    with pytest.raises(LiveVersionChanged, match="from 1 to 7"):
        push(serving, "b", check=lambda _: shutil.copytree(serving.folder(1), serving.folder(7)))
    assert serving.versions() == [1, 7]


def test_repeated_rollbacks_go_further_back(serving):
    for model_id in "abc":
        push(serving, model_id)
    assert [serving.roll_back(None) for _ in range(2)] == [(2, 4), (1, 5)]
    assert sorted(serving.manifest(5).withdrawn) == ["b", "c"]
    for target, cause in ((None, "no version to go back to"), (1, "already live"), (9, "no version 9")):
        with pytest.raises(InputError, match=cause):
            serving.roll_back(target)
    assert serving.roll_back(3) == (3, 6) and sorted(serving.manifest(6).withdrawn) == ["a", "b"]


def test_retention_keeps_the_live_version_and_the_one_before(serving):
    for model_id in range(11):
        push(serving, model_id)
    (serving.path / ".staging-left-by-a-kill").mkdir()
    (serving.path / "notes").mkdir()
    serving.prune(1)
    assert sorted(path.name for path in serving.path.iterdir()) == ["10", "11", "notes"]
    assert {find_version(str(path)) for path in (serving.out, serving.path, serving.folder(11))} == {
        serving.folder(11)
    }


def test_a_newer_format_and_a_foreign_folder_are_refused(serving):
    push(serving, "a")
    (serving.folder(1) / "manifest.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="newer Bertline"):
        serving.manifest(1)
    (serving.folder(1) / "manifest.json").unlink()
    with pytest.raises(InputError, match="not a model that Bertline pushed"):
        serving.manifest(1)


def test_a_stored_folder_of_format_1_still_works(tmp_path, encoder):
    shutil.unpack_archive(STORED_FOLDER, tmp_path)
    out = tmp_path / "out"
    listing = json.loads(bertline("models", out, "--json").stdout)
    assert [(version["version"], version["live"]) for version in listing["versions"]] == [
        (2, True),
        (1, False),
    ]
    bertline("rollback", out)
    assert "<h1>Pushed</h1>" in Path(bertline("report", out, "--no-open").stdout.strip()).read_text()
    prediction = json.loads(bertline("predict", out, "refund my invoice").stdout)
    assert (prediction["label"], prediction["score"]) == ("billing", pytest.approx(0.997458, abs=1e-4))

    data = write_csv(tmp_path / "data.csv", messages(900))
    summary = run("--data", data, "--encoder", encoder, "--out", out, "--warm-start")
    assert (summary["status"], summary["training"]["warm_started_from"]) == ("pushed", 3)
    assert "the live model" in summary["reasons"][1]


def test_a_stored_tagger_of_format_1_predicts_and_can_be_an_encoder(tmp_path):
    shutil.unpack_archive(STORED_FOLDER.with_name("format-1-tagging.tar.xz"), tmp_path)
    [entity] = json.loads(bertline("predict", tmp_path / "tagging", "why is my parcel so").stdout)["entities"]
    assert (entity["text"], entity["type"], entity["start"]) == ("parcel", "delivery", 10)
    checkpoint = open_checkpoint(str(tmp_path / "tagging"))
    assert checkpoint.vocabulary.model == "unigram" and checkpoint.weights()["positions"].shape == (62, 32)


def test_a_long_text_is_tagged_in_segments_and_does_not_pad_other_rows(tmp_path):
    shutil.unpack_archive(STORED_FOLDER.with_name("format-1-tagging.tar.xz"), tmp_path)
    model, sentence = str(find_version(str(tmp_path / "tagging"))), "why is my parcel so é "
    texts = [sentence] * 300 + [sentence * 30_000] + [sentence] * 300
    assert [len(chunk["text"]) for chunk, _ in split_into_chunks({"text": texts})] == [300, 1, 300]
    outputs = predictor.predict_many(model, {"text": texts})
    assert {len(starts) for starts in outputs["starts"][:300]} == {1}
    starts = outputs["starts"][300][outputs["entities"][300] == "parcel"]
    assert starts.tolist() == list(range(10, len(texts[300]), len(sentence)))
