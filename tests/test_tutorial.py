"""Runs the shell commands of docs/tutorial.md, with a toy encoder and generated messages."""

import os
import re
import subprocess
from pathlib import Path

import pytest

from tests import toys
from tests.cli import EXECUTABLE

TUTORIAL = Path(__file__).resolve().parents[1] / "docs" / "tutorial.md"
DEFAULT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
# The page marks the blocks that need Docker or would install a timer.
UNTESTED_BLOCK = re.compile(r"^\*\*Not tested:\*\*.*?^```sh\n.*?^```$", re.MULTILINE | re.DOTALL)
SHELL_BLOCK = re.compile(r"^```sh\n(.*?)^```$", re.MULTILINE | re.DOTALL)
RUN_STATUS = re.compile(r"^(?:Pushed|Rejected|Unchanged)\.$", re.MULTILINE)


@pytest.mark.long
def test_the_tutorial_works_as_written(tmp_path, encoder):
    page = UNTESTED_BLOCK.sub("", TUTORIAL.read_text())
    script = "".join(SHELL_BLOCK.findall(page))
    assert DEFAULT_ENCODER in script
    assert not re.search("docker|curl|loginctl|--install", script)
    toys.write_csv(tmp_path / "examples" / "support_messages.csv", toys.messages(600), ("message", "topic"))

    result = subprocess.run(
        ["bash", "-euc", script.replace(DEFAULT_ENCODER, str(encoder))],
        cwd=tmp_path,
        env=os.environ | {"PATH": f"{Path(EXECUTABLE).parent}{os.pathsep}{os.environ['PATH']}"},
        capture_output=True,
        text=True,
        timeout=600,
    )

    assert result.returncode == 0, result.stderr + result.stdout
    assert (
        RUN_STATUS.findall(result.stdout) == RUN_STATUS.findall(page) == ["Pushed.", "Unchanged.", "Pushed."]
    )
    assert '{"text": "I was charged twice", "label": ' in result.stdout
    assert "OnCalendar=Mon *-*-* 03:00:00" in result.stdout
    assert (tmp_path / "out" / "tickets" / "serving" / "2" / "saved_model.pb").is_file()
