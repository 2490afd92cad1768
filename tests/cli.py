"""Runs `bertline` as a real process. Most fork from one that has imported TFX, which saves time."""

import contextlib
import functools
import json
import multiprocessing
import os
import signal
import socket
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from commands.cli import main as cli
from pipeline import environment

EXECUTABLE = str(Path(sysconfig.get_path("scripts")) / "bertline")
# Google's clients must never look for a metadata server.
os.environ.update(environment.DEFAULTS, NO_GCE_CHECK="true")
# Tests run side by side, and on toys more threads only wait for each other.
os.environ.update(TF_NUM_INTRAOP_THREADS="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(
    ["pipeline.local.runner", "components.trainer", "sklearn.metrics", "pipeline.kubeflow.spec"]
)


def _child(arguments, folder, prepare):
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(os.open(f"{folder}/{name}", os.O_WRONLY), descriptor)
    # A shell starts background jobs, such as these tests may be, with Ctrl-C ignored.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    if prepare:
        prepare()
    cli.main(arguments)


class Started:
    def __init__(self, *arguments, prepare=None):
        """`prepare` is called in the new process first."""
        self._folder = tempfile.TemporaryDirectory()
        for name in ("stdout", "stderr"):
            Path(self._folder.name, name).touch()
        self.process = FORKS.Process(
            target=_child, args=(list(map(str, arguments)), self._folder.name, prepare)
        )
        self.process.start()

    @property
    def stdout(self):
        return Path(self._folder.name, "stdout").read_text()

    @property
    def stderr(self):
        return Path(self._folder.name, "stderr").read_text()

    @property
    def returncode(self):
        return self.process.exitcode

    def wait(self, seconds=600):
        self.process.join(seconds)
        if self.process.is_alive():
            self.process.kill()
            raise TimeoutError(self.stderr)
        return self


def set_environment(variables):
    os.environ.update(variables)


def free_addresses(count):
    with contextlib.ExitStack() as stack:
        servers = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in servers]


def machine(cluster, kind, index, **variables):
    """A `prepare` that makes a process one machine of a cluster."""
    config = json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}})
    return functools.partial(set_environment, {"TF_CONFIG": config, **variables})


def run(*arguments, expect=0):
    """`bertline run --json`, and its summary."""
    finished = Started("run", *arguments, "--json").wait()
    assert finished.returncode == expect, finished.stderr + finished.stdout
    return json.loads(finished.stdout) | {"stderr": finished.stderr}


def bertline(*arguments, expect=0, **options):
    """The installed command itself."""
    result = subprocess.run(
        [EXECUTABLE, *map(str, arguments)], capture_output=True, text=True, timeout=600, **options
    )
    assert result.returncode == expect, result.stderr + result.stdout
    assert "Traceback" not in result.stderr
    return result


def steps_run(summary):
    """The steps that were not served from the cache."""
    cached = {
        line.split()[-2]
        for line in summary["stderr"].splitlines()
        if line.endswith(" cached") and "]" in line
    }
    if "done               cached" in summary["stderr"]:
        cached.add("example-gen")
    return set(summary["seconds"]) - cached - {"total"}
