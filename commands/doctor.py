"""`bertline doctor`: describes the runtime and the devices, and checks a GPU's training against the CPU's."""

import argparse
import dataclasses
import importlib.metadata
import json
import platform
import sys
from typing import Any

from common.console import Console
from common.errors import RunFailed
from common.progress import progress
from models import cuda

_LIBRARIES = ("tfx", "tensorflow", "tensorflow-text", "apache-beam")
# Of the first loss. 16-bit products change a loss by well under this, and a missed update by more.
_TOLERANCE = 0.03
_DEFAULT_ENCODER_WIDTH = 384


def main(arguments: argparse.Namespace, console: Console) -> int:
    with console.temporary_log():
        found = _examine(arguments.train)
    console.result(json.dumps(found) if arguments.json else _describe(found))
    return int(bool(found["faults"]))


def _examine(train: bool) -> dict[str, Any]:
    import tensorflow as tf

    from models.hardware import detect_hardware
    from models.settings import TrainingSettings
    from models.tasks import TASKS

    gpus = tf.config.get_visible_devices("GPU")
    found: dict[str, Any] = {
        "runtime": sys.prefix,
        "versions": {"python": platform.python_version()}
        | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "cuda": {"installed": bool(cuda.wheel_folder()), "missing": cuda.missing_libraries()},
        "gpus": [tf.config.experimental.get_device_details(gpu).get("device_name", gpu.name) for gpu in gpus],
        "training": None,
        "tasks": {},
        "faults": [],
    }
    try:
        hardware = detect_hardware(TrainingSettings(), _DEFAULT_ENCODER_WIDTH)
    except RunFailed as error:
        return found | {"faults": [str(error)]}
    found["training"] = {"devices": hardware.devices, "precision": hardware.dtype.name, "xla": hardware.xla}
    if gpus or train:
        tried = hardware if gpus else dataclasses.replace(hardware, dtype=tf.bfloat16, xla=True)
        for done, name in enumerate(TASKS, 1):
            found["tasks"][name] = agrees_with_cpu(name, tried)
            progress("training each task", done, len(TASKS))
        found["faults"] = [
            f"The losses of {name} on {tried} differ from the CPU's. Try precision=float32 or xla=false."
            for name, one in found["tasks"].items()
            if not one["agrees"]
        ]
    return found


def agrees_with_cpu(task: str, hardware: Any) -> dict[str, Any]:
    """Trains the task's miniature on `hardware`, and in float32 on the CPU."""
    import numpy as np
    import tensorflow as tf

    from models.hardware import Hardware
    from models.toy_jobs import ToyJob

    with tf.device("CPU:0"):
        toy_job = ToyJob.of(task)
        expected = toy_job.losses(Hardware(tf.distribute.get_strategy(), tf.float32, False, "CPU"))
    losses = toy_job.losses(hardware)
    agrees = np.allclose(losses, expected, rtol=0, atol=_TOLERANCE * expected[0])
    return {"losses": losses, "cpu_losses": expected, "agrees": bool(agrees)}


def _describe(found: dict[str, Any]) -> str:
    missing, training = found["cuda"]["missing"], found["training"]
    libraries = (
        f"TensorFlow cannot load {', '.join(missing)}" if found["cuda"]["installed"] else "not installed"
    )
    rows = {
        "Runtime": found["runtime"],
        "Versions": ", ".join(f"{name} {version}" for name, version in found["versions"].items()),
        "CUDA libraries": libraries if missing else f"TensorFlow loads all {len(cuda.LIBRARIES)}",
        "GPUs": ", ".join(found["gpus"]) or "none",
    }
    if training:
        rows["Training"] = f"{training['devices']}, {training['precision']}{', XLA' * training['xla']}"
    for name, one in found["tasks"].items():
        losses = "loss {:.3f} to {:.3f}; in float32 on the CPU {:.3f} to {:.3f}".format(
            *(one[side][step] for side in ("losses", "cpu_losses") for step in (0, -1))
        )
        rows[name] = f"{'agrees' if one['agrees'] else 'DIFFERS'}: {losses}"
    return "\n".join([*(f"{name:16}{value}" for name, value in rows.items()), *found["faults"]])
