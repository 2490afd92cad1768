"""A build hook that puts the tested versions of TFX's dependencies into the wheel's requirements.

TFX caps protobuf and NumPy far below their newest releases. Left to find versions of Beam and of Google's
clients that fit under those caps, pip backtracks for longer than anyone waits.
"""

from __future__ import annotations

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# The pins also hold test tools, and two packages that only uv's override lets TFDV accept.
_LEFT_OPEN = (
    "cityhash",
    "pyfarmhash",
    "hypothesis",
    "import-linter",
    "grimp",
    "mypy",
    "playwright",
    "pytest",
    "ruff",
    "types-",
)


class PinHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        for path in sorted(Path(self.root, "requirements").glob("python-*.txt")):
            marker = f"python_version == '{path.stem.removeprefix('python-')}' and sys_platform == 'linux'"
            pins = [pin for pin in path.read_text().split() if not pin.startswith(_LEFT_OPEN)]
            build_data["dependencies"] += [f"{pin}; {marker}" for pin in pins]
