"""Loads and calls a version in a fresh process, as a model server would, before it goes live."""

import contextlib
import functools
import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from common.digests import CODE_ROOT
from common.errors import RunFailed
from common.progress import log
from common.storage import StoragePath, local_folder
from registry.versions import DamagedVersion

_TIMEOUT_SECONDS = 600


class CheckFailed(RunFailed):
    def __init__(self, cause: str) -> None:
        super().__init__(f"The model failed the check before the push, and was not pushed: {cause}")
        self.cause = cause


@functools.cache
def start_checker() -> subprocess.Popen[str]:
    """Returns the process for the next check. Starting it early hides the time of importing TensorFlow."""
    return subprocess.Popen(
        [sys.executable, "-m", "models.export.serving_check"],
        # `-m` looks in the working directory first, where a user may have a `models` package of their own.
        cwd=CODE_ROOT,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
    )


def check_in_fresh_process(folder: Path) -> None:
    process = start_checker()
    start_checker.cache_clear()
    try:
        _, errors = process.communicate(json.dumps(str(folder)), _TIMEOUT_SECONDS)
    finally:
        process.kill()
    if process.returncode:
        log.debug("%s", errors)
        raise CheckFailed(errors.strip().rpartition("\n")[2][:400])


@contextlib.contextmanager
def reporting_damage_to(version: StoragePath) -> Iterator[None]:
    """Reports a failed check of a copy of `version` as damage to that version."""
    try:
        yield
    except CheckFailed as failure:
        cause = f"The graph, the variables or the warm-up file in {version} is damaged: {failure.cause}."
        raise DamagedVersion(version, cause) from None


def require_loadable(version: StoragePath) -> None:
    with local_folder(version) as folder, reporting_damage_to(version):
        check_in_fresh_process(folder)
