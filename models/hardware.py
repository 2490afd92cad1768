"""Chooses the distribution strategy, precision and compiler from the devices present."""

from __future__ import annotations

from dataclasses import dataclass

import tensorflow as tf

from models.settings import TrainingSettings


@dataclass(frozen=True)
class Hardware:
    strategy: tf.distribute.Strategy
    dtype: tf.DType
    xla: bool
    devices: str

    def __str__(self) -> str:
        return f"{self.devices}, {self.dtype.name}{', XLA' if self.xla else ''}"


def detect_hardware(settings: TrainingSettings) -> Hardware:
    gpus = tf.config.list_logical_devices("GPU")
    capabilities = [
        tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0))
        for gpu in tf.config.get_visible_devices("GPU")
    ]
    # One device needs no strategy: TensorFlow puts the work on the GPU if there is one.
    strategy = tf.distribute.MirroredStrategy() if len(gpus) > 1 else tf.distribute.get_strategy()
    return Hardware(
        strategy=strategy,
        dtype=tf.as_dtype(settings.precision or best_precision(capabilities)),
        xla=bool(gpus) if settings.xla is None else settings.xla,
        devices={0: "CPU", 1: "1 GPU"}.get(len(gpus), f"{len(gpus)} GPUs"),
    )


def best_precision(capabilities: list[tuple[int, int]]) -> str:
    """Tensor cores take float16 from compute capability 7, and bfloat16 from 8."""
    oldest = min(capabilities, default=(0, 0))
    return "bfloat16" if oldest >= (8, 0) else "float16" if oldest >= (7, 0) else "float32"
