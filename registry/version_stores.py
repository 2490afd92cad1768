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

from common import integrity
from common.storage import BucketPath, StoragePath, remove, sync
from registry.versions import GRAPH, folder_numbers, version_numbers

_HIDDEN, _LAST_NUMBER = ".staging-", ".last-version.json"
# A lock on a bucket is held for seconds and an upload takes minutes, so older ones were left by the dead.
_LOCK_SECONDS, _UPLOAD_SECONDS = 120, 3600

# Writes a whole version, of the given number, to a folder that does not exist yet.
type Build = Callable[[Path, int], None]


def _highest_number(serving: StoragePath) -> int:
    """Returns the highest number ever given out, since TF Serving never retries a version that has failed."""
    recorded = integrity.read_json_or_none(serving.parent / _LAST_NUMBER, ["version"])
    return max([recorded["version"] if recorded else 0, *folder_numbers(serving)])


def _record_number(serving: StoragePath, version: int) -> None:
    integrity.write_json(serving.parent / _LAST_NUMBER, {"version": version})


class DiskVersionStore:
    """A version is built under a hidden name, and goes live with one rename."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def versions(self) -> list[int]:
        return version_numbers(self._path)

    def add(self, build: Build, still_wanted: Callable[[], None]) -> int:
        with self._changing(), self._hidden() as staged:
            still_wanted()
            version = _highest_number(self._path) + 1
            build(staged, version)
            for path in (*staged.rglob("*"), staged):
                sync(path)
            # Again, for a writer that knows nothing of the lock. The rename fails if the number is taken.
            still_wanted()
            _record_number(self._path, version)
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


class BucketVersionStore:
    """A bucket cannot rename a folder, and a server tries the highest one as soon as it holds anything.

    So a version is uploaded elsewhere and then copied in, which takes moments. Its graph goes last.
    """

    def __init__(self, path: BucketPath) -> None:
        self._path, self._staging = path, path.parent / ".staging"

    def versions(self) -> list[int]:
        return version_numbers(self._path)

    def add(self, build: Build, still_wanted: Callable[[], None]) -> int:
        still_wanted()
        with self._changing():
            version, uploaded = _highest_number(self._path) + 1, self._staging / uuid.uuid4().hex
            _record_number(self._path, version)
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cleanup:
            staged = Path(scratch, "version")
            build(staged, version)
            names = [str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file()]
            cleanup.callback(remove, uploaded)
            for name in names:
                (uploaded / name).blob.upload_from_filename(str(staged / name))
            with self._changing():
                still_wanted()
                try:
                    for name in sorted(names, key=GRAPH.__eq__):
                        source, key = (uploaded / name).blob, (self._path / str(version) / name).key
                        source.bucket.copy_blob(source, source.bucket, key)
                finally:
                    self._remove_unfinished()
        return version

    def prune(self, keep: int) -> None:
        with self._changing():
            for number in self.versions()[:-keep]:
                remove(self._path / str(number) / GRAPH)
            self._remove_unfinished()
        for blob in list(self._staging.objects()):
            if time.time() - blob.updated.timestamp() > _UPLOAD_SECONDS:
                blob.delete()

    def _remove_unfinished(self) -> None:
        for number in set(folder_numbers(self._path)) - set(self.versions()):
            _record_number(self._path, _highest_number(self._path))
            remove(self._path / str(number))

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        """A write that names the object's generation succeeds for only one of those who try it."""
        from google.api_core.exceptions import PreconditionFailed

        lock = (self._path.parent / ".serving.lock").blob
        while True:
            held = lock.bucket.get_blob(lock.name)
            if held is None or time.time() - held.updated.timestamp() > _LOCK_SECONDS:
                with contextlib.suppress(PreconditionFailed):
                    lock.upload_from_string("", if_generation_match=held.generation if held else 0)
                    break
            time.sleep(1)
        try:
            yield
        finally:
            lock.delete(if_generation_match=lock.generation)
