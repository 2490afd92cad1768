"""The `bertline` command. It execs the pipeline's process, in this environment or in the private runtime.

Since no process stays in between, signals, the exit status and the standard streams need no forwarding.
"""

import importlib.util
import json
import os
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from bertline.interpreter import SetupFailed
from bertline.runtime import CODE, Runtime, groups_for_this_machine, pins


def main(argv: Sequence[str] | None = None) -> NoReturn:
    argv = sys.argv[1:] if argv is None else argv
    sys.path.insert(0, str(CODE))
    from commands.cli.arguments import parse
    from pipeline.environment import pipeline_environment

    if cache := os.environ.get("BERTLINE_CACHE"):
        # It must be absolute, because scheduled commands inherit it and start in another folder.
        os.environ["BERTLINE_CACHE"] = os.path.abspath(cache)
    # Parsing comes first, so that --help or a mistyped option downloads nothing.
    arguments, in_place = parse(list(argv)), is_installed_here("pipeline")
    try:
        if arguments.command == "setup":
            _set_up(arguments, in_place)
            sys.exit(0)
        python = sys.executable if in_place else str(_private_runtime().python)
    except (SetupFailed, OSError) as error:
        sys.exit(f"bertline: {error}")
    except KeyboardInterrupt:
        sys.exit("bertline: Stopped. The next command resumes building the runtime.")
    os.execve(python, [python, "-m", "commands.cli.main", *argv], pipeline_environment(CODE, in_place))


def is_installed_here(group: str) -> bool:
    """Returns whether `Runtime.build` installed the group here, or all its pinned versions are present."""
    if Runtime(Path(sys.prefix)).has([group]):
        return True
    if not importlib.util.find_spec("tfx"):
        return False
    from importlib import metadata

    pinned = (pin.split("==") for pin in pins(group))
    try:
        return all(metadata.version(name) == version for name, version in pinned)
    except metadata.PackageNotFoundError:
        return False


def _private_runtime(cuda: bool = False, rebuild: bool = False) -> Runtime:
    runtime, groups = Runtime.in_cache(), groups_for_this_machine(cuda)
    if rebuild or not runtime.has(groups):
        runtime.build(groups, rebuild)
    return runtime


def _set_up(arguments: Namespace, in_place: bool) -> None:
    if in_place:
        folder, cuda = Path(sys.prefix), is_installed_here("cuda")
        if arguments.rebuild or (arguments.cuda and not cuda):
            raise SetupFailed(
                f"Commands run in {folder}, which `setup` does not change. In a clone, remove .venv and run "
                "`make install`, with CUDA=1 for the CUDA libraries."
            )
    else:
        runtime = _private_runtime(arguments.cuda, arguments.rebuild)
        folder, cuda = runtime.folder, runtime.has(["cuda"])
    if arguments.json:
        print(json.dumps({"runtime": str(folder), "in_place": in_place, "cuda": cuda}))
    else:
        print(f"The runtime in {folder} is ready, {'with' if cuda else 'without'} the CUDA libraries.")
