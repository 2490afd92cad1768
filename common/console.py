"""Terminal output. Only Bertline's messages are shown; what libraries print goes to the log file."""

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

_UNSAFE_CHARACTERS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_PROGRESS_INTERVAL_SECONDS = 30


def escape_control_characters(text: str) -> str:
    """Returns the text with control and text-direction characters escaped. Valid JSON stays valid."""
    return _UNSAFE_CHARACTERS.sub(lambda match: f"\\u{ord(match.group()):04x}", text)


class Console(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self._stdout, self._stderr = _duplicate_stream(1), _duplicate_stream(2)
        self._bar: Any = None
        self._line_open = False
        self._activity = ""
        self._started_at = self._reported_at = 0.0
        self._initial_done = 0
        self.log_file: Path | None = None
        self._indent = ""
        log.setLevel(logging.DEBUG)
        log.addHandler(self)
        log.propagate = False

    def redirect_to_log(self, log_file: Path) -> None:
        """Redirects the process's standard output and error to the log file, including what C++ prints."""
        self.log_file = log_file
        with log_file.open("ab") as file:
            for descriptor in (1, 2):
                os.dup2(file.fileno(), descriptor)
        logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s", force=True)

    def begin_step(self, step: str) -> None:
        """Prints a step's name. `end_step` completes the line, unless other output comes in between."""
        self._finish_line()
        print(f"{step:27}", end="", file=self._stderr, flush=True)
        self._line_open, self._indent = True, " " * 8

    def end_step(self, outcome: str) -> None:
        prefix = "" if self._line_open else f"{self._indent}{'done':19}"
        self._line_open, self._indent = False, ""
        self.say(prefix + outcome)

    def result(self, text: str) -> None:
        self._finish_line()
        print(escape_control_characters(text), file=self._stdout, flush=True)

    def say(self, text: str) -> None:
        self._finish_line()
        print(escape_control_characters(text), file=self._stderr, flush=True)

    def describe_error(self, error: BaseException) -> tuple[int, str]:
        """Returns the exit status and a short message, and logs the traceback of an unexpected error."""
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
        """Logs to a temporary file, kept only after a failure. For commands with no output folder."""
        descriptor, name = tempfile.mkstemp(prefix="bertline-", suffix=".log")
        os.close(descriptor)
        self.redirect_to_log(Path(name))
        try:
            yield
        except (InputError, KeyboardInterrupt, BrokenPipeError):
            os.remove(name)
            raise
        os.remove(name)

    def emit(self, record: logging.LogRecord) -> None:
        if hasattr(record, "progress"):
            self._show_progress(*record.progress)
            return
        if self.log_file:
            logging.root.handlers[0].handle(record)
        if record.levelno >= logging.INFO:
            self.say(self._indent + record.getMessage())

    def _show_progress(self, activity: str, done: int, total: int) -> None:
        from tqdm import tqdm

        now = time.monotonic()
        if activity != self._activity:
            self._finish_line()
            self._activity, self._initial_done = activity, done
            self._started_at = self._reported_at = now
        if self._stderr.isatty():
            if self._bar is None:
                bar_format = self._indent + "{desc} {percentage:3.0f}% |{bar:24}| {remaining} left"
                style: dict[str, Any] = {"bar_format": bar_format, "leave": False, "smoothing": 0.02}
                self._bar = tqdm(desc=activity, total=total, initial=done, file=self._stderr, **style)
            self._bar.update(done - self._bar.n)
        elif now - self._reported_at >= _PROGRESS_INTERVAL_SECONDS and done > self._initial_done:
            remaining = (now - self._started_at) / (done - self._initial_done) * (total - done)
            self._reported_at = now
            self.say(f"{self._indent}{activity} {done / total:.0%}, {tqdm.format_interval(remaining)} left")
        if done == total:
            self._finish_line()
            self._activity = ""

    def _finish_line(self) -> None:
        """Closes any open line or progress bar, so that the cursor is at the start of an empty line."""
        if self._line_open:
            print(file=self._stderr, flush=True)
            self._line_open = False
        if self._bar is not None:
            self._bar.close()
            self._bar = None


def _duplicate_stream(descriptor: int) -> TextIO:
    return os.fdopen(os.dup(descriptor), "w", errors="backslashreplace")
