"""Validates the settings before a spec is compiled, submitted or run."""

import os
import re
import shlex
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

from common.errors import InputError
from pipeline.settings import Settings

_SECRET_OPTION = re.compile(
    r"pass(word|wd)|secret|token|credential|(access|api|private)_?key|connection_s", re.I
)
_SECRET_ADDRESS = re.compile(r"://[^/\s]*@|://\S*[?&][\w-]*(token|key|sig|signature|password)=", re.I)
# Argo, KFP's launcher, Kubernetes or our own entry point would expand these as templates.
_TEMPLATE = re.compile(r"\{\{|\$\(|@survey\.")
_SETTINGS_BY_TARGET = {
    "kfp": ("volumes", "secret_variables", "secret_folders"),
    "vertex": ("training_machines",),
}


def check_for_compiling(settings: Settings) -> None:
    errors = [f"Give --{name}." for name in ("target", "image") if not getattr(settings, name)]
    if not settings.data and not settings.query:
        errors.append("data: name a file, a folder or a pattern that the steps can reach.")
    for name, value in _string_values(settings.model_dump(mode="json")):
        if _SECRET_ADDRESS.search(value) or (name == "beam_args" and _SECRET_OPTION.search(value)):
            errors.append(f"{name} holds a credential, and a spec is not secret. Pass it as a secret.")
        elif found := _TEMPLATE.search(value):
            errors.append(f"{name} holds {found.group()!r}, which the cluster would take for a template.")
    if settings.notify and shlex.split(settings.notify) != [settings.notify]:
        errors.append(
            "notify: name a program in the image, with no arguments, since a spec is not secret. "
            "It can read its address and token from your secret store."
        )
    for target, names in _SETTINGS_BY_TARGET.items():
        if settings.target not in (None, target):
            errors += [
                f"{name} works only with --target {target}." for name in names if getattr(settings, name)
            ]
    if settings.target == "kfp" and settings.beam != "local":
        errors.append(
            f"beam = {settings.beam}: KFP copies artifacts into each pod, out of the workers' reach."
        )
    if settings.target == "vertex":
        errors += [
            f"resources.{step}: Vertex needs a gpu_type, such as NVIDIA_TESLA_T4."
            for step in settings.resources
            if settings.resources_of(step).gpus and not settings.resources_of(step).gpu_type
        ]
        if settings.training_machines and not (settings.project and settings.region):
            errors.append("training_machines needs project and region.")
    _raise_if_any(errors)


def check_for_submitting(settings: Settings) -> None:
    errors = [error] if (error := ephemeral_output_error(settings)) else []
    if settings.target == "vertex":
        errors += [
            f"{name}: Vertex needs it." for name in ("project", "region") if not getattr(settings, name)
        ]
        if not (settings.pipeline_root or "gs://").startswith("gs://"):
            errors.append("pipeline_root: Vertex keeps artifacts under gs://.")
    _raise_if_any(errors)


def ephemeral_output_error(settings: Settings) -> str:
    """Returns an error message if `out` would vanish with its pod, and otherwise an empty string."""
    mounts = settings.volumes.values()
    if settings.out.startswith("gs://") or any(map(PurePosixPath(settings.out).is_relative_to, mounts)):
        return ""
    alternative = " or in one of `volumes`" if settings.target == "kfp" else ""
    return f"out = {settings.out}: on a cluster it must be under gs://{alternative}, or the models are lost."


def check_in_pod(settings: Settings) -> None:
    """Checks `out` again at run time, because a spec uploaded by hand skips `check_for_submitting`."""
    in_pod = "KUBERNETES_SERVICE_HOST" in os.environ or "CLOUD_ML_JOB_ID" in os.environ
    if in_pod and (error := ephemeral_output_error(settings)):
        raise InputError(error)


def _string_values(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _string_values(item, name or key)
    elif isinstance(value, list):
        for item in value:
            yield from _string_values(item, name)
    elif isinstance(value, str):
        yield name, value


def _raise_if_any(errors: list[str]) -> None:
    if errors:
        raise InputError("\n  ".join(["Bad settings:", *dict.fromkeys(errors)]))
