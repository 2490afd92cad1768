"""Helps TensorFlow find the CUDA libraries, and explains why it cannot use an installed GPU."""

import contextlib
import ctypes
import glob
import importlib.util
import os
from pathlib import Path

# The libraries that TensorFlow 2.21, XLA and cuDNN load by name, apart from the driver.
LIBRARIES = (
    *("libcudart.so.12", "libcublas.so.12", "libcublasLt.so.12", "libcufft.so.11", "libcusolver.so.11"),
    *("libcusparse.so.12", "libcudnn.so.9", "libnccl.so.2", "libcupti.so.12", "libnvrtc.so.12"),
)
_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so.1")


def wheel_folder() -> Path | None:
    """Returns the folder of NVIDIA's CUDA wheels, or None if they are not installed."""
    spec = importlib.util.find_spec("nvidia")
    return Path(spec.submodule_search_locations[0]) if spec and spec.submodule_search_locations else None


def preload_libraries() -> None:
    """Loads two CUDA libraries by path. Call this before TensorFlow's first op in any process that may train.

    TensorFlow 2.21.0 does not search cuSOLVER's wheel, and registers no GPU without it. cuDNN and cuBLAS do
    not search NVRTC's wheel. Once a library is loaded, they find it by name.
    """
    if folder := wheel_folder():
        for path in ("cusolver/lib/libcusolver.so.11", "cuda_nvrtc/lib/libnvrtc.so.12"):
            # `why_unusable` reports a library that does not load.
            with contextlib.suppress(OSError):
                ctypes.CDLL(folder / path)


def missing_libraries() -> list[str]:
    """Returns the libraries that TensorFlow's loader cannot open. Its search path differs from Python's."""
    import tensorflow as tf

    missing = []
    for name in LIBRARIES:
        try:
            tf.load_op_library(name)
        except tf.errors.NotFoundError:
            missing.append(name)
    return missing


def has_visible_device() -> bool:
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not is_hidden and any(map(glob.glob, _DEVICE_FILES))


def why_unusable() -> str:
    """Returns the error message for a machine with an NVIDIA device that TensorFlow does not list."""
    if missing := missing_libraries():
        cause = (
            f"it cannot load {', '.join(missing)}. Install them with `bertline setup --cuda --rebuild`, with "
            "`make install CUDA=1` in a clone, or with `--build-arg EXTRAS=[gpu]` for the image"
        )
    else:
        cause = _driver_problem()
    return (
        f"This machine has an NVIDIA GPU that TensorFlow cannot use: {cause}. To train on the CPU instead, "
        "set CUDA_VISIBLE_DEVICES=-1."
    )


def _driver_problem() -> str:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return f"the driver's library does not load ({error})"
    version, description = ctypes.c_int(), ctypes.c_char_p()
    if status := driver.cuInit(0):
        driver.cuGetErrorString(status, ctypes.byref(description))
        return f"the driver does not start ({(description.value or b'unknown error').decode()})"
    driver.cuDriverGetVersion(ctypes.byref(version))
    if version.value < 12_000:
        return "the driver is too old for CUDA 12, which needs release 525 or later"
    return "TensorFlow ignored it, perhaps because it is too old or too small; a run's log has the reason"
