"""The time that a search may take, over all its sittings."""

from __future__ import annotations

import contextlib
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.errors import InputError
from common.storage import replacing

_UNITS = {"s": 1, "m": 60, "h": 3600}
_MOST_SECONDS = 30 * 24 * 3600
_TICK_SECONDS = 1.0
# For the operation that is under way when time runs out, and for writing the result.
_SPARE_SECONDS, _SPARE_SHARE = 2.0, 0.01


class OutOfTime(BaseException):
    """Not an Exception, which libraries would catch and wrap."""


def parse_duration(text: str) -> float:
    match = re.fullmatch(
        r"(\d+(?:\.\d+)?) ?(s|m|h)(?:ec(?:ond)?s?|in(?:ute)?s?|(?:ou)?rs?)?", text.strip().lower()
    )
    if not match or not 0 < float(match[1]) * _UNITS[match[2]] <= _MOST_SECONDS:
        raise InputError(
            f"--budget {text}: give a time with its unit, such as 90s, 45m or 2h, of at most 30 days."
        )
    return float(match[1]) * _UNITS[match[2]]


class Budget:
    def __init__(self, seconds: float, started: float, file: Path) -> None:
        """`started` is when this sitting began, by `time.monotonic`. `file` holds the time spent so far."""
        self._usable, self._file = seconds * (1 - _SPARE_SHARE) - _SPARE_SECONDS, file
        self._zero = started - (float(file.read_text()) if file.exists() else 0.0)

    @staticmethod
    def is_whole(file: Path) -> bool:
        return not file.exists() or re.fullmatch(rb"\d+\.\d+", file.read_bytes()) is not None

    def spent(self) -> float:
        return time.monotonic() - self._zero

    def left(self) -> float:
        return self._usable - self.spent()

    def record(self) -> None:
        with replacing(self._file) as file:
            file.write(str(self.spent()).encode())

    @contextlib.contextmanager
    def enforced(self) -> Iterator[None]:
        """Raises OutOfTime in whatever is running, and keeps the time spent on record in case of a kill."""

        def tick(*_: Any) -> None:
            self.record()
            if self.left() <= 0:
                raise OutOfTime

        tick()
        signal.signal(signal.SIGALRM, tick)
        signal.setitimer(signal.ITIMER_REAL, _TICK_SECONDS, _TICK_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
