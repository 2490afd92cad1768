"""Runs each implementation in a separate process, so that its memory can be measured separately."""

import contextlib
import multiprocessing
import os
import re
import subprocess
import sysconfig
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import psutil

BERTLINE = str(Path(sysconfig.get_path("scripts")) / "bertline")
_REJECTED = 3  # the exit status of a run that the gate rejects, which still has its time and its scores
_built: list[Callable[[Any], Any]] = []


class Finished(NamedTuple):
    seconds: float
    gigabytes: float  # the peak, over all its processes
    output: str
    progress: str


def measure(command: Sequence[object], until: str | None = None) -> Finished:
    """Runs a command to its end, or until its progress shows `until`."""
    with tempfile.TemporaryDirectory() as folder:
        output, progress = Path(folder, "output"), Path(folder, "progress")
        started, peak = time.monotonic(), 0
        with output.open("w") as stdout, progress.open("w") as stderr:
            process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        while process.poll() is None and not (until and until in progress.read_text()):
            with contextlib.suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(item.memory_info().rss for item in (process, *process.children(True))))
            time.sleep(0.2)
        seconds = time.monotonic() - started
        if process.poll() is None:
            process.kill()
        elif process.poll() not in (0, _REJECTED):
            raise SystemExit(progress.read_text() + output.read_text())
        return Finished(seconds, peak / 1e9, output.read_text(), progress.read_text())


def peak_gigabytes(process: int) -> float:
    return int(Path(f"/proc/{process}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e9


class Contestant:
    """A function that `build(*arguments)` creates in a separate process, and that `seconds` times."""

    def __init__(self, build: Callable[..., Callable[[Any], Any]], *arguments: Any) -> None:
        self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        self._process = self._pool.submit(_build, build, arguments)

    def wait(self) -> None:
        self._process.result()

    def seconds(self, inputs: Sequence[Any]) -> float:
        return self._pool.submit(_time, inputs).result()

    def finish(self) -> float:
        """Ends the process, and returns its peak memory in gigabytes."""
        peak = peak_gigabytes(self._process.result())
        self._pool.shutdown()
        return peak


def _build(build: Callable[..., Callable[[Any], Any]], arguments: Sequence[Any]) -> int:
    _built.append(build(*arguments))
    return os.getpid()


def _time(inputs: Sequence[Any]) -> float:
    started = time.perf_counter()
    for item in inputs:
        _built[0](item)
    return time.perf_counter() - started


@contextlib.contextmanager
def peer_command(
    python: str, command: str, encoder: Path, script: str = "peer.py", /, **data: Any
) -> Iterator[list[str]]:
    """Yields the command that runs the script on `data`. Its last argument is the output file."""
    with tempfile.TemporaryDirectory() as folder:
        np.savez(f"{folder}/inputs.npz", **data)
        path = str(Path(__file__).with_name(script))
        yield [python, path, command, str(encoder), f"{folder}/inputs.npz", f"{folder}/outputs.npz"]


class PausedPeer:
    """Runs peer.py's `train`, and suspends it between turns, since its idle threads would keep spinning."""

    def __init__(self, command: list[str]) -> None:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self._process = psutil.Popen(command, text=True, bufsize=1, **pipes)

    def seconds(self, rows: np.ndarray) -> float:
        self._process.resume()
        print(*rows, file=self._process.stdin)
        seconds = float(self._process.stdout.readline())
        self._process.suspend()
        return seconds

    def finish(self) -> float:
        peak = peak_gigabytes(self._process.pid)
        self._process.kill()
        return peak


@contextlib.contextmanager
def running_server(command: Sequence[object]) -> Iterator[tuple[str, psutil.Process]]:
    """Yields the address that the command prints once it listens, and its process."""
    with psutil.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield (
                next(match[0] for line in process.stderr if (match := re.search(r"http://\S+", line))),
                process,
            )
        finally:
            process.terminate()
