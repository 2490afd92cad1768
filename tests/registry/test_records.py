import json
import shutil

import pytest

from registry.records import Decision, Manifest
from registry.serving_folder import ServingFolder
from registry.versions import DamagedVersion, read_manifest
from tests import FIXTURES
from tests.records import toy_manifest


def canonical(value):
    """Unlike ==, the text tells 1 from 1.0, as a digest does."""
    return json.dumps(value, sort_keys=True)


def test_the_files_of_earlier_releases_are_written_back_unchanged(tmp_path):
    for archive in FIXTURES.glob("*.tar.xz"):
        shutil.unpack_archive(archive, tmp_path)
    kinds = {"manifest.json": Manifest, "decision.json": Decision}
    paths = [path for name in kinds for path in tmp_path.rglob(name)]
    assert len(paths) == 4
    for path in paths:
        assert canonical(kinds[path.name].read(path).to_json()) == canonical(json.loads(path.read_text()))


def test_unknown_keys_are_kept_at_every_depth():
    stored = toy_manifest().to_json() | {"owner": None}
    stored["gate"]["overall"]["power"] = [1, 0.5]
    assert canonical(Manifest(**stored).to_json()) == canonical(stored)


def test_the_positive_class_of_an_earlier_release_is_derived_but_not_stored():
    old = toy_manifest(labels=["Spam", "ham"])
    assert old.positive_class == "Spam" and "positive_class" not in old.to_json()
    assert toy_manifest(labels=["Spam", "ham"], positive_class=None).positive_class is None
    assert toy_manifest(labels=["a", "b", "c"]).positive_class is None


@pytest.mark.parametrize(
    "stored",
    [
        [],
        {"format_version": "new"},
        toy_manifest().to_json("task"),
        toy_manifest().to_json() | {"labels": 2},
        toy_manifest().to_json() | {"gate": {}},
    ],
)
def test_a_manifest_of_the_wrong_shape_is_reported_with_a_remedy(tmp_path, stored):
    (tmp_path / "manifest.json").write_text(json.dumps(stored))
    with pytest.raises(DamagedVersion, match=r"manifest\.json is damaged: some of .* `bertline rollback"):
        read_manifest(tmp_path)


def test_a_decision_of_the_wrong_shape_is_rebuilt_from_the_last_report(tmp_path):
    serving, run = ServingFolder(tmp_path), "20270101T000000.000000Z"
    decision = {"status": "rejected", "reasons": ["It is worse."], "digest": "abc", "run": run}
    serving.run_folder(run).mkdir(parents=True)
    (serving.run_folder(run) / "report.json").write_text(json.dumps(decision | {"seconds": {"trainer": 1.5}}))
    (tmp_path / "decision.json").write_text(json.dumps(decision | {"reasons": None}))
    assert serving.decision().to_json() == decision
    assert serving.decision().to_json() == decision | {"format_version": 1}
