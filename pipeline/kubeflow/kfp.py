"""A client for Kubeflow Pipelines, built on the kfp SDK."""

import contextlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import kfp
import kfp_server_api
import urllib3
from google.api_core import exceptions, retry

from common.errors import RunFailed
from pipeline.kubeflow.spec import write_package
from pipeline.scheduling.cron import Cron
from pipeline.settings import Settings

_FAILED_STATES = ("FAILED", "CANCELED", "SKIPPED")


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except kfp_server_api.ApiException as error:
        # The error's text is left out, because it lists the response headers, including cookies.
        try:
            cause = json.loads(error.body)["message"]
        except (ValueError, KeyError, TypeError):
            cause = error.reason
        hint = " Put a token in KFP_TOKEN, and check kfp_namespace." if error.status in (401, 403) else ""
        raise RunFailed(f"Kubeflow Pipelines returned {error.status}: {cause}{hint}") from error
    except (urllib3.exceptions.HTTPError, TimeoutError, exceptions.RetryError) as error:
        raise RunFailed(f"Cannot reach Kubeflow Pipelines; check kfp_host. {error}") from error


def _is_transient(error: Exception) -> bool:
    return isinstance(error, urllib3.exceptions.HTTPError) or (getattr(error, "status", None) or 0) >= 500


class Kfp:
    @_translating_errors()
    def __init__(self, settings: Settings) -> None:
        self._settings, self._name = settings, str(settings.pipeline_name)
        self._client = kfp.Client(settings.kfp_host, existing_token=os.environ.get("KFP_TOKEN"))
        self._experiment = self._client.create_experiment(
            self._name, namespace=settings.kfp_namespace
        ).experiment_id

    @_translating_errors()
    def start_run(self, job: dict[str, Any]) -> str:
        with self._submission_options(job) as options:
            return str(self._client.run_pipeline(**options).run_id)

    @_translating_errors()
    def poll(self, run: str) -> str | None:
        status = retry.Retry(_is_transient, timeout=600)(self._client.get_run)(run)
        if status.state in _FAILED_STATES:
            return str(status.error.message if status.error else status.state.lower())
        return "" if status.state == "SUCCEEDED" else None

    @_translating_errors()
    def list_schedules(self) -> list[str]:
        schedule_ids, page_token = [], ""
        while True:
            page = self._client.list_recurring_runs(page_token, page_size=100, experiment_id=self._experiment)
            schedule_ids += [
                schedule.recurring_run_id
                for schedule in page.recurring_runs or []
                if schedule.display_name == self._name
            ]
            if not (page_token := page.next_page_token):
                return schedule_ids

    @_translating_errors()
    def create_schedule(self, job: dict[str, Any], cron: Cron) -> str:
        with self._submission_options(job) as options:
            created = self._client.create_recurring_run(
                # KFP's cron expressions begin with a field for seconds.
                cron_expression=f"0 {cron.numeric_expression()}",
                max_concurrency=1,
                no_catchup=True,
                **options,
            )
        return str(created.recurring_run_id)

    @_translating_errors()
    def delete_schedule(self, schedule: str) -> None:
        self._client.delete_recurring_run(schedule)

    @contextlib.contextmanager
    def _submission_options(self, job: dict[str, Any]) -> Iterator[dict[str, Any]]:
        with tempfile.TemporaryDirectory() as folder:
            package = Path(folder, "pipeline.yaml")
            write_package(job, self._settings, package)
            yield {
                "experiment_id": self._experiment,
                "job_name": self._name,
                "pipeline_package_path": str(package),
                "pipeline_root": self._settings.pipeline_root,
                "service_account": self._settings.service_account,
                "enable_caching": False,
            }
