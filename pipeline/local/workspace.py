"""Locks the output folder for one run, and creates the run's folder for its log and report."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from common.errors import InputError, RunFailed
from pipeline.privacy import RUN_FOLDERS, make_private
from registry.serving_folder import new_run_id


class Workspace(contextlib.ExitStack):
    def __init__(self, out: str, private: bool, subfolder: str | None = None) -> None:
        """With `subfolder`, the lock and the log are kept there, so that normal runs are not blocked."""
        super().__init__()
        if "://" in out or set(out) & set("*?[]\\"):
            # TFX finds its artifacts by glob patterns that begin with this path.
            raise InputError(f"--out {out}: give a local folder whose path has none of * ? [ ] \\ in it.")
        self._root, self._private = out, private
        self._folders = (subfolder,) if subfolder else RUN_FOLDERS
        self.out = Path(out, subfolder or "")
        self.run = new_run_id()
        self.folder = self.out / "runs" / self.run
        self.log = self.folder / "run.log"

    def __enter__(self) -> Self:
        self.enter_context(locked(self.out))
        if self._private:
            make_private(self._root, self._folders)
        self.folder.mkdir(parents=True)
        return self


@contextlib.contextmanager
def locked(out: Path) -> Iterator[None]:
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = (out / ".run.lock").open("a+")
    except OSError as error:
        raise InputError(f"--out {out}: cannot write there: {error.strerror}.") from error
    with lock:
        try:
            # The operating system releases this lock when the process ends, however it ends.
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            lock.seek(0)
            process = lock.read()
            raise RunFailed(f"Another run (process {process}) is using {out}. Nothing was done.") from None
        lock.truncate(0)
        print(os.getpid(), end="", file=lock, flush=True)
        yield
