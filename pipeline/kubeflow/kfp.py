"""Kubeflow Pipelines, through the kfp SDK."""

from __future__ import annotations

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

_FAILED = ("FAILED", "CANCELED", "SKIPPED")


@contextlib.contextmanager
def _asking() -> Iterator[None]:
    try:
        yield
    except kfp_server_api.ApiException as error:
        # Not the error's own text, which lists the reply's headers, cookies included.
        try:
            cause = json.loads(error.body)["message"]
        except (ValueError, KeyError, TypeError):
            cause = error.reason
        hint = " Put a token in KFP_TOKEN, and check kfp_namespace." if error.status in (401, 403) else ""
        raise RunFailed(f"Kubeflow Pipelines answered {error.status}: {cause}{hint}") from error
    except (urllib3.exceptions.HTTPError, TimeoutError, exceptions.RetryError) as error:
        raise RunFailed(f"Cannot reach Kubeflow Pipelines; check kfp_host. {error}") from error


def _is_passing(error: Exception) -> bool:
    return isinstance(error, urllib3.exceptions.HTTPError) or (getattr(error, "status", None) or 0) >= 500


class Kfp:
    @_asking()
    def __init__(self, settings: Settings) -> None:
        self._settings, self._name = settings, str(settings.pipeline_name)
        self._client = kfp.Client(settings.kfp_host, existing_token=os.environ.get("KFP_TOKEN"))
        self._experiment = self._client.create_experiment(
            self._name, namespace=settings.kfp_namespace
        ).experiment_id

    @_asking()
    def start(self, job: dict[str, Any]) -> str:
        with self._submission(job) as options:
            return self._client.run_pipeline(**options).run_id

    @_asking()
    def failure(self, run: str) -> str | None:
        found = retry.Retry(_is_passing, timeout=600)(self._client.get_run)(run)
        if found.state in _FAILED:
            return found.error.message if found.error else found.state.lower()
        return "" if found.state == "SUCCEEDED" else None

    @_asking()
    def schedules(self) -> list[str]:
        found, token = [], ""
        while True:
            page = self._client.list_recurring_runs(token, page_size=100, experiment_id=self._experiment)
            found += [
                one.recurring_run_id for one in page.recurring_runs or [] if one.display_name == self._name
            ]
            if not (token := page.next_page_token):
                return found

    @_asking()
    def schedule(self, job: dict[str, Any], cron: Cron) -> str:
        with self._submission(job) as options:
            return self._client.create_recurring_run(
                # Its first field is the second.
                cron_expression=f"0 {cron.in_numbers()}",
                max_concurrency=1,
                no_catchup=True,
                **options,
            ).recurring_run_id

    @_asking()
    def unschedule(self, schedule: str) -> None:
        self._client.delete_recurring_run(schedule)

    @contextlib.contextmanager
    def _submission(self, job: dict[str, Any]) -> Iterator[dict[str, Any]]:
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
