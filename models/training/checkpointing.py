"""Training's progress on disk, so that a run that was stopped goes on where it was."""

from __future__ import annotations

import pickle
import time
import zlib
from collections.abc import Callable
from typing import Any

from common.progress import log
from common.storage import place, replacing

# Saving takes at most about this share of training's time.
_TIME_SHARE = 1 / 25


class TrainingCheckpoints:
    """One file, replaced whole. Its name must change with the data, the settings and the code."""

    def __init__(self, path: str | None, seconds: float = 0) -> None:
        self._path, self._seconds = place(path) if path else None, seconds
        self._due = time.monotonic() + seconds

    def load(self) -> Any:
        if not (self._path and self._path.exists()):
            return None
        content = memoryview(self._path.read_bytes())
        if zlib.crc32(content[:-4]).to_bytes(4, "big") != content[-4:] or len(content) <= 4:
            log.warning("The checkpoint %s is damaged, so training starts from the beginning.", self._path)
            return None
        return pickle.loads(content[:-4])

    def offer(self, state: Callable[[], Any]) -> None:
        """Saves the state if enough time has passed since the last save."""
        if self._path and time.monotonic() >= self._due:
            self.save(state())

    def save(self, state: Any) -> None:
        if not self._path:
            return
        started = time.monotonic()
        with replacing(self._path) as file:
            content = pickle.dumps(state, protocol=4)
            file.writelines([content, zlib.crc32(content).to_bytes(4, "big")])
        now = time.monotonic()
        self._due = now + max(self._seconds, (now - started) / _TIME_SHARE)
