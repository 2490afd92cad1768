"""The settings that choose Beam's runner, and their translation into Beam's pipeline options."""

import os
import re
import shlex
import sys
from collections.abc import Callable
from typing import Annotated, Literal, Self

import pydantic

from preprocessing.settings import OneOrMore, SettingsSection

# Each worker process spends about ten seconds on imports, which pays off only on this much text.
_MIN_BYTES_FOR_WORKERS = 30 * 2**20
_LOOPBACK_ADDRESS = re.compile(r"(localhost|127\.0\.0\.1|\[::1\]):\d+")


class BeamSettings(SettingsSection):
    beam: Literal["local", "flink", "dataflow"] = "local"
    beam_args: Annotated[tuple[str, ...], OneOrMore] = ()
    workers: int | None = pydantic.Field(None, ge=1)
    scratch: str | None = None
    flink_job_server: str = "localhost:8099"
    flink_worker_pool: str | None = None
    image: str | None = None
    project: str | None = None
    region: str | None = None
    service_account: str | None = None

    @pydantic.model_validator(mode="after")
    def _check_required(self) -> Self:
        if self.beam == "dataflow":
            if not (self.image and self.project and self.region and str(self.scratch).startswith("gs://")):
                raise ValueError("beam = dataflow needs image, project, region, and a scratch under gs://")
        elif self.beam == "flink" and self.runs_in_containers() and not self.image:
            raise ValueError("Flink on other machines needs flink_worker_pool or image for its workers")
        return self

    def beam_options(self) -> list[str]:
        """Returns Beam's options. The user's `beam_args` come last, so they take precedence."""
        # Without an image name, TFX's `make_beam_dependency_flags` packages TFX again for every step.
        options: dict[str, object] = {"sdk_container_image": self.image or "none"}
        if self.beam == "local":
            # The runner is named explicitly, because Beam's default one first tries to download Prism.
            options["runner"] = "apache_beam.runners.portability.fn_api_runner.FnApiRunner"
        elif self.beam == "flink":
            environment_type = "DOCKER" if self.runs_in_containers() else "LOOPBACK"
            options |= {
                "runner": "PortableRunner",
                "job_endpoint": self.flink_job_server,
                "parallelism": self.workers,
                "environment_type": "EXTERNAL" if self.flink_worker_pool else environment_type,
                "environment_config": self.flink_worker_pool,
                "sdk_location": "container",
            }
        else:
            options |= {
                "runner": "DataflowRunner",
                "project": self.project,
                "region": self.region,
                "temp_location": self.scratch,
                "service_account_email": self.service_account,
                "max_num_workers": self.workers,
                "sdk_location": "container",
                # The default disk of 25 GB is too small for an image with TFX.
                "disk_size_gb": 100,
            }
        return [*(f"--{name}={value}" for name, value in options.items() if value), *self.beam_args]

    def multiprocessing_options(self, data_bytes: int) -> list[str]:
        """Returns options that add worker processes, for the steps that run Python on every row."""
        workers = self.workers or (min(os.cpu_count() or 1, 8) if data_bytes > _MIN_BYTES_FOR_WORKERS else 1)
        # Beam passes the interpreter's path to a shell without quoting it.
        if workers == 1 or self.beam != "local" or shlex.quote(sys.executable) != sys.executable:
            return []
        return ["--direct_running_mode=multi_processing", f"--direct_num_workers={workers}"]

    def runs_in_containers(self) -> bool:
        return not (self.flink_worker_pool or _LOOPBACK_ADDRESS.fullmatch(self.flink_job_server))


def listen_on_loopback_only() -> None:
    """Patches gRPC to bind to localhost. Beam's `GrpcServer` would expose the rows on every interface."""
    from grpc import _server as grpc_server

    bind: Callable[[object, str], int] = grpc_server._Server.add_insecure_port

    def bind_locally(server: object, address: str) -> int:
        return bind(server, address.replace("[::]:", "localhost:"))

    grpc_server._Server.add_insecure_port = bind_locally


def hide_arguments_from_tfx() -> None:
    """Clears the process's arguments, which `BaseBeamExecutor.__init__` would parse as absl flags."""
    del sys.argv[1:]
