"""Keeps the live version loaded, through pushes and rollbacks."""

import asyncio
import contextlib
import ctypes
import gc
import sys
import time
import weakref
from pathlib import Path
from typing import Any, NamedTuple

from commands.server.rest import version_status
from common.errors import InputError
from common.progress import log
from common.storage import StoragePath, local_folder, storage_path
from models.inference.model import RUNTIME_FILES, LoadedModel
from registry.versions import MANIFEST, find_version, read_verified, version_at

# Each look at a bucket is several paid requests.
_POLL_SECONDS, _BUCKET_POLL_SECONDS = 0.5, 10
_RETRY_SECONDS = 60
_REMEMBERED_VERSIONS = 10


class Served(NamedTuple):
    number: int
    model: LoadedModel


class LiveVersion:
    """A request holds on to the `current` that it began with, so a change of version disturbs none."""

    def __init__(self, model: str, runtime: str) -> None:
        self._path, self._runtime = storage_path(model), runtime
        version = find_version(model)
        self.current, self._identity = _load(version, runtime), _identity(version)
        self.load_failures = 0
        # The status of the versions that were replaced or did not load.
        self._ended: dict[int, dict[str, Any]] = {}
        self._failed_identity: object = None
        self._retry_at, self._has_just_loaded = 0.0, True

    def statuses(self) -> list[dict[str, Any]]:
        number = self.current.number
        statuses = self._ended | {number: version_status(number, "AVAILABLE")}
        return [statuses[key] for key in sorted(statuses, reverse=True)]

    async def follow(self) -> None:
        last_error = ""
        while True:
            await asyncio.sleep(_POLL_SECONDS if isinstance(self._path, Path) else _BUCKET_POLL_SECONDS)
            try:
                await asyncio.to_thread(self.refresh)
                last_error = ""
            except Exception as error:  # a disk or bucket may be out of reach for a while
                if str(error) != last_error:
                    log.warning("%s cannot be read, so its last version is served: %s", self._path, error)
                last_error = str(error)

    def refresh(self) -> None:
        # This waits until the next look, by when the requests for the old version have finished.
        if self._has_just_loaded:
            self._has_just_loaded = False
            _release_memory()
        if not (version := version_at(self._path)) or (identity := _identity(version)) == self._identity:
            return
        is_retry, previous = identity == self._failed_identity, self.current.number
        if is_retry and time.monotonic() < self._retry_at:
            return
        try:
            self.current, self._identity = _load(version, self._runtime), identity
        except Exception as error:
            self.load_failures += 1
            self._failed_identity, self._retry_at = identity, time.monotonic() + _RETRY_SECONDS
            if version.name.isdecimal():
                self._end(int(version.name), "The version could not be loaded. The server's log says why.")
            if not is_retry:
                cause = error if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
                log.warning("%s does not load, so version %d is still served. %s", version, previous, cause)
            return
        self._end(previous)
        log.info("Now serving version %d (%s).", self.current.number, self.current.model.runtime)
        self._has_just_loaded = True

    def _end(self, number: int, error: str = "") -> None:
        ended = self._ended | {number: version_status(number, "END", error)}
        self._ended = dict(sorted(ended.items())[-_REMEMBERED_VERSIONS:])


def _release_memory() -> None:
    # A loaded SavedModel holds reference cycles, and glibc keeps freed memory unless it is told not to.
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def _identity(version: StoragePath) -> object:
    """Returns a value that also changes when an output folder is deleted and trained again."""
    with contextlib.suppress(FileNotFoundError):
        return version, hash((version / MANIFEST).read_bytes())
    return version, None


def _load(version: StoragePath, runtime: str) -> Served:
    """Returns the version once it has made a prediction, so that no request is the first to try it."""
    manifest = read_verified(version, RUNTIME_FILES)
    with contextlib.ExitStack() as stack:
        model = LoadedModel(str(stack.enter_context(local_folder(version))), manifest, runtime)
        model.predict({name: ["warm up"] for name in manifest.inputs})
        # A copy from a bucket lasts as long as the model, whose other signatures are loaded on demand.
        weakref.finalize(model, stack.pop_all().close)
    return Served(int(version.name) if version.name.isdecimal() else manifest.version, model)
