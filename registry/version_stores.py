"""Adds and removes versions on a disk or in a bucket, so that a server never loads a partial one."""

import contextlib
import fcntl
import shutil
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path

from common import integrity
from common.storage import BucketPath, StoragePath, fsync, remove
from registry.versions import GRAPH, folder_numbers, version_numbers

_STAGING_PREFIX, _LAST_NUMBER_FILE = ".staging-", ".last-version.json"
# A bucket lock is held for seconds and an upload takes minutes, so older ones belong to dead processes.
_STALE_LOCK_SECONDS, _STALE_UPLOAD_SECONDS = 120, 3600

# Writes a complete version with the given number to a folder that does not exist yet.
type Build = Callable[[Path, int], None]


def _highest_number(serving: StoragePath) -> int:
    """Returns the highest number ever used. None is reused, as TF Serving never retries a failed version."""
    recorded = integrity.read_json_or_none(serving.parent / _LAST_NUMBER_FILE) or {}
    return max([int(recorded.get("version", 0)), *folder_numbers(serving)])


def _record_number(serving: StoragePath, version: int) -> None:
    integrity.write_json(serving.parent / _LAST_NUMBER_FILE, {"version": version})


class DiskVersionStore:
    """Builds a version in a hidden folder, and makes it live with one atomic rename."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def add(self, build: Build, check_live_unchanged: Callable[[], None]) -> int:
        with self._locked(), self._staging_folder() as staged:
            check_live_unchanged()
            version = _highest_number(self._path) + 1
            build(staged, version)
            for path in (*staged.rglob("*"), staged):
                fsync(path)
            # Checked again in case a writer ignores the lock. The rename fails if the number is taken.
            check_live_unchanged()
            _record_number(self._path, version)
            staged.rename(self._path / str(version))
        fsync(self._path)
        return version

    def prune(self, keep: int) -> None:
        with self._locked():
            for version in version_numbers(self._path)[:-keep]:
                with self._staging_folder() as hidden:
                    (self._path / str(version)).rename(hidden)
            for leftover in self._path.glob(f"{_STAGING_PREFIX}*"):
                shutil.rmtree(leftover)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Locks the serving folder. A run's lock is separate, so a rollback need not wait for training."""
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with (self._path.parent / ".serving.lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            yield

    @contextlib.contextmanager
    def _staging_folder(self) -> Iterator[Path]:
        self._path.mkdir(exist_ok=True)
        path = self._path / f"{_STAGING_PREFIX}{uuid.uuid4().hex}"
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)


class BucketVersionStore:
    """Uploads a version to a staging folder, and then copies it into place with saved_model.pb last.

    A bucket cannot rename a folder, and a server tries to load the highest version as soon as it has any
    file. A copy within the bucket takes only moments.
    """

    def __init__(self, path: BucketPath) -> None:
        self._path, self._staging = path, path.parent / ".staging"

    def add(self, build: Build, check_live_unchanged: Callable[[], None]) -> int:
        check_live_unchanged()
        with self._locked():
            version, uploaded = _highest_number(self._path) + 1, self._staging / uuid.uuid4().hex
            _record_number(self._path, version)
        with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cleanup:
            staged = Path(scratch, "version")
            build(staged, version)
            names = [str(path.relative_to(staged)) for path in staged.rglob("*") if path.is_file()]
            cleanup.callback(remove, uploaded)
            for name in names:
                (uploaded / name).blob.upload_from_filename(str(staged / name))
            with self._locked():
                check_live_unchanged()
                try:
                    for name in sorted(names, key=lambda name: name == GRAPH):
                        source, key = (uploaded / name).blob, (self._path / str(version) / name).key
                        source.bucket.copy_blob(source, source.bucket, key)
                finally:
                    self._remove_unfinished()
        return version

    def prune(self, keep: int) -> None:
        with self._locked():
            for number in version_numbers(self._path)[:-keep]:
                remove(self._path / str(number) / GRAPH)
            self._remove_unfinished()
        for blob in list(self._staging.objects()):
            if time.time() - blob.updated.timestamp() > _STALE_UPLOAD_SECONDS:
                blob.delete()

    def _remove_unfinished(self) -> None:
        for number in set(folder_numbers(self._path)) - set(version_numbers(self._path)):
            _record_number(self._path, _highest_number(self._path))
            remove(self._path / str(number))

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Takes a lock object. Its write is conditional on the generation, so only one contender succeeds."""
        from google.api_core.exceptions import PreconditionFailed

        lock = (self._path.parent / ".serving.lock").blob
        while True:
            held = lock.bucket.get_blob(lock.name)
            if held is None or time.time() - held.updated.timestamp() > _STALE_LOCK_SECONDS:
                with contextlib.suppress(PreconditionFailed):
                    lock.upload_from_string("", if_generation_match=held.generation if held else 0)
                    break
            time.sleep(1)
        try:
            yield
        finally:
            lock.delete(if_generation_match=lock.generation)
