"""The launcher, and Bertline as a user installs it: by pip, on a Python for which TFX has no build."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
import tomllib

import pytest

from bertline.interpreter import SetupFailed, needs_private_glibc
from bertline.runtime import CODE, Runtime, pins
from tests.cli import bertline
from tests.toys import messages, write_csv

SOURCES = tomllib.loads((CODE / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]


def test_the_private_glibc_is_for_older_linux_and_other_platforms_are_refused():
    assert needs_private_glibc("Linux", "x86_64", ("glibc", "2.36"))
    assert not needs_private_glibc("Linux", "x86_64", ("glibc", "2.39"))
    assert not needs_private_glibc("Darwin", "arm64", ("", ""))
    for system in (
        ("Linux", "aarch64", ("glibc", "2.41")),
        ("Linux", "x86_64", ("musl", "1")),
        ("Windows", "AMD64", ("", "")),
    ):
        with pytest.raises(SetupFailed, match="Bertline needs TFX"):
            needs_private_glibc(*system)


def test_a_clone_runs_in_place(tmp_path):
    shown = bertline("setup", "--json", env=os.environ | {"BERTLINE_CACHE": str(tmp_path)})
    assert json.loads(shown.stdout).items() >= {"runtime": sys.prefix, "in_place": True}.items()
    assert not any(tmp_path.iterdir())


def test_a_folder_of_other_files_is_never_emptied(tmp_path):
    (tmp_path / "thesis.txt").touch()
    with pytest.raises(SetupFailed, match="holds other files"):
        Runtime(tmp_path).build([])
    assert (tmp_path / "thesis.txt").exists()


def test_the_image_has_the_runtime_s_python_and_beam():
    """Beam refuses a worker that differs from the submitter in either."""
    python, beam = re.search(
        r"FROM apache/beam_python(\S+)_sdk:(\S+)", (CODE / "Dockerfile").read_text()
    ).groups()
    assert f"apache-beam=={beam}" in pins("pipeline")
    assert python == (CODE / ".python-version").read_text().strip() == "{}.{}".format(*sys.version_info)


class User:
    """Has a working folder with modules named as ours are, and an empty cache."""

    def __init__(self, home):
        self.home, self.work = home, home / "my work"
        self.work.mkdir()
        for name in (
            "models",
            "pipeline",
            "components",
            "preprocessing",
            "evaluation",
            "commands",
            "common",
            "registry",
        ):
            (self.work / f"{name}.py").write_text("OWNER = 'user'\n")
        self.environment = os.environ | {"BERTLINE_CACHE": str(home / "cache"), "PYTHONPATH": str(self.work)}

    def call(self, *command, expect=0, **options):
        options = {"cwd": self.work, "env": self.environment, "capture_output": True, "text": True} | options
        result = subprocess.run(list(map(str, command)), timeout=900, **options)
        assert result.returncode == expect, result.stderr + result.stdout
        return result

    def start(self, *command, **options):
        return subprocess.Popen(
            list(map(str, command)),
            cwd=self.work,
            env=self.environment,
            stderr=subprocess.PIPE,
            text=True,
            **options,
        )

    def install(self, python, name, source):
        self.call(python, "-m", "venv", self.home / name)
        self.call(self.home / name / "bin" / "pip", "install", source)
        return self.home / name / "bin" / "bertline"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Returns a user, and the commands that a wheel and a git address gave them."""
    python = os.environ.get("USER_PYTHON")
    if not python:
        pytest.skip("USER_PYTHON names no Python to install into, as .ci/run does")
    user = User(tmp_path_factory.mktemp("user"))
    source = user.home / "source"
    for folder in SOURCES["only-include"]:
        shutil.copytree(CODE / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(CODE / name, source)
    for words in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m Source"):
        user.call("git", "-C", source, *words.split())
    commands = {"git": user.install(python, "git", f"git+{source.as_uri()}")}
    user.call(commands["git"].with_name("pip"), "wheel", "--no-deps", "--wheel-dir", user.home, source)
    commands["wheel"] = user.install(python, "wheel", *user.home.glob("*.whl"))
    shutil.rmtree(source)
    yield user, commands
    shutil.rmtree(user.home)


@pytest.mark.long
def test_the_install_is_light_and_help_fetches_nothing(installed):
    user, commands = installed
    [packages] = commands["wheel"].parents[1].glob("lib/python*/site-packages")
    names = {path.name for path in packages.iterdir() if path.suffix != ".dist-info"}
    assert names == {"bertline", "pip", "rattler", "uv"}
    assert "doctor" in user.call(commands["wheel"], "--help").stdout
    assert "unrecognized" in user.call(commands["wheel"], "run", "--no-such-option", expect=2).stderr
    assert not (user.home / "cache").exists()


@pytest.mark.long
def test_building_survives_a_kill_and_two_commands_at_once(installed):
    user, commands = installed
    with user.start(commands["wheel"], "setup", start_new_session=True) as first:
        assert "GB to download" in next(line for line in first.stderr if "TFX" in line)
        while first.poll() is None and not any(user.home.glob("cache/*/lib/*/site-packages/*.dist-info")):
            time.sleep(0.05)
        os.killpg(first.pid, signal.SIGKILL)
    both = [user.start(command, "setup") for command in commands.values()]
    said = "".join(process.communicate(timeout=1200)[1] for process in both)
    assert [process.returncode for process in both] == [0, 0], said
    assert (said.count("Fetching TFX"), said.count("Waiting for another"), said.count("Fetching Python")) == (
        1,
        1,
        0,
    )


@pytest.mark.long
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_main_job_runs_beside_the_user_s_own_modules(installed, encoder, source):
    user, commands = installed
    write_csv(user.work / "data.csv", messages(300))
    notify = [
        str(commands[source].with_name("python")),
        "-c",
        "import models; open('told', 'w').write(models.OWNER)",
    ]
    settings = {"data": "data.csv", "encoder": str(encoder), "out": source, "notify": shlex.join(notify)}
    # With two workers, Beam starts processes of its own in the working folder.
    (user.work / "job.yaml").write_text(json.dumps(settings | {"workers": 2 if source == "wheel" else 1}))
    assert json.loads(user.call(commands[source], "run", "job.yaml", "--json").stdout)["status"] == "pushed"
    assert (user.work / "told").read_text() == "user"
    answer = user.call(commands[source], "predict", source, input="refund my invoice\n").stdout
    assert json.loads(answer)["label"] == "billing"
    program = f"import bertline; print(bertline.load({source!r}).predict(['refund my invoice']))"
    assert (
        user.call(commands[source].with_name("python"), "-c", program).stdout == f"{[json.loads(answer)]}\n"
    )


@pytest.mark.long
def test_timers_exit_statuses_and_signals_go_through_the_launcher(installed):
    user, commands = installed
    line = user.call(commands["git"], "schedule", "job.yaml", "--with", "cron").stdout
    assert str(commands["git"].parent) in line
    assert "Unchanged" in user.call("/bin/sh", "-c", line.split(maxsplit=5)[5], env={}, cwd="/").stdout
    assert "absent.csv" in user.call(commands["git"], "check", "--data", "absent.csv", expect=2).stderr
    with user.start(commands["git"], "run", "job.yaml", "--out", "stopped") as process:
        process.stderr.read(1)
        process.terminate()
        assert "Stopped." in process.stderr.read() and process.wait() == 1
