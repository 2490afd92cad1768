import shutil

import pytest

from common import digests


@pytest.fixture(scope="module")
def code_copy(tmp_path_factory):
    root = tmp_path_factory.mktemp("code")
    for package in (*digests._PACKAGES, "commands"):
        shutil.copytree(
            digests.CODE_ROOT / package, root / package, ignore=shutil.ignore_patterns("__pycache__")
        )
    return root


@pytest.mark.parametrize(
    ("path", "retrains"),
    [
        ("commands/cli/arguments.py", False),
        ("common/console.py", False),
        ("evaluation/model_card.py", False),
        ("models/export/huggingface.py", False),
        ("pipeline/report/page.py", False),
        ("pipeline/scheduling/cron.py", False),
        ("components/trainer.py", True),
        ("evaluation/gate.py", True),
        ("models/export/saved_model.py", True),
        ("models/training/loop.py", True),
        ("pipeline/pipeline.py", True),
        ("preprocessing/hashing.py", True),
    ],
)
def test_only_code_that_can_change_a_model_or_its_verdict_changes_the_digest(
    code_copy, monkeypatch, path, retrains
):
    monkeypatch.setattr(digests, "CODE_ROOT", code_copy)
    before, file = digests.code_digest(), code_copy / path
    file.write_bytes(file.read_bytes() + b"EDITED = True\n")
    assert (digests.code_digest() != before) == retrains


def test_every_excluded_path_exists():
    assert [name for name in digests._EXCLUDED if not (digests.CODE_ROOT / name).exists()] == []
