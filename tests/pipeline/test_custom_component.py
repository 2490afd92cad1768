"""Follows docs/custom-components.md in a copy of the source."""

import os
import re
import shutil
import tomllib

import pytest

from tests import ROOT
from tests.cli import bertline
from tests.toys import messages, write_csv

pytestmark = pytest.mark.long


def test_the_manual_s_component_runs_before_the_push_and_can_stop_it(tmp_path, encoder):
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    for folder in wheel["only-include"]:
        shutil.copytree(ROOT / folder, tmp_path / "clone" / folder)
    page, graph = (
        (ROOT / "docs" / "custom-components.md").read_text(),
        tmp_path / "clone/pipeline/pipeline.py",
    )
    [component] = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    (tmp_path / "clone/components/size_limit.py").write_text(component)
    source = graph.read_text()
    for diff in re.findall(r"```diff\n(.*?)```", page, re.DOTALL):
        old, new = ("".join(line[1:] for line in diff.splitlines(True) if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1
        source = source.replace(old, new)
    graph.write_text(source.replace("max_megabytes=200", "max_megabytes=0"))

    data = write_csv(tmp_path / "data.csv", messages(200))
    command = ["run", "--data", data, "--encoder", encoder, "--freeze-encoder", "--out", tmp_path / "out"]
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "clone")}
    assert "over the limit of 0 MB" in bertline(*command, env=environment, expect=1).stderr
    assert not (tmp_path / "out" / "serving" / "1").exists()
    graph.write_text(source)
    assert "Pushed." in bertline(*command, env=environment).stdout
