"""The serving folder: numbered versions, each with its manifest. The highest is live.

Nothing here imports TensorFlow.
"""

from __future__ import annotations

import contextlib
import fcntl
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from preprocessing.errors import InputError, RunFailed

FORMAT_VERSION = 1
MANIFEST = "manifest.json"
# Hashes of the rows that a version learnt from, on which it must never be scored.
TRAINED_ROWS = "assets.extra/trained_rows.npy"
_HIDDEN = ".staging-"

Manifest = dict[str, Any]


class LiveVersionChanged(RunFailed):
    """Another version went live between the evaluation and the push."""


def read_manifest(version: Path) -> Manifest:
    try:
        manifest: Manifest = json.loads((version / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise InputError(
            f"{version} is not a model that Bertline pushed: it has no readable {MANIFEST}."
        ) from error
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{version} was written by a newer Bertline (format {manifest['format_version']}). Upgrade."
        )
    return manifest


def write_atomically(path: Path, value: Any) -> None:
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(json.dumps(value, indent=2) + "\n")
    _sync(partial)
    partial.replace(path)


class ServingFolder:
    def __init__(self, out: str | Path) -> None:
        self.out = Path(out).absolute()
        self.path = self.out / "serving"
        self._decision = self.out / "decision.json"

    def versions(self) -> list[int]:
        # Only a missing folder means "no versions"; any other failure to list must not pass for a first run.
        try:
            return sorted(int(name) for name in os.listdir(self.path) if name.isdecimal())
        except FileNotFoundError:
            return []

    def live(self) -> int | None:
        return max(self.versions(), default=None)

    def folder(self, version: int) -> Path:
        return self.path / str(version)

    def manifest(self, version: int) -> Manifest:
        return read_manifest(self.folder(version))

    def push(
        self,
        source: Path,
        manifest: Manifest,
        *,
        over: int | None,
        check: Callable[[Path], None] | None = None,
    ) -> int:
        """Copies a model in under a hidden name, checks it there, and makes it live with one rename."""
        version = (over or 0) + 1
        with self._changing(), self._hidden() as staged:
            self.require_live(over)
            shutil.copytree(source, staged)
            pushed = datetime.now(timezone.utc).isoformat(timespec="seconds")
            write_atomically(staged / MANIFEST, manifest | {"version": version, "pushed": pushed})
            if check:
                check(staged)
            for path in (*staged.rglob("*"), staged):
                _sync(path)
            # Again, for a writer that knows nothing of the lock. The rename fails if the number is taken.
            self.require_live(over)
            staged.rename(self.folder(version))
        _sync(self.path)
        return version

    def roll_back(self, target: int | None) -> tuple[int, int]:
        """Pushes an earlier version's model again, since a server follows the highest number.

        Returns the version restored and its new number. The default is the newest model that is neither
        live nor was rolled back before.
        """
        live = self.live()
        if live is None:
            raise InputError(f"{self.path} holds no versions.")
        current = self.manifest(live)
        withdrawn = current["withdrawn"] | {current["model_id"]: current["material"]}
        if target is None:
            earlier = [
                number for number in self.versions() if self.manifest(number)["model_id"] not in withdrawn
            ]
            if not earlier:
                raise InputError(
                    f"There is no version to go back to in {self.path}; `bertline models` lists them."
                )
            target = earlier[-1]
        if target not in self.versions():
            raise InputError(
                f"There is no version {target}. The versions are {', '.join(map(str, self.versions()))}."
            )
        manifest = self.manifest(target)
        if manifest["model_id"] == current["model_id"]:
            raise InputError(f"Version {target}'s model is the live one already.")
        withdrawn.pop(manifest["model_id"], None)
        manifest |= {"restored_from": target, "withdrawn": withdrawn}
        return target, self.push(self.folder(target), manifest, over=live)

    def prune(self, keep: int) -> None:
        """Removes all but the newest versions, and whatever a killed push left."""
        with self._changing():
            for version in self.versions()[: -max(keep, 2)]:
                # Renamed first, so that a server never sees half a version.
                with self._hidden() as hidden:
                    self.folder(version).rename(hidden)
            for leftover in self.path.glob(f"{_HIDDEN}*"):
                shutil.rmtree(leftover)

    def decision(self) -> dict[str, Any] | None:
        """The outcome of the last run that reached one."""
        return json.loads(self._decision.read_bytes()) if self._decision.exists() else None

    def record(self, decision: dict[str, Any]) -> None:
        write_atomically(self._decision, {"format_version": FORMAT_VERSION, **decision})

    def require_live(self, expected: int | None) -> None:
        if self.live() != expected:
            raise LiveVersionChanged(
                f"The live version changed from {expected or 'none'} to {self.live() or 'none'} meanwhile, "
                "so nothing was pushed. Run the command again."
            )

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Held for seconds, unlike a run's lock, so that a rollback need not wait for training to end."""
        with (self.out / ".serving.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def _hidden(self) -> Iterator[Path]:
        self.path.mkdir(parents=True, exist_ok=True)
        path = self.path / f"{_HIDDEN}{uuid.uuid4().hex}"
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)


def find_version(model: str) -> Path:
    """The folder of a version, given it, a serving folder or an output folder."""
    path = Path(model)
    if (path / "saved_model.pb").exists():
        return path
    if not path.is_dir():
        raise InputError(f"{model} is not a folder. Give a run's --out folder, or one version inside it.")
    serving = ServingFolder(
        path.absolute().parent if path.name == "serving" and not (path / "serving").exists() else path
    )
    live = serving.live()
    if live is None:
        raise InputError(f"No model has been pushed to {model} yet.")
    return serving.folder(live)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
