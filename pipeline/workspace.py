"""The output folder as one run's own: its lock, log and report."""

from __future__ import annotations

import fcntl
import os
import re
import shutil
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from components.serving_folder import write_atomically
from preprocessing.errors import InputError, RunFailed

_KEPT_RUNS = 100
# Only what bears our own names is ever removed: --out may be a folder with other things in it.
_RUN = re.compile(r"\d{8}T\d{6}\.\d{6}Z")
_CHECKPOINT = re.compile(r"[0-9a-f]{16}(\.partial)?")


class Workspace:
    def __init__(self, out: str) -> None:
        if "://" in out or set(out) & set("*?[]\\"):
            # TFX finds its artifacts by glob patterns that begin with this path.
            raise InputError(f"--out {out}: give a local folder whose path has none of * ? [ ] \\ in it.")
        self.out = Path(out)
        self.run = datetime.now(timezone.utc).strftime("%Y%m%dT%H%M%S.%fZ")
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

    def report(self, run: str) -> Path:
        return self.out / "runs" / run / "report.json"

    def ensure_report(self, decision: dict[str, Any]) -> None:
        report = self.report(decision["run"])
        if not report.exists():
            report.parent.mkdir(exist_ok=True)
            write_atomically(report, decision)

    def forget_checkpoints(self, keep_newest: int) -> None:
        """The newest spares the training when only test rows or slices change."""
        files = [path for path in self.out.glob("checkpoints/*") if _CHECKPOINT.fullmatch(path.name)]
        for path in sorted(files, key=os.path.getmtime, reverse=True)[keep_newest:]:
            path.unlink()

    def prune_runs(self, keep: str) -> None:
        runs = sorted(path for path in self.folder.parent.iterdir() if _RUN.fullmatch(path.name))
        for path in runs[:-_KEPT_RUNS]:
            if path.name != keep:
                shutil.rmtree(path)
