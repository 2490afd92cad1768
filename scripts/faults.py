"""Kills runs and fills their disk, then checks that the serving folder is intact and the next run succeeds.

python -m scripts.faults [--kills N] [--jobs N]

Filling the disk mounts a small tmpfs, which needs a mount namespace:

unshare -rm python -m scripts.faults --disk
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from registry.serving_folder import ServingFolder
from tests import cli, toys

# Where to inject a fault, as (module, function, N): just before the function's Nth call.
_PUSH_STAGES = {
    "before the copy": ("shutil", "copytree", 1),
    "during the copy": ("shutil", "copyfile", 5),
    "before the manifest": ("registry.serving_folder", "_write_manifest", 1),
    "before the check": ("components.pusher", "check_in_fresh_process", 1),
    "before the rename": ("registry.serving_folder", "ServingFolder.require_live", 3),
    "after the rename": ("registry.serving_folder", "ServingFolder.record", 1),
    "during retention": ("registry.serving_folder", "ServingFolder.prune", 1),
}
_DISK_STAGES = {
    # TFX reloads components.trainer, which would undo a patch there.
    "at the export": ("models.export.saved_model", "write_saved_model", 1),
    **{name: _PUSH_STAGES[name] for name in ("during the copy", "before the manifest", "after the rename")},
}
_REQUIRED_FILES = (
    "saved_model.pb",
    "variables/variables.index",
    "manifest.json",
    "assets.extra/tf_serving_warmup_requests",
)


def inject_fault(stage: tuple[str, str, int], fault: Callable[[], None]) -> None:
    """Patches the stage's function to call `fault` first. It must be called in the run's process."""
    module, function, call_number = stage
    *owners, name = function.split(".")
    owner = functools.reduce(getattr, owners, importlib.import_module(module))
    original, calls = getattr(owner, name), itertools.count(1)

    def with_fault(*arguments: Any, **options: Any) -> Any:
        if next(calls) == call_number:
            fault()
        return original(*arguments, **options)

    setattr(owner, name, with_fault)


def kill_self() -> None:
    os.kill(os.getpid(), signal.SIGKILL)


def fill_disk_with(filler_file: Path) -> None:
    with contextlib.suppress(OSError), filler_file.open("wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))


class Job:
    def __init__(self, folder: Path, out: Path) -> None:
        self._data, self.serving, self._seeds = folder / "rows.csv", ServingFolder(out), itertools.count()
        encoder = toys.write_encoder(folder / "encoder")
        self._arguments = ["--data", self._data, "--encoder", encoder, "--out", out]
        self._arguments += ["--set", "keep_versions=2", "--set", "checkpoint_seconds=0"]
        self.write_new_data()

    def write_new_data(self) -> None:
        toys.write_csv(self._data, toys.messages(300, seed=next(self._seeds)))

    def start(self, prepare: Callable[[], None] | None = None) -> cli.Started:
        return cli.Started("run", *self._arguments, "--force", prepare=prepare)

    def assert_intact(self) -> None:
        for version in self.serving.versions():
            assert all((self.serving.folder(version) / name).read_bytes() for name in _REQUIRED_FILES)
            assert self.serving.manifest(version).version == version

    def recover(self, description: str, live_before: int | None) -> None:
        """Checks that one more run leaves exactly one new version and no leftovers."""
        self.assert_intact()
        cli.run(*self._arguments, "--force")
        self.assert_intact()
        assert self.serving.live() == (live_before or 0) + 1
        assert len(list(self.serving.path.iterdir())) == len(self.serving.versions())
        print(f"ok: {description}", flush=True)
        self.write_new_data()

    def kill_at_random(self, kills: int, seed: int) -> None:
        generator, started = random.Random(seed), time.monotonic()
        self.recover("an undisturbed run", self.serving.live())
        duration = time.monotonic() - started
        while kills:
            live, moment, run = self.serving.live(), generator.uniform(0, duration), self.start()
            deadline = time.monotonic() + moment
            while run.process.is_alive() and time.monotonic() < deadline:
                self.assert_intact()
                time.sleep(0.05)
            run.process.kill()
            if run.wait().returncode == -signal.SIGKILL:
                kills -= 1
                step = ["start", *(line for line in run.stderr.splitlines() if line.startswith("["))][-1]
                self.recover(f"killed after {moment:.1f} s, at {step.strip()}", live)
            else:
                duration = moment
                self.write_new_data()

    def kill_in_push(self) -> None:
        for name, stage in _PUSH_STAGES.items():
            live = self.serving.live()
            run = self.start(functools.partial(inject_fault, stage, kill_self)).wait()
            assert run.returncode == -signal.SIGKILL
            self.recover(f"killed {name}", live)

    def fill_disk(self, filler_file: Path) -> None:
        for name, stage in _DISK_STAGES.items():
            live = self.serving.live()
            fault = functools.partial(fill_disk_with, filler_file)
            run = self.start(functools.partial(inject_fault, stage, fault)).wait()
            assert run.returncode == 1 and "Traceback" not in run.stderr, run.stderr
            filler_file.unlink()
            self.recover(
                f"disk full {name}: {run.stderr.partition('bertline: ')[2].splitlines()[0][:150]}", live
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30, help="how many runs to kill at random moments")
    parser.add_argument("--jobs", type=int, default=2, help="how many runs to execute in parallel")
    parser.add_argument("--disk", action="store_true", help="also fill the disk")
    arguments = parser.parse_args()
    root = Path(tempfile.mkdtemp())

    def job(name: str) -> Job:
        return Job(root / name, root / name / "disk" / "out")

    kills = [len(range(number, arguments.kills, arguments.jobs)) for number in range(arguments.jobs)]
    work = [
        functools.partial(job(f"random-{seed}").kill_at_random, count, seed)
        for seed, count in enumerate(kills)
        if count
    ]
    work.append(functools.partial(job("push").kill_in_push))
    disk = root / "full" / "disk"
    if arguments.disk:
        disk.mkdir(parents=True)
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk], check=True)
        work.append(functools.partial(job("full").fill_disk, disk / "filler_file"))
    with ThreadPoolExecutor(arguments.jobs) as pool:
        list(pool.map(lambda task: task(), work))
    if arguments.disk:
        subprocess.run(["umount", disk], check=True)
    shutil.rmtree(root)


if __name__ == "__main__":
    main()
