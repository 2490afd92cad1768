"""Builds a virtual environment with the pipeline's runtime, and installs this clone into it.

It runs on whichever Python 3 the machine has, from 3.9.
"""

from __future__ import annotations

import argparse
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The launcher's own dependencies, kept separate from the system's packages.
TOOLS = ROOT / ".tools" / "python{}.{}".format(*sys.version_info)
_INSTALL_TOOLS = ["-m", "pip", "install", "--quiet", "--upgrade", "--target", str(TOOLS), "py-rattler", "uv"]


def _fetch_tools() -> None:
    """Installs uv and py-rattler. If Python has no pip, as on Debian, it uses a virtual environment's."""
    marker, pip_venv = TOOLS / "complete", ROOT / ".tools" / "pip"
    errors = []

    def succeeds(*command: str) -> bool:
        result = subprocess.run(command, capture_output=True, text=True)
        errors.append(result.stderr)
        return result.returncode == 0

    if not (
        marker.exists()
        or succeeds(sys.executable, *_INSTALL_TOOLS)
        or (
            succeeds(sys.executable, "-m", "venv", str(pip_venv))
            and succeeds(str(pip_venv / "bin" / "python"), *_INSTALL_TOOLS)
        )
    ):
        sys.exit(
            f"{''.join(errors)}uv and py-rattler could not be installed. Check the network, and that this "
            "Python has pip or venv (on Debian and Ubuntu, `apt install python3-venv`)."
        )
    marker.touch()
    sys.path.insert(0, str(TOOLS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("venv")
    parser.add_argument("--cuda", action="store_true", help="add CUDA even if there is no NVIDIA driver")
    parser.add_argument("--image", action="store_true", help="leave out the tools for tests")
    arguments = parser.parse_args()
    sys.path.insert(0, str(ROOT))
    from bertline.interpreter import SetupFailed, check_platform
    from bertline.runtime import Runtime, groups_for_this_machine

    runtime, groups = Runtime(ROOT / arguments.venv), groups_for_this_machine(arguments.cuda)
    if arguments.image and not arguments.cuda:
        groups = ["pipeline"]  # no CUDA, even if the machine that builds the image has a GPU
    try:
        check_platform()
        _fetch_tools()
        runtime.build(groups if arguments.image else [*groups, "test"])
        # pip is needed by Beam's boot program, to check that Beam is installed, and by users to add packages.
        runtime.add("pip", "--editable", str(ROOT))
    except SetupFailed as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
