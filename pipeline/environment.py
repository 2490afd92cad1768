"""The environment variables of the pipeline's processes, and of the user's own programs that they start."""

import json
import os
import sys
from pathlib import Path

DEFAULTS = {
    "TF_ENABLE_ONEDNN_OPTS": "1",
    "TF_FORCE_GPU_ALLOW_GROWTH": "true",
    # TF32 is disabled, so that the gate measures on a GPU the same float32 results that a CPU serves.
    "NVIDIA_TF32_OVERRIDE": "0",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
}
_LAUNCHER, _REPLACED = "BERTLINE_LAUNCHER", "BERTLINE_REPLACED_VARIABLES"
_IMPORT_VARIABLES = ("PYTHONPATH", "PYTHONSAFEPATH", "PYTHONHOME")


def pipeline_environment(code: Path, in_place: bool) -> dict[str, str]:
    """Returns variables that keep a user's modules from shadowing our packages, in Beam's workers too."""
    environment = user_environment()
    replaced = {name: environment.pop(name) for name in _IMPORT_VARIABLES if name in environment}
    # A path that was meant for another Python would break the private runtime.
    kept = replaced if in_place else {}
    paths = filter(None, [str(code), *kept.get("PYTHONPATH", "").split(os.pathsep)])
    ours = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONSAFEPATH": "1"}
    return environment | kept | ours | {_LAUNCHER: sys.executable, _REPLACED: json.dumps(replaced)}


def user_environment() -> dict[str, str]:
    """Returns the variables as they were before `pipeline_environment`."""
    if _REPLACED not in os.environ:
        return dict(os.environ)
    ours = (*_IMPORT_VARIABLES, _LAUNCHER, _REPLACED)
    kept = {name: value for name, value in os.environ.items() if name not in ours}
    return {**kept, **json.loads(os.environ[_REPLACED])}


def launcher_command() -> list[str]:
    """Returns the command that runs the user's `bertline`. Unlike the runtime, it survives an upgrade."""
    return [os.environ.get(_LAUNCHER, sys.executable), "-P", "-m", "bertline"]
