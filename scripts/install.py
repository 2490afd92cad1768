"""Builds .venv with the newest TFX that this system can load.

Runs on whatever Python 3 the machine has, so it uses the standard library only.
"""

import argparse
import glob
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Optional

ROOT = Path(__file__).resolve().parent.parent
TOOLS = ROOT / ".tools"
UV = "uv==0.14.0"
# The Python versions for which each TFX release has wheels, the preferred one first.
PYTHONS = {"1.21": ["3.11", "3.12", "3.13"], "1.16": ["3.10"]}


def choose_stack(system: str, machine: str, libc: str) -> str:
    """The newest TFX release whose wheels load here. `libc` reads like "glibc 2.36"."""
    if (system, machine) == ("Darwin", "arm64"):
        return "1.21"
    if (system, machine) == ("Linux", "x86_64") and libc.startswith("glibc "):
        version = [int(part) for part in libc.split()[1].split(".")[:2]]
        if version >= [2, 39]:
            return "1.21"
        if version >= [2, 31]:
            return "1.16"
    sys.exit(
        "Bertline needs TFX, which runs only on x86-64 Linux with glibc 2.31 or newer or on Apple "
        f"silicon, and this is {system} on {machine} with {libc or 'no glibc'}."
    )


def succeeds(*command: str) -> bool:
    try:
        return subprocess.call(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) == 0
    except OSError:
        return False


def find_uv() -> str:
    local = str(TOOLS / "bin" / "uv")
    if (
        succeeds(local, "--version")
        or succeeds(sys.executable, "-m", "pip", "install", "--target", str(TOOLS), UV)
        or (
            succeeds(sys.executable, "-m", "venv", str(TOOLS))
            and succeeds(str(TOOLS / "bin" / "pip"), "install", UV)
        )
    ):
        return local
    return shutil.which("uv") or sys.exit(
        "Could not install uv: check the network, and that this Python has pip or venv "
        "(on Debian and Ubuntu, `apt install python3-venv`)."
    )


def installed_python(version: str) -> Optional[str]:  # noqa: UP045 - runs on Python before 3.10
    # A pyenv shim exists for every version but answers only for the selected one.
    pyenv = os.environ.get("PYENV_ROOT", os.path.expanduser("~/.pyenv"))
    candidates = [
        shutil.which("python" + version),
        *glob.glob(f"{pyenv}/versions/{version}.*/bin/python"),
        str(TOOLS / f"python{version}" / "bin" / "python"),
    ]
    return next((path for path in candidates if path and succeeds(path, "-c", "import sqlite3, ssl")), None)


def find_python(uv: str, versions: "list[str]") -> "tuple[str, str]":
    """A version, and what uv knows that interpreter by."""
    for version in versions:
        found = installed_python(version)
        if found:
            return version, found
    version = versions[0]
    print(f"Fetching Python {version}", flush=True)
    if succeeds(uv, "python", "install", "--no-bin", version):
        return version, version
    prefix = TOOLS / f"python{version}"
    for conda in ("micromamba", "mamba", "conda"):
        if succeeds(conda, "create", "-y", "-p", str(prefix), "-c", "conda-forge", f"python={version}"):
            return version, str(prefix / "bin" / "python")
    sys.exit(f"TFX needs Python {version} on this system, and it is neither installed nor downloadable.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv")
    parser.add_argument("--image", metavar="EXTRAS", help="install a copy, without the tools for tests")
    arguments = parser.parse_args()
    venv = ROOT / arguments.venv
    libc = " ".join(platform.libc_ver()).strip()
    stack = os.environ.get("TFX") or choose_stack(platform.system(), platform.machine(), libc)
    if stack not in PYTHONS:
        sys.exit(f"TFX={stack} is not one of {', '.join(PYTHONS)}.")
    uv = find_uv()
    version, python = find_python(uv, PYTHONS[stack])
    print(f"Installing TFX {stack} and Bertline into {venv.name} (a few minutes, once)", flush=True)
    install = [uv, "pip", "install", "--quiet", "--python", str(venv), "--compile-bytecode"]
    pins = f"requirements/python-{version}.txt"
    what = ["--requirement", pins, "--editable", "."]
    if arguments.image is not None:
        # A Beam worker's boot program asks pip whether Beam is installed.
        what = ["--constraint", pins, "." + arguments.image, "pip"]
    for command in (
        [uv, "venv", "--quiet", "--clear", "--python", python, str(venv)],
        [*install, *what],
    ):
        if subprocess.call(command, cwd=str(ROOT)):
            sys.exit("Set-up failed; the cause is above.")


if __name__ == "__main__":
    main()
