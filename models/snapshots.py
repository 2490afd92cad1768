"""Training's progress on disk, so that a run that was stopped goes on where it was."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable
from typing import Any

import tensorflow as tf

# Saving takes at most about this share of training's time.
_TIME_SHARE = 1 / 25


class Snapshots:
    """One file, replaced whole. Its name must change with the data, the settings and the code."""

    def __init__(self, path: str | None, seconds: float = 0) -> None:
        self._path, self._seconds = path, seconds
        self._due = time.monotonic() + seconds

    def load(self) -> Any:
        if not self._path or not tf.io.gfile.exists(self._path):
            return None
        with tf.io.gfile.GFile(self._path, "rb") as file:
            return pickle.loads(file.read())

    def offer(self, state: Callable[[], Any]) -> None:
        """Saves the state if enough time has passed since the last save."""
        if time.monotonic() >= self._due:
            self.save(state())

    def save(self, state: Any) -> None:
        if not self._path:
            return
        started = time.monotonic()
        tf.io.gfile.makedirs(os.path.dirname(self._path))
        with tf.io.gfile.GFile(f"{self._path}.partial", "wb") as file:
            pickle.dump(state, file, protocol=4)
        tf.io.gfile.rename(f"{self._path}.partial", self._path, overwrite=True)
        now = time.monotonic()
        self._due = now + max(self._seconds, (now - started) / _TIME_SHARE)
