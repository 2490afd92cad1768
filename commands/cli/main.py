"""Runs one command. Only that command's module is imported, so that light commands start quickly."""

import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from commands.cli.arguments import parse
from common.console import Console
from models.cuda import preload_libraries
from pipeline import environment

# A command's module has a `main(arguments, console)` that returns the exit status. It is `commands.NAME`,
# except for these.
_OTHER_MODULES = {
    "serve": "commands.server.command",
    "tune": "commands.tune.command",
    "worker-pool": "commands.worker_pool",
    "step": "pipeline.kubeflow.step",
}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = parse(list(sys.argv[1:] if argv is None else argv))
    for name, value in environment.DEFAULTS.items():
        os.environ.setdefault(name, value)
    preload_libraries()
    # TFX and Beam create millions of long-lived objects, which the garbage collector would keep rescanning.
    gc.set_threshold(100_000, 20, 20)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = Console()
    module = _OTHER_MODULES.get(arguments.command, f"commands.{arguments.command}")
    try:
        status = importlib.import_module(module).main(arguments, console)
    except BrokenPipeError:  # the reader, such as `head`, has closed the pipe
        status = 0
    except (Exception, KeyboardInterrupt) as error:
        status, message = console.describe_error(error)
        console.say(f"bertline: {message}")
    # Skips the shutdown of TensorFlow and Beam, which takes seconds and hangs after an interrupt. All of our
    # files are closed by now.
    os._exit(status)


if __name__ == "__main__":
    main()
