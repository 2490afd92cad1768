"""The terminal. Our own lines reach it; all that libraries print, from Python or C++, goes to the log."""

from __future__ import annotations

import contextlib
import logging
import os
import re
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from common.errors import InputError, RunFailed
from common.progress import log

_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_QUIET_SECONDS = 30


def printable(text: str) -> str:
    """Users' text must not steer the terminal or reverse a line. With JSON's escapes, JSON stays valid."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match.group()):04x}", text)


class Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._out, self._err = _duplicate(1), _duplicate(2)
        self._bar: Any = None
        self._line_open = False
        self._activity = ""
        self._started = self._reported = 0.0
        self._first = 0
        self.log_file: Path | None = None
        self._indent = ""
        log.setLevel(logging.DEBUG)
        log.addHandler(self)
        log.propagate = False

    def divert(self, log_file: Path) -> None:
        """From here on, the process's standard output and error are the log file."""
        self.log_file = log_file
        with log_file.open("ab") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", force=True)

    def begin(self, step: str) -> None:
        """Opens a line that `end` completes, unless something is said in between."""
        self._clear()
        print(f"{step:27}", end="", file=self._err, flush=True)
        self._line_open, self._indent = True, " " * 8

    def end(self, outcome: str) -> None:
        lead = "" if self._line_open else f"{self._indent}{'done':19}"
        self._line_open, self._indent = False, ""
        self.say(lead + outcome)

    def result(self, text: str) -> None:
        self._clear()
        print(printable(text), file=self._out, flush=True)

    def say(self, text: str) -> None:
        self._clear()
        print(printable(text), file=self._err, flush=True)

    def explain(self, error: BaseException) -> tuple[int, str]:
        """The exit status and a short message. An unexpected error leaves its traceback in the log."""
        if isinstance(error, InputError | RunFailed):
            return 2 if isinstance(error, InputError) else 1, str(error)
        if isinstance(error, KeyboardInterrupt):
            return 1, "Stopped."
        with contextlib.suppress(OSError):  # the disk may be full
            traceback.print_exception(error)
            sys.stderr.flush()
        # TensorFlow and Beam put a whole traceback in the message, and the cause last.
        cause = f"{type(error).__name__}: {' '.join(str(error).split())[-400:]}"
        return 1, f"{cause}\nThe full log is in {self.log_file}" if self.log_file else cause

    @contextlib.contextmanager
    def temporary_log(self) -> Iterator[None]:
        """For commands with no output folder. The file is kept only if something unexpected happens."""
        descriptor, name = tempfile.mkstemp(prefix="bertline-", suffix=".log")
        os.close(descriptor)
        self.divert(Path(name))
        try:
            yield
        except (InputError, KeyboardInterrupt, BrokenPipeError):
            os.remove(name)
            raise
        os.remove(name)

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "progress"):
            self._progress(*record.progress)
            return
        if self.log_file:
            logging.root.handlers[0].handle(record)
        if record.levelno >= logging.INFO:
            self.say(self._indent + record.getMessage())

    def _progress(self, activity: str, done: int, total: int) -> None:
        from tqdm import tqdm

        now = time.monotonic()
        if activity != self._activity:
            self._clear()
            self._activity, self._started, self._reported, self._first = activity, now, now, done
        if self._err.isatty():
            if self._bar is None:
                shape = self._indent + "{desc} {percentage:3.0f}% |{bar:24}| {remaining} left"
                self._bar = tqdm(
                    desc=activity,
                    total=total,
                    initial=done,
                    file=self._err,
                    leave=False,
                    bar_format=shape,
                    smoothing=0.02,
                )
            self._bar.update(done - self._bar.n)
        elif now - self._reported >= _QUIET_SECONDS and done > self._first:
            left = (now - self._started) / (done - self._first) * (total - done)
            self._reported = now
            self.say(f"{self._indent}{activity} {done / total:.0%}, {tqdm.format_interval(left)} left")
        if done == total:
            self._clear()
            self._activity = ""

    def _clear(self) -> None:
        """Leaves the cursor at the start of an empty line."""
        if self._line_open:
            print(file=self._err, flush=True)
            self._line_open = False
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _duplicate(descriptor: int) -> TextIO:
    return os.fdopen(os.dup(descriptor), "w", errors="backslashreplace")
