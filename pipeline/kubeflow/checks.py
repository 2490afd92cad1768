"""What must hold before settings go into a spec, and before a spec is submitted."""

from __future__ import annotations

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
# Argo, the launcher and Kubernetes would each fill these in.
_TEMPLATE = re.compile(r"\{\{|\$\(|@survey\.")
_ONLY_ON = {
    "kfp": ("volumes", "secret_variables", "secret_folders"),
    "vertex": ("training_machines",),
}


def check_for_compiling(settings: Settings) -> None:
    faults = [f"Give --{name}." for name in ("target", "image") if not getattr(settings, name)]
    if not settings.data and not settings.query:
        faults.append("data: name a file, a folder or a pattern that the steps can reach.")
    for name, value in _strings(settings.model_dump(mode="json")):
        if _SECRET_ADDRESS.search(value) or (name == "beam_args" and _SECRET_OPTION.search(value)):
            faults.append(f"{name} holds a credential, and a spec is not secret. Pass it as a secret.")
        elif found := _TEMPLATE.search(value):
            faults.append(f"{name} holds {found.group()!r}, which the cluster would take for a template.")
    if settings.notify and shlex.split(settings.notify) != [settings.notify]:
        faults.append(
            "notify: name a program in the image, with no arguments, since a spec is not secret. "
            "It can read its address and token from your secret store."
        )
    for target, names in _ONLY_ON.items():
        if settings.target not in (None, target):
            faults += [
                f"{name} works only with --target {target}." for name in names if getattr(settings, name)
            ]
    if settings.target == "kfp" and settings.beam != "local":
        faults.append(
            f"beam = {settings.beam}: KFP copies artifacts into each pod, where no worker sees them."
        )
    if settings.target == "vertex":
        faults += [
            f"resources.{step}: Vertex needs a gpu_type, such as NVIDIA_TESLA_T4."
            for step in settings.resources
            if settings.resources_of(step).gpus and not settings.resources_of(step).gpu_type
        ]
        if settings.training_machines and not (settings.project and settings.region):
            faults.append("training_machines needs project and region.")
    _refuse(faults)


def check_for_submitting(settings: Settings) -> None:
    faults = [passing_out(settings)] if passing_out(settings) else []
    if settings.target == "vertex":
        faults += [
            f"{name}: Vertex needs it." for name in ("project", "region") if not getattr(settings, name)
        ]
        if not (settings.pipeline_root or "gs://").startswith("gs://"):
            faults.append("pipeline_root: Vertex keeps artifacts under gs://.")
    _refuse(faults)


def passing_out(settings: Settings) -> str:
    """Says why the models would vanish with the pod that pushed them, if they would."""
    mounts = settings.volumes.values()
    if settings.out.startswith("gs://") or any(map(PurePosixPath(settings.out).is_relative_to, mounts)):
        return ""
    elsewhere = " or in one of `volumes`" if settings.target == "kfp" else ""
    return f"out = {settings.out}: on a cluster it must lie under gs://{elsewhere}, or the models are lost."


def check_in_pod(settings: Settings) -> None:
    """A spec that was uploaded by hand has met no other check."""
    if {"KUBERNETES_SERVICE_HOST", "CLOUD_ML_JOB_ID"} & set(os.environ) and passing_out(settings):
        raise InputError(passing_out(settings))


def _strings(value: Any, name: str = "") -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _strings(item, name or key)
    elif isinstance(value, list):
        for item in value:
            yield from _strings(item, name)
    elif isinstance(value, str):
        yield name, value


def _refuse(faults: list[str]) -> None:
    if faults:
        raise InputError("\n  ".join(["Bad settings:", *dict.fromkeys(faults)]))
