import functools
import json
import os
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest
from google.api_core.exceptions import GoogleAPICallError

from common.errors import InputError
from common.storage import local_folder
from registry.serving_folder import LiveVersionChanged, ServingFolder
from registry.versions import find_version, read_manifest
from tests.cli import bertline, run
from tests.records import toy_manifest
from tests.toys import messages, write_csv


@pytest.fixture
def serving(bucket):
    return ServingFolder("gs://models/tickets/")


@pytest.fixture
def push(serving, tmp_path):
    (tmp_path / "variables").mkdir()
    (tmp_path / "saved_model.pb").write_text("graph")

    def push(model_id, size=1, **options):
        (tmp_path / "variables" / "data").write_bytes(model_id.encode() * size)
        manifest = toy_manifest(model_id=model_id, material=model_id)
        return serving.push(tmp_path, manifest, **{"over": serving.live()} | options)

    return push


def folders(bucket):
    return {"/".join(name.split("/")[1:3]) for name in bucket.objects} - {".last-version.json"}


def test_versions_are_pushed_rolled_back_and_pruned(serving, push, bucket):
    assert [push(model_id) for model_id in "abc"] + [push("d", size=9_000_000)] == [1, 2, 3, 4]
    assert bucket.written[-1] == "tickets/serving/4/saved_model.pb"
    assert serving.roll_back(None) == (3, 5)
    serving.prune(2)
    assert folders(bucket) == {"serving/4", "serving/5"}
    for address in ("gs://models/tickets", "gs://models/tickets/serving", "gs://models/tickets/serving/5"):
        with local_folder(find_version(address)) as folder:
            assert (folder / "variables" / "data").read_text() == "c"
            assert json.loads((folder / "manifest.json").read_text())["restored_from"] == 3


def test_a_model_in_a_bucket_teaches_a_student(serving, bucket, encoder, tmp_path):
    data = write_csv(tmp_path / "data.csv", messages(600))
    teacher = Path(
        run("--data", data, "--encoder", encoder, "--out", tmp_path / "large", "--epochs=1")["model"]
    )
    cache = tmp_path / "cache"
    variables = {"STORAGE_EMULATOR_HOST": bucket.url, "HF_ASSETS_CACHE": str(cache)}
    student = ["--data", data, "--teacher=gs://models/tickets", "--out", tmp_path / "small", "--epochs=1"]
    distil = functools.partial(bertline, "run", *student, env=os.environ | variables)
    assert "No model has been pushed to gs://models/tickets" in distil(expect=2).stderr
    serving.push(teacher, read_manifest(teacher), over=None)
    assert "behind its teacher" in distil().stdout
    [copy] = (cache / "bertline" / "versions" / "default").iterdir()
    assert read_manifest(copy) == serving.manifest(1)
    assert read_manifest(tmp_path / "small" / "serving" / "1").teacher.name == "gs://models/tickets/serving/1"


def test_the_leftovers_of_an_interrupted_push_are_never_live_and_are_removed(serving, push, bucket):
    def leave_interrupted_push():
        for name in (
            f"serving/{serving.live() + 1}/manifest.json",
            ".staging/left/manifest.json",
            ".serving.lock",
        ):
            bucket.store(f"tickets/{name}", b"{}")
            bucket.objects[f"tickets/{name}"] = b"{}", datetime.now(UTC) - timedelta(hours=2)

    push("a")
    leave_interrupted_push()
    assert serving.live() == 1 and push("b") == 3 and serving.manifest(3).model_id == "b"
    leave_interrupted_push()
    serving.prune(5)
    # A server never retries a number that has failed to load, so no number is used twice.
    assert folders(bucket) == {"serving/1", "serving/3"} and push("c") == 5


def test_only_one_of_two_concurrent_pushes_succeeds(serving, push, bucket):
    with pytest.raises(LiveVersionChanged):
        push("a", check=lambda _: push("b"))

    def another_is_copying(_):
        def finish():
            bucket.store("tickets/serving/9/saved_model.pb", b"theirs")
            del bucket.objects["tickets/.serving.lock"]

        bucket.store("tickets/.serving.lock", b"")
        threading.Timer(1.5, finish).start()

    with pytest.raises(LiveVersionChanged):
        push("c", check=another_is_copying)
    assert folders(bucket) == {"serving/2", "serving/9"} and serving.manifest(2).model_id == "b"
    assert bucket.objects["tickets/serving/9/saved_model.pb"][0] == b"theirs"


def test_a_bucket_that_cannot_be_listed_is_not_a_first_run(serving, bucket):
    with pytest.raises(GoogleAPICallError):
        ServingFolder("gs://misspelt/tickets").live()
    bucket.refusals["GET"] = 403
    with pytest.raises(GoogleAPICallError):
        serving.live()
    with pytest.raises(InputError, match="not under s3://"):
        ServingFolder("s3://models/tickets")
