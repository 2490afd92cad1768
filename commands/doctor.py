"""`bertline doctor`: describes the runtime and the devices, and checks a GPU's training against the CPU's."""

import argparse
import dataclasses
import importlib.metadata
import json
import platform
import sys
from typing import TYPE_CHECKING, Any

from common.console import Console
from common.errors import RunFailed
from common.progress import progress
from models import cuda

if TYPE_CHECKING:
    from models.hardware import Hardware

_LIBRARIES = ("tfx", "tensorflow", "tensorflow-text", "apache-beam")
# A fraction of the first loss. 16-bit arithmetic changes a loss by far less, and a missed update by more.
_TOLERANCE = 0.03
_DEFAULT_ENCODER_WIDTH = 384


def main(arguments: argparse.Namespace, console: Console) -> int:
    with console.temporary_log():
        report = _diagnose(arguments.train)
    console.result(json.dumps(report) if arguments.json else _describe(report))
    return int(bool(report["faults"]))


def _diagnose(train: bool) -> dict[str, Any]:
    import tensorflow as tf

    from models.hardware import detect_hardware
    from models.settings import TrainingSettings
    from models.tasks import TASKS

    gpus = tf.config.get_visible_devices("GPU")
    report: dict[str, Any] = {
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
        return report | {"faults": [str(error)]}
    report["training"] = {"devices": hardware.devices, "precision": hardware.dtype.name, "xla": hardware.xla}
    if gpus or train:
        tested = hardware if gpus else dataclasses.replace(hardware, dtype=tf.bfloat16, xla=True)
        for done, name in enumerate(TASKS, 1):
            report["tasks"][name] = agrees_with_cpu(name, tested)
            progress("training each task", done, len(TASKS))
        report["faults"] = [
            f"The losses of {name} on {tested} differ from the CPU's. Try precision=float32 or xla=false."
            for name, result in report["tasks"].items()
            if not result["agrees"]
        ]
    return report


def agrees_with_cpu(task: str, hardware: "Hardware") -> dict[str, Any]:
    """Trains a toy job on `hardware` and in float32 on the CPU. Returns the losses and whether they agree."""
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


def _describe(report: dict[str, Any]) -> str:
    missing, is_installed = report["cuda"]["missing"], report["cuda"]["installed"]
    libraries = f"TensorFlow cannot load {', '.join(missing)}" if is_installed else "not installed"
    rows = {
        "Runtime": report["runtime"],
        "Versions": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        "CUDA libraries": libraries if missing else f"TensorFlow loads all {len(cuda.LIBRARIES)}",
        "GPUs": ", ".join(report["gpus"]) or "none",
    }
    if training := report["training"]:
        rows["Training"] = f"{training['devices']}, {training['precision']}{', XLA' * training['xla']}"
    for name, result in report["tasks"].items():
        losses = "loss {:.3f} to {:.3f}; in float32 on the CPU {:.3f} to {:.3f}".format(
            *(result[key][step] for key in ("losses", "cpu_losses") for step in (0, -1))
        )
        rows[name] = f"{'agrees' if result['agrees'] else 'DIFFERS'}: {losses}"
    return "\n".join([*(f"{name:16}{value}" for name, value in rows.items()), *report["faults"]])
