"""Damages each file of an output folder in turn. Every command must work as before, or name the file.

`DAMAGE_EVERYTHING=1` also runs every command, and the pipeline, after damage to each of TFX's artifacts.
"""

import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest

from pipeline.local.cache import ArtifactCache
from tests import FIXTURES
from tests.cli import Started, run
from tests.toys import messages, write_csv

pytestmark = pytest.mark.long

EVERYTHING = bool(os.environ.get("DAMAGE_EVERYTHING"))
TEXT = "refund my invoice"


def truncate(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def overwrite(path):
    content = bytearray(path.read_bytes())
    middle = len(content) // 2
    content[middle : middle + 8] = bytes(byte ^ 1 for byte in content[middle : middle + 8])
    path.write_bytes(content)


DAMAGES = (truncate, Path.unlink, overwrite, lambda path: path.write_bytes(b""))


@pytest.fixture(scope="module")
def job(tmp_path_factory, encoder):
    folder = tmp_path_factory.mktemp("damage")
    out, data = folder / "out", folder / "data.csv"
    options = ["--data", data, "--encoder", encoder, "--out", out, "--freeze-encoder"]
    for count in (300, 450):
        write_csv(data, messages(count))
        summary = run(*options)
    assert summary["model"].endswith("2")
    shutil.copytree(out, folder / "intact")

    def restore():
        shutil.rmtree(out)
        shutil.copytree(folder / "intact", out)

    files = sorted(path for path in out.rglob("*") if path.is_file())
    job = SimpleNamespace(out=out, data=data, options=options, summary=summary, restore=restore, files=files)
    job.predictions = {
        number: output_or_refusal(job, None, "predict", out / "serving" / str(number), TEXT)
        for number in (1, 2)
    }
    assert job.predictions[1] != job.predictions[2]
    return job


def output_or_refusal(job, damaged, *arguments):
    """Returns the command's output, or None if it stopped and named the damaged file and a remedy."""
    finished = Started(*arguments).wait()
    context = f"{damaged}: {arguments}: {finished.stderr}"
    assert "Traceback" not in finished.stderr and "The full log" not in finished.stderr, context
    if finished.returncode:
        assert finished.returncode == 2 and str(damaged) in finished.stderr, context
        assert "bertline rollback" in finished.stderr, context
        return None
    return finished.stdout


def check_commands(job, path):
    is_live, is_older = (path.is_relative_to(job.out / "serving" / number) for number in "21")
    is_live, is_older = (in_version and path.name != "MODEL_CARD.md" for in_version in (is_live, is_older))
    listing = json.loads(output_or_refusal(job, path, "models", job.out, "--json"))
    assert [(version["version"], bool(version["damaged"])) for version in listing["versions"]] == [
        (2, is_live),
        (1, is_older),
    ]
    assert listing["versions"][0]["metrics"] in (job.summary["metrics"], None)
    page = Path(output_or_refusal(job, path, "report", job.out, "--no-open").strip()).read_text()
    assert "<h1>Pushed</h1>" in page and job.summary["reasons"][0] in page and "</html>" in page
    unchanged = output_or_refusal(job, path, "run", *job.options, "--json")
    assert (unchanged is None) == is_live, path
    if unchanged:
        assert [json.loads(unchanged)[key] for key in ("status", "metrics")] == [
            "unchanged",
            job.summary["metrics"],
        ]
    if path.is_relative_to(job.out / "serving") or EVERYTHING:
        assert output_or_refusal(job, path, "predict", job.out, TEXT) in (job.predictions[2], None)
        if is_live or EVERYTHING:
            scored = output_or_refusal(job, path, "evaluate", job.out, "--data", job.data, "--json")
            assert (
                scored is None
                if is_live
                else json.loads(scored)["metrics"] == pytest.approx(job.summary["metrics"])
            )
            exported = output_or_refusal(job, path, "export", job.out, "--output", job.out / "onnx")
            assert (exported is None) == is_live
    if EVERYTHING or not path.is_relative_to(job.out / "pipeline"):
        output_or_refusal(job, path, "purge", job.out)
    if is_older or path.name in ("manifest.json", "saved_model.pb", ".last-version.json") or EVERYTHING:
        assert (output_or_refusal(job, path, "rollback", job.out) is None) == is_older, path
        assert output_or_refusal(job, path, "predict", job.out, TEXT) == job.predictions[2 if is_older else 1]


def check_new_run(job):
    """Reruns the pipeline by setting a new floor, so that it uses whatever is left in the cache."""
    summary = run(*job.options, "--set=floors.accuracy=0.5")
    assert (summary["status"], summary["metrics"]) == ("unchanged", pytest.approx(job.summary["metrics"]))
    return summary


def test_each_file_in_turn(job):
    assert len(job.files) > 100
    for index, path in enumerate(job.files):
        in_artifact = path.is_relative_to(job.out / "pipeline")
        job.restore()
        if path.stat().st_size:
            damage = DAMAGES[index % len(DAMAGES)]
            damage(path)
            if in_artifact and EVERYTHING:
                check_new_run(job)
                job.restore()
                damage(path)
            if in_artifact and not EVERYTHING:
                ArtifactCache(job.out).remove_damaged(step.name for step in (job.out / "pipeline").iterdir())
                parts = path.relative_to(job.out).parts
                assert len(parts) < 5 or not job.out.joinpath(*parts[:4]).exists(), path
            else:
                check_commands(job, path)


@pytest.mark.parametrize("pattern", ["metadata.sqlite", "pipeline/**/*", "decision.json"])
def test_what_can_be_derived_is_rebuilt(job, pattern):
    job.restore()
    for path in filter(Path.is_file, [*job.out.glob(pattern), *job.out.glob("checkpoints/*")]):
        if path.name != "checksums.json":
            truncate(path)
    assert "is damaged" in check_new_run(job)["stderr"]


@pytest.mark.parametrize("name", ["manifest.json", "variables/variables.data-00000-of-00001"])
def test_force_replaces_a_damaged_live_version(job, name):
    job.restore()
    truncate(job.out / "serving" / "2" / name)
    assert run(*job.options, "--force")["model"].endswith("3")
    assert output_or_refusal(job, None, "predict", job.out, TEXT) == job.predictions[2]


@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.data-00000-of-00001"])
def test_a_damaged_version_without_checksums_is_neither_served_nor_restored(tmp_path, encoder, name):
    shutil.unpack_archive(FIXTURES / "format-1.tar.xz", tmp_path)
    out, data = tmp_path / "out", write_csv(tmp_path / "data.csv", messages(300))
    for version in (out / "serving").iterdir():
        truncate(version / name)
    assert output_or_refusal(None, out / "serving" / "1", "rollback", out) is None
    assert output_or_refusal(None, out / "serving" / "2", "predict", out, TEXT) is None
    assert (
        output_or_refusal(
            None, out / "serving" / "2", "run", "--data", data, "--encoder", encoder, "--out", out
        )
        is None
    )
