"""How a version's files appear and vanish, so that a server never loads half of one."""

from __future__ import annotations

import contextlib
import fcntl
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from preprocessing.errors import RunFailed
from preprocessing.places import BucketPath, children, remove, sync

GRAPH = "saved_model.pb"
_HIDDEN = ".staging-"
# No upload takes this long, so an unfinished version of this age was left by a push that died.
_ABANDONED_SECONDS = 3600

# Writes a whole version, of the given number, to a folder that does not exist yet.
Build = Callable[[Path, int], None]


class DiskShelf:
    """A version is built under a hidden name, and goes live with one rename."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def versions(self) -> list[int]:
        return _numbers(self._path)

    def add(self, build: Build, still_wanted: Callable[[], None]) -> int:
        with self._changing(), self._hidden() as staged:
            still_wanted()
            version = max(self.versions(), default=0) + 1
            build(staged, version)
            for path in (*staged.rglob("*"), staged):
                sync(path)
            # Again, for a writer that knows nothing of the lock. The rename fails if the number is taken.
            still_wanted()
            staged.rename(self._path / str(version))
        sync(self._path)
        return version

    def prune(self, keep: int) -> None:
        with self._changing():
            for version in self.versions()[:-keep]:
                with self._hidden() as hidden:
                    (self._path / str(version)).rename(hidden)
            for leftover in self._path.glob(f"{_HIDDEN}*"):
                shutil.rmtree(leftover)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """Held for seconds, unlike a run's lock, so that a rollback need not wait for training to end."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with (self._path.parent / ".serving.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def _hidden(self) -> Iterator[Path]:
        self._path.mkdir(exist_ok=True)
        path = self._path / f"{_HIDDEN}{uuid.uuid4().hex}"
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)


class BucketShelf:
    """A bucket cannot rename a folder. A version counts, for us and for a server, once it has its graph."""

    def __init__(self, path: BucketPath) -> None:
        self._path = path

    def versions(self) -> list[int]:
        return [number for number in _numbers(self._path) if (self._path / str(number) / GRAPH).exists()]

    def add(self, build: Build, still_wanted: Callable[[], None]) -> int:
        from google.api_core.exceptions import PreconditionFailed

        still_wanted()
        version = max(_numbers(self._path), default=0) + 1
        folder = self._path / str(version)
        with tempfile.TemporaryDirectory() as scratch:
            staged = Path(scratch, "version")
            build(staged, version)
            # Of two pushes that chose one number, only one can create this object.
            try:
                (folder / ".claim").blob.upload_from_string(uuid.uuid4().hex, if_generation_match=0)
            except PreconditionFailed:
                raise RunFailed(f"Another push has taken {folder}, so nothing was pushed.") from None
            try:
                for path in staged.rglob("*"):
                    if path.is_file() and path != staged / GRAPH:
                        (folder / str(path.relative_to(staged))).blob.upload_from_filename(str(path))
                still_wanted()
            except BaseException:
                remove(folder)
                raise
            (folder / GRAPH).blob.upload_from_filename(str(staged / GRAPH))
        return version

    def prune(self, keep: int) -> None:
        versions = self.versions()
        for number in set(_numbers(self._path)) - set(versions[-keep:]):
            folder = self._path / str(number)
            if number in versions:
                remove(folder / GRAPH)
            elif any(time.time() - one.updated.timestamp() < _ABANDONED_SECONDS for one in folder.objects()):
                continue
            remove(folder)


def _numbers(folder: Path | BucketPath) -> list[int]:
    return sorted(int(path.name) for path in children(folder) if path.name.isdecimal())
