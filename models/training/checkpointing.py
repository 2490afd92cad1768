"""Saves the progress of training, so that an interrupted run can resume.

A checkpoint is an .npz archive followed by its CRC-32. The archive holds the state as JSON, in which each
array is replaced by the name of another entry. Nothing is pickled, so loading a checkpoint cannot run code.
"""

import io
import json
import time
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pydantic

from common.progress import log
from common.storage import atomic_write, storage_path
from models.training.frozen import FrozenStart
from models.training.loop import Attempt

# Checkpoints are spaced so that saving takes at most about this fraction of the training time.
_MAX_SAVING_FRACTION = 1 / 25
_CHECKSUM_BYTES = 4


@pydantic.with_config(arbitrary_types_allowed=True)
@dataclass(frozen=True)
class TrainingState:
    start: FrozenStart
    attempts: list[Attempt]
    # The result of `Learner.state`. It is needed only in the middle of an attempt.
    variables: list[np.ndarray] | None = None


class TrainingCheckpoints:
    """Keeps the latest state in one file, whose name must depend on the data, the settings and the code."""

    def __init__(self, path: str | None, interval_seconds: float = 0) -> None:
        self._path, self._interval_seconds = storage_path(path) if path else None, interval_seconds
        self._next_save = time.monotonic() + interval_seconds

    def load(self) -> TrainingState | None:
        """Returns the saved state, or None if the file is missing or damaged."""
        if not (self._path and self._path.exists()):
            return None
        content = memoryview(self._path.read_bytes())
        archive, checksum = content[:-_CHECKSUM_BYTES], content[-_CHECKSUM_BYTES:]
        if not archive or _checksum(archive) != checksum:
            log.warning("The checkpoint %s is damaged, so training starts from the beginning.", self._path)
            return None
        return _deserialize(archive)

    def save_if_due(self, get_state: Callable[[], TrainingState]) -> None:
        if self._path and time.monotonic() >= self._next_save:
            self.save(get_state())

    def save(self, state: TrainingState) -> None:
        if not self._path:
            return
        started = time.monotonic()
        archive = _serialize(state)
        with atomic_write(self._path) as file:
            file.writelines([archive, _checksum(archive)])
        now = time.monotonic()
        self._next_save = now + max(self._interval_seconds, (now - started) / _MAX_SAVING_FRACTION)


def _checksum(archive: memoryview) -> bytes:
    return zlib.crc32(archive).to_bytes(_CHECKSUM_BYTES, "big")


def _serialize(state: TrainingState) -> memoryview:
    arrays: dict[str, Any] = {}

    def to_json(value: object) -> dict[str, Any]:
        if not isinstance(value, np.ndarray | np.generic):
            return vars(value)  # the fields of a dataclass
        arrays[name := f"array_{len(arrays)}"] = value
        return {"__array__": name}

    text = json.dumps(state, default=to_json)
    np.savez(file := io.BytesIO(), allow_pickle=False, state=np.frombuffer(text.encode(), np.uint8), **arrays)
    return file.getbuffer()


def _deserialize(archive: memoryview) -> TrainingState:
    with np.load(io.BytesIO(archive), allow_pickle=False) as entries:
        fields = json.loads(
            entries["state"].tobytes(),
            object_hook=lambda value: entries[value["__array__"]] if "__array__" in value else value,
        )
    return pydantic.TypeAdapter(TrainingState).validate_python(fields)
