"""The output folder as one run's own: its lock and its log."""

from __future__ import annotations

import fcntl
import os
from pathlib import Path

from pipeline.outcome import new_run_id
from preprocessing.errors import InputError, RunFailed


class Workspace:
    def __init__(self, out: str) -> None:
        if "://" in out or set(out) & set("*?[]\\"):
            # TFX finds its artifacts by glob patterns that begin with this path.
            raise InputError(f"--out {out}: give a local folder whose path has none of * ? [ ] \\ in it.")
        self.out = Path(out)
        self.run = new_run_id()
        self.folder = self.out / "runs" / self.run
        self.log = self.folder / "run.log"

    def __enter__(self) -> Workspace:
        try:
            self.out.mkdir(parents=True, exist_ok=True)
            self._lock = (self.out / ".run.lock").open("a+")
        except OSError as error:
            raise InputError(f"--out {self.out}: cannot write there: {error.strerror}.") from error
        try:
            # The system drops this lock when the process ends, however it ends.
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.seek(0)
            raise RunFailed(
                f"Another run (process {self._lock.read()}) is using {self.out}. Nothing was done."
            ) from None
        self._lock.truncate(0)
        print(os.getpid(), end="", file=self._lock, flush=True)
        self.folder.mkdir(parents=True)
        return self

    def __exit__(self, *_: object) -> None:
        self._lock.close()
