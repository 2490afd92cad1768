"""The interface that the clients for Kubeflow Pipelines and Vertex AI both implement."""

import time
from collections.abc import Callable, Sequence
from typing import Any, Protocol

from pipeline.scheduling.cron import Cron

_MAX_POLL_SECONDS = 20.0


class Service(Protocol):
    def start_run(self, job: dict[str, Any]) -> str:
        """Starts one run, and returns its id."""

    def poll(self, run: str) -> str | None:
        """Returns None while the run is going, an empty string if it succeeded, or else why it failed."""

    def list_schedules(self) -> Sequence[str]:
        """Returns the ids of the schedules that have the pipeline's name."""

    def create_schedule(self, job: dict[str, Any], cron: Cron) -> str: ...

    def delete_schedule(self, schedule: str) -> None: ...


def wait_for(poll: Callable[[], str | None]) -> str:
    pause = 1.0
    while (result := poll()) is None:
        time.sleep(pause)
        pause = min(1.5 * pause, _MAX_POLL_SECONDS)
    return result
