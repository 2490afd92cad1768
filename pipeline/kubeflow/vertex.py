"""A client for Vertex AI's pipeline runs, schedules and training jobs, built on its SDK."""

import contextlib
import json
import uuid
from collections.abc import Iterator
from typing import Any

from google.api_core import exceptions, retry
from google.auth.credentials import AnonymousCredentials
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud import aiplatform_v1 as api
from requests import RequestException

from common.errors import RunFailed
from common.progress import log
from pipeline.kubeflow.service import wait_for
from pipeline.scheduling.cron import Cron
from pipeline.settings import Settings

# Read-only calls are retried, so that one bad response does not end hours of waiting.
_TRANSIENT_ERRORS = (exceptions.ServerError, exceptions.TooManyRequests, RequestException, TransportError)
_RETRY = retry.Retry(retry.if_exception_type(*_TRANSIENT_ERRORS), timeout=600)
_FAILED_STATES = ("FAILED", "CANCELLED", "EXPIRED")


@contextlib.contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except exceptions.GoogleAPICallError as error:
        raise RunFailed(f"Vertex AI returned {error}") from error
    except GoogleAuthError as error:
        raise RunFailed(
            f"No credentials for Vertex AI. Run `gcloud auth application-default login`. {error}"
        ) from error
    except (RequestException, exceptions.RetryError) as error:
        raise RunFailed(f"Cannot reach Vertex AI; check region. {error}") from error


class Vertex:
    @_translating_errors()
    def __init__(self, settings: Settings) -> None:
        self._settings, self._name, self._parent = settings, str(settings.pipeline_name), _parent(settings)
        self._runs = _client(api.PipelineServiceClient, settings)
        self._schedules = _client(api.ScheduleServiceClient, settings)

    @_translating_errors()
    def start_run(self, job: dict[str, Any]) -> str:
        request = self._request(job)
        request.pipeline_job_id = f"{self._name}-{uuid.uuid4().hex[:12]}"
        return str(self._runs.create_pipeline_job(request).name)

    @_translating_errors()
    def poll(self, run: str) -> str | None:
        return _poll_result(self._runs.get_pipeline_job(name=run, retry=_RETRY))

    @_translating_errors()
    def list_schedules(self) -> list[str]:
        request = {"parent": self._parent, "filter": f'display_name="{self._name}"'}
        return [
            schedule.name
            for schedule in self._schedules.list_schedules(request)
            if schedule.display_name == self._name
        ]

    @_translating_errors()
    def create_schedule(self, job: dict[str, Any], cron: Cron) -> str:
        schedule = api.Schedule(
            display_name=self._name,
            cron=cron.numeric_expression(),
            create_pipeline_job_request=self._request(job),
            # max_concurrent_run_count alone limits only how many runs may be starting at once.
            max_concurrent_run_count=1,
            max_concurrent_active_run_count=1,
            allow_queueing=False,
        )
        return str(self._schedules.create_schedule(parent=self._parent, schedule=schedule).name)

    @_translating_errors()
    def delete_schedule(self, schedule: str) -> None:
        self._schedules.delete_schedule(name=schedule).result()

    def _request(self, job: dict[str, Any]) -> Any:
        pipeline_job = api.PipelineJob.from_json(json.dumps(job))
        pipeline_job.service_account = self._settings.service_account or ""
        return api.CreatePipelineJobRequest(parent=self._parent, pipeline_job=pipeline_job)


@_translating_errors()
def run_training_job(settings: Settings, command: list[str]) -> None:
    """Runs the Trainer step, `command`, as a custom job's chief. Vertex sets each machine's TF_CONFIG."""
    resources = settings.resources_of("trainer")
    machine: dict[str, object] = {"machine_type": settings.training_machine_type}
    if resources.gpus:
        machine |= {"accelerator_type": resources.gpu_type, "accelerator_count": resources.gpus}
    pools = [
        {
            "machine_spec": machine,
            "replica_count": count,
            "container_spec": {"image_uri": settings.image, "command": words[:2], "args": words[2:]},
        }
        for count, words in ((1, command), ((settings.training_machines or 1) - 1, ["bertline", "run"]))
        if count
    ]
    client = _client(api.JobServiceClient, settings)
    job = {
        "display_name": f"{settings.pipeline_name}-training",
        "job_spec": {"worker_pool_specs": pools, "service_account": settings.service_account or ""},
    }
    name = client.create_custom_job(parent=_parent(settings), custom_job=job).name
    log.info("training in %s", name)
    try:
        failure = wait_for(lambda: _poll_result(client.get_custom_job(name=name, retry=_RETRY)))
    except BaseException:
        # Otherwise the job's machines would keep running, and be billed, after the pipeline has stopped.
        client.cancel_custom_job(name=name)
        raise
    if failure:
        raise RunFailed(f"The training job {name} failed: {failure}")


def _client(client_class: Any, settings: Settings) -> Any:
    endpoint = settings.vertex_endpoint or f"{settings.region}-aiplatform.googleapis.com"
    # Credentials are never sent over plain HTTP.
    credentials = AnonymousCredentials() if endpoint.startswith("http://") else None
    return client_class(transport="rest", credentials=credentials, client_options={"api_endpoint": endpoint})


def _parent(settings: Settings) -> str:
    return f"projects/{settings.project}/locations/{settings.region}"


def _poll_result(job: Any) -> str | None:
    state = job.state.name.partition("_STATE_")[2]
    if state in _FAILED_STATES:
        return str(job.error.message or state.lower())
    return "" if state == "SUCCEEDED" else None
