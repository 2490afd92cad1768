"""Chooses the distribution strategy, precision and compiler from the devices present."""

from __future__ import annotations

import os
import pickle
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf
from tensorflow.python.client import device_lib

from common.errors import RunFailed
from models import cuda
from models.settings import TrainingSettings

_MESSAGE_WORDS = 2**22
_CPU_ACTIVATION_BYTES = 4 * 2**30
# Each weight comes with two moments, a gradient, a sum of gradients and a 16-bit copy.
_BYTES_PER_WEIGHT = 22
# The rest of a GPU's free memory is left for fragmentation and the compiler's scratch space.
_ACTIVATION_SHARE = 0.7
# In a narrower encoder the casts cost a CPU more than the products save.
_LEAST_BFLOAT16_WIDTH = 256


@dataclass(frozen=True)
class Hardware:
    strategy: tf.distribute.Strategy
    dtype: tf.DType
    xla: bool
    devices: str
    # The bytes that TensorFlow may use on the smallest GPU, or None on a CPU.
    gpu_memory: int | None = None

    def activation_budget(self, weights: int) -> float:
        """Returns the bytes that one device may spend on activations, beside this many weights."""
        if self.gpu_memory is None:
            return _CPU_ACTIVATION_BYTES
        return max(self.gpu_memory - _BYTES_PER_WEIGHT * weights, 1) * _ACTIVATION_SHARE

    def __str__(self) -> str:
        return f"{self.devices}, {self.dtype.name}{', XLA' if self.xla else ''}"


def detect_hardware(
    settings: TrainingSettings, width: int, strategy: tf.distribute.Strategy | None = None
) -> Hardware:
    """`width` is the encoder's. `strategy` is given when it spans several machines."""
    capabilities = [
        tf.config.experimental.get_device_details(gpu).get("compute_capability", (0, 0))
        for gpu in tf.config.get_visible_devices("GPU")
    ]
    gpus = len(capabilities)
    if not gpus and cuda.has_visible_device():
        raise RunFailed(cuda.why_unusable())
    devices = {0: "CPU", 1: "1 GPU"}.get(gpus, f"{gpus} GPUs")
    if strategy:
        devices += f" on each of {strategy.num_replicas_in_sync // max(gpus, 1)} machines"
    else:
        # One device needs no strategy: TensorFlow puts the work on the GPU if there is one.
        strategy = tf.distribute.MirroredStrategy() if gpus > 1 else tf.distribute.get_strategy()
    xla = bool(gpus) if settings.xla is None else settings.xla
    on_cpu = not (gpus or xla) and width >= _LEAST_BFLOAT16_WIDTH and _cpu_multiplies_bfloat16()
    best = "bfloat16" if on_cpu else best_precision(capabilities)
    # XLA would otherwise round the inputs of float32 products to 10 bits.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    # All machines must cut and pad a batch alike.
    precision, xla, memory = from_chief(
        strategy, lambda: (settings.precision or best, xla, _gpu_memory() if gpus else None)
    )
    return Hardware(strategy, tf.as_dtype(precision), xla, devices, memory)


def _gpu_memory() -> int:
    return min(one.memory_limit for one in device_lib.list_local_devices() if one.device_type == "GPU")


def from_chief[Value](strategy: tf.distribute.Strategy, compute: Callable[[], Value]) -> Value:
    """Computed on the chief alone, and known to every machine. All must call this at the same point.

    Processors round differently, and machines that each worked out when to stop would not stay in step.
    """
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return compute()

    def shared(words: np.ndarray) -> np.ndarray:
        """A sum, to which all but the first replica add zeros."""
        own = strategy.experimental_distribute_values_from_function(
            lambda context: tf.constant(words * (context.replica_id_in_sync_group == 0), tf.int64)
        )
        return strategy.reduce("SUM", own, axis=None).numpy()

    message = pickle.dumps(compute()) if strategy.extended.should_checkpoint else b""
    [size] = shared(np.array([-(-len(message) // 8)]))
    words = np.frombuffer(message.ljust(8 * size), np.int64)
    parts = [shared(words[start : start + _MESSAGE_WORDS]) for start in range(0, size, _MESSAGE_WORDS)]
    return pickle.loads(b"".join(part.tobytes() for part in parts))


def best_precision(capabilities: list[tuple[int, int]]) -> str:
    """Tensor cores take float16 from compute capability 7, and bfloat16 from 8."""
    oldest = min(capabilities, default=(0, 0))
    return "bfloat16" if oldest >= (8, 0) else "float16" if oldest >= (7, 0) else "float32"


def _cpu_multiplies_bfloat16() -> bool:
    """Only oneDNN uses those instructions; without it bfloat16 is many times slower than float32."""
    cpu = Path("/proc/cpuinfo")
    enabled = os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "1" and cpu.exists()
    return enabled and re.search(r"\b(avx512|amx)_bf16\b", cpu.read_text()) is not None
