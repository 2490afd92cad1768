"""Helps TensorFlow to find the CUDA libraries, and says why it cannot use a GPU that is there."""

import contextlib
import ctypes
import glob
import importlib.util
import os
from pathlib import Path

# What TensorFlow 2.21 and its XLA open by name, apart from the driver.
LIBRARIES = (
    *("libcudart.so.12", "libcublas.so.12", "libcublasLt.so.12", "libcufft.so.11", "libcusolver.so.11"),
    *("libcusparse.so.12", "libcudnn.so.9", "libnccl.so.2", "libcupti.so.12", "libnvrtc.so.12"),
)
_DEVICE_FILES = ("/dev/nvidia[0-9]*", "/usr/lib/wsl/lib/libcuda.so.1")


def wheel_folder() -> Path | None:
    """Returns where the CUDA wheels are installed, if they are."""
    found = importlib.util.find_spec("nvidia")
    return Path(found.submodule_search_locations[0]) if found and found.submodule_search_locations else None


def preload_cusolver() -> None:
    """Call this before TensorFlow's first operation, in every process that may train.

    TensorFlow 2.21.0's search path leaves out this library's wheel, and without it no GPU is registered. A
    library that is already loaded is found by its name alone.
    """
    if folder := wheel_folder():
        # `why_unusable` reports a library that does not load.
        with contextlib.suppress(OSError):
            ctypes.CDLL(folder / "cusolver" / "lib" / "libcusolver.so.11")


def missing_libraries() -> list[str]:
    """Asks TensorFlow's own loader, which searches other folders than Python's does."""
    import tensorflow as tf

    missing = []
    for name in LIBRARIES:
        try:
            tf.load_op_library(name)
        except tf.errors.NotFoundError:
            missing.append(name)
    return missing


def has_visible_device() -> bool:
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    return not hidden and any(map(glob.glob, _DEVICE_FILES))


def why_unusable() -> str:
    """Returns the message for a machine that has an NVIDIA device, where TensorFlow lists no GPU."""
    if missing := missing_libraries():
        cause = (
            f"it cannot load {', '.join(missing)}. Install them with `bertline setup --cuda --rebuild`, with "
            "`make install CUDA=1` in a clone, or with `--build-arg EXTRAS=[gpu]` for the image"
        )
    else:
        cause = _driver_fault()
    return (
        f"This machine has an NVIDIA GPU that TensorFlow cannot use: {cause}. To train on the CPU instead, "
        "set CUDA_VISIBLE_DEVICES=-1."
    )


def _driver_fault() -> str:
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
    return (
        "TensorFlow passed over it, as it does a GPU that is too old or too small; a run's log has its reason"
    )
