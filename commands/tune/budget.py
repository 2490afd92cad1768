"""The time limit of a search, which is shared by all the commands that resume it."""

import contextlib
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.errors import InputError
from common.storage import atomic_write

_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(s|m|h)(?:ec(?:ond)?s?|in(?:ute)?s?|(?:ou)?rs?)?")
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3600}
_MAX_SECONDS = 30 * 24 * 3600
_TICK_SECONDS = 1.0
# Time reserved for finishing the current operation and for writing the result.
_RESERVE_SECONDS, _RESERVE_FRACTION = 2.0, 0.01


class OutOfTime(BaseException):
    """The budget is used up. This is not an Exception, because libraries would catch and wrap one."""


def parse_duration(text: str) -> float:
    """Returns the seconds in a duration such as "90s", "45 min" or "2 hours"."""
    match = _DURATION.fullmatch(text.strip().lower())
    if match and 0 < (seconds := float(match[1]) * _SECONDS_PER_UNIT[match[2]]) <= _MAX_SECONDS:
        return seconds
    raise InputError(
        f"--budget {text}: give a time with its unit, such as 90s, 45m or 2h, of at most 30 days."
    )


class Budget:
    def __init__(self, seconds: float, started: float, file: Path) -> None:
        """`started` is this command's start on `time.monotonic`. `file` stores the seconds spent so far."""
        self._usable_seconds, self._file = seconds * (1 - _RESERVE_FRACTION) - _RESERVE_SECONDS, file
        self._origin = started - (float(file.read_text()) if file.exists() else 0.0)

    @staticmethod
    def is_intact(file: Path) -> bool:
        return not file.exists() or re.fullmatch(rb"\d+\.\d+", file.read_bytes()) is not None

    def spent(self) -> float:
        return time.monotonic() - self._origin

    def remaining(self) -> float:
        return self._usable_seconds - self.spent()

    def record(self) -> None:
        with atomic_write(self._file) as file:
            file.write(str(self.spent()).encode())

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        """Interrupts the block with OutOfTime when time is up. Saves the time spent, in case of a kill."""

        def tick(*_: Any) -> None:
            self.record()
            if self.remaining() <= 0:
                raise OutOfTime

        tick()
        signal.signal(signal.SIGALRM, tick)
        signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
