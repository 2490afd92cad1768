"""Installs the Python that TFX needs from conda-forge, with a private glibc where the system's is too old."""

from __future__ import annotations

import asyncio
import os
import platform
import shutil
import subprocess
from pathlib import Path

PYTHON = "3.13"
# The wheels of ML Metadata, tfx-bsl and TensorFlow Data Validation need at least this glibc version.
_GLIBC = (2, 39)
_LOADER = "ld-linux-x86-64.so.2"
# Python preloads these, because a wheel's own library path overrides ours and would find the system's copies.
_LOADED_FIRST = ("libpthread.so.0", "libdl.so.2", "librt.so.1", "libresolv.so.2", "libstdc++.so.6")


class SetupFailed(Exception):
    """The message says why the runtime could not be built, and what to do."""


def needs_private_glibc(system: str, machine: str, libc: tuple[str, str]) -> bool:
    """Returns whether the system's glibc is too old. Raises `SetupFailed` where TFX has no wheels."""
    if (system, machine) == ("Darwin", "arm64"):
        return False
    if (system, machine, libc[0]) == ("Linux", "x86_64", "glibc"):
        return tuple(map(int, libc[1].split(".")[:2])) < _GLIBC
    raise SetupFailed(
        "Bertline needs TFX, which runs only on x86-64 Linux with glibc and on Apple silicon. This is "
        f"{system} on {machine}. Use a container or a virtual machine; on Windows, use WSL."
    )


def check_platform() -> bool:
    """Returns whether this machine needs the private glibc."""
    return needs_private_glibc(platform.system(), platform.machine(), platform.libc_ver())


def install_python(folder: Path) -> Path:
    """Installs Python into a new folder, and returns the interpreter's path."""
    scratch, python = folder / "scratch", folder / "bin" / f"python{PYTHON}"
    if check_platform():
        _install([f"python {PYTHON}.*", "libstdcxx"], folder, scratch)
        _install(["sysroot_linux-64 {}.{}.*".format(*_GLIBC), "patchelf"], scratch / "tools", scratch)
        _link_to_private_glibc(python, scratch / "tools")
    else:
        _install([f"python {PYTHON}.*"], folder, scratch)
    shutil.rmtree(scratch)
    return python


def _install(packages: list[str], prefix: Path, cache: Path) -> None:
    import rattler

    channel = os.environ.get("BERTLINE_CONDA_CHANNEL", "conda-forge")

    async def install() -> None:
        gateway, system = rattler.Gateway(cache / "index"), rattler.VirtualPackage.detect()
        records = await rattler.solve([channel], packages, gateway=gateway, virtual_packages=system)
        await rattler.install(records, prefix, cache_dir=cache / "packages", show_progress=False)

    try:
        asyncio.run(install())
    except Exception as error:  # rattler's errors have no base class of their own
        raise SetupFailed(
            f"Python {PYTHON} could not be installed from conda-forge: {error}\n"
            "Check the network and the free disk space, or set BERTLINE_CONDA_CHANNEL to a mirror."
        ) from None


def _link_to_private_glibc(python: Path, tools: Path) -> None:
    """Patches Python to use the private glibc. Its loader finds a GPU driver in the system's libraries."""
    glibc = python.parent.parent / "glibc"
    glibc.mkdir()
    for library in (tools / "x86_64-conda-linux-gnu" / "sysroot" / "lib64").glob("*.so.*"):
        if library.is_file():
            shutil.copy(library, glibc)
    for change in (
        ["--set-interpreter", str(glibc / _LOADER)],
        ["--force-rpath", "--set-rpath", "$ORIGIN/../glibc:$ORIGIN/../lib"],
        *(["--add-needed", name] for name in _LOADED_FIRST),
    ):
        subprocess.run([str(tools / "bin" / "patchelf"), *change, str(python)], check=True)
