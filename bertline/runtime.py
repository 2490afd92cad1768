"""Builds the virtual environment in which the pipeline runs: Python 3.13 and the pinned libraries.

`make install` runs this on whichever Python the machine has, so it keeps to the syntax of Python 3.9.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from bertline.interpreter import PYTHON, SetupFailed, check_platform, install_python

_PACKAGE = Path(__file__).resolve().parent
# The folder that holds `pipeline` and `requirements`: inside the package in a wheel, beside it in a clone.
CODE = _PACKAGE / "_code" if (_PACKAGE / "_code").is_dir() else _PACKAGE.parent
_CONTENTS = {
    "pipeline": "TFX, TensorFlow and Beam from PyPI: about 1 GB to download, and 4 GB on disk",
    "cuda": "NVIDIA's CUDA libraries from PyPI: about 2.8 GB to download, and 4.5 GB on disk",
    "test": "the tools for tests from PyPI: about 0.2 GB to download",
}
_DRIVER_FILES = ("/proc/driver/nvidia/version", "/dev/nvidiactl", "/usr/lib/wsl/lib/libcuda.so.1")


def pins(group: str) -> list[str]:
    return (CODE / "requirements" / f"{group}.txt").read_text().split()


def cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("BERTLINE_CACHE") or home / "bertline").absolute()


def groups_for_this_machine(cuda: bool = False) -> list[str]:
    """Returns the dependency groups, with CUDA if requested or if an NVIDIA driver's GPUs are not hidden."""
    gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    has_driver = any(map(os.path.exists, _DRIVER_FILES))
    return ["pipeline", "cuda"] if cuda or (has_driver and not gpus_hidden) else ["pipeline"]


class Runtime:
    def __init__(self, folder: Path) -> None:
        self.folder, self.python = folder, folder / "bin" / "python"
        # Python and each group get a marker file once installed, so an interrupted install is redone.
        self._markers = folder / "complete"
        # Downloads are kept only after a failed build, so that a retry can reuse them.
        self._downloads = folder / "downloads"

    @classmethod
    def in_cache(cls) -> Runtime:
        """Returns the private runtime, which all installs with the same pins share."""
        return cls(cache_folder() / f"runtime-{_digest([PYTHON, *pins('pipeline'), *pins('cuda')])}")

    def has(self, groups: Iterable[str]) -> bool:
        return self._has_python() and all(self._marker(group).exists() for group in groups)

    def build(self, groups: Sequence[str], rebuild: bool = False) -> None:
        """Installs whatever is missing. A second caller waits for the first."""
        check_platform()
        with self._locked() as lock:
            if rebuild or not self._has_python():
                _say(f"Building Bertline's runtime in {self.folder}. This is needed only once.")
                _say(f"Fetching Python {PYTHON} from conda-forge: about 0.1 GB to download.")
                self._empty()
                python = install_python(self.folder / "python")
                self._uv(lock, "venv", "--allow-existing", "--python", str(python), str(self.folder))
                self._python_marker().touch()
            for group in groups:
                if not self._marker(group).exists():
                    _say(f"Fetching {_CONTENTS[group]}.")
                    for outdated in self._markers.glob(f"{group}-*"):
                        outdated.unlink()
                    self._install(lock, *pins(group))
                    self._marker(group).touch()

    def add(self, *requirements: str) -> None:
        """Installs further packages, without their dependencies."""
        with self._locked() as lock:
            self._install(lock, *requirements)

    def _marker(self, group: str) -> Path:
        return self._markers / f"{group}-{_digest(pins(group))}"

    def _python_marker(self) -> Path:
        # A virtual environment stores its absolute path, so it must be rebuilt if it is moved.
        return self._markers / f"python-{_digest([PYTHON, str(self.folder.resolve())])}"

    def _has_python(self) -> bool:
        return self._python_marker().exists() and self.python.exists()

    def _empty(self) -> None:
        if self.folder.exists():
            is_environment = self._markers.exists() or (self.folder / "pyvenv.cfg").exists()
            if not is_environment and os.listdir(self.folder):
                raise SetupFailed(f"{self.folder} holds other files, so name another folder for the runtime.")
            # The markers are deleted first and their folder is kept, in case this too is interrupted.
            self._markers.mkdir(exist_ok=True)
            for path in [*self._markers.iterdir(), *set(self.folder.iterdir()) - {self._markers}]:
                shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
        self._markers.mkdir(parents=True, exist_ok=True)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[int]:
        import fcntl  # Windows lacks it, and must reach the error from `check_platform` first.

        self.folder.parent.mkdir(parents=True, exist_ok=True)
        with self.folder.with_name(f"{self.folder.name}.lock").open("w") as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                _say("Waiting for another command, which is building Bertline's runtime.")
                fcntl.flock(lock, fcntl.LOCK_EX)
            yield lock.fileno()

    def _install(self, lock: int, *requirements: str) -> None:
        # Without bytecode, importing TFX takes twice as long. `--reinstall` repairs half-installed packages.
        options = ["--no-deps", "--reinstall", "--compile-bytecode", "--python", str(self.python)]
        self._uv(lock, "pip", "install", *options, *requirements)
        shutil.rmtree(self._downloads, ignore_errors=True)

    def _uv(self, lock: int, *arguments: str) -> None:
        from uv import find_uv_bin

        status = subprocess.call(
            [find_uv_bin(), "--quiet", *arguments],
            # The settings of a project in the working directory are not meant for this environment.
            cwd="/",
            env={"UV_CACHE_DIR": str(self._downloads)}
            | {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")},
            stdin=subprocess.DEVNULL,
            stdout=2,
            # If this process is killed, uv holds the lock until it has stopped writing.
            pass_fds=[lock],
        )
        if status:
            raise SetupFailed(
                "The libraries could not be installed; the cause is above. Check the network and the free "
                "disk space, or set UV_DEFAULT_INDEX to a mirror of PyPI. The next command resumes from here."
            )


def _digest(lines: Iterable[str]) -> str:
    return hashlib.sha256("\n".join(lines).encode()).hexdigest()[:12]


def _say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)
