"""What `run` and `schedule` ask of an orchestrator."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pipeline.scheduling.cron import Cron

POLL_SECONDS = 20.0


class Service(Protocol):
    def start(self, job: dict[str, Any]) -> str:
        """Starts one run, and returns its id."""

    def failure(self, run: str) -> str | None:
        """None while the run goes on, then why it failed, or else nothing."""

    def schedules(self) -> Sequence[str]:
        """The ids of the schedules that bear the pipeline's name."""

    def schedule(self, job: dict[str, Any], cron: Cron) -> str: ...

    def unschedule(self, schedule: str) -> None: ...


def wait_for(failure: Callable[[], str | None]) -> str:
    pause = 1.0
    while (result := failure()) is None:
        time.sleep(pause)
        pause = min(1.5 * pause, POLL_SECONDS)
    return result
