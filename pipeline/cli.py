"""Runs one command. Commands import what they need when they run, so that the light ones stay quick."""

from __future__ import annotations

import gc
import importlib
import os
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from models.cuda import preload_cusolver
from pipeline import environment
from pipeline.arguments import parse
from pipeline.console import Console

# Each has a `main(arguments, console)` that returns the exit status.
_MODULES = {
    "run": "pipeline.run",
    "check": "pipeline.check",
    "predict": "pipeline.predict",
    "evaluate": "pipeline.evaluate",
    "purge": "pipeline.purge",
    "models": "pipeline.models",
    "doctor": "pipeline.doctor",
    "rollback": "pipeline.rollback",
    "report": "pipeline.report.command",
    "tune": "pipeline.tune.command",
    "export": "pipeline.export",
    "schedule": "pipeline.schedule",
    "kubeflow": "pipeline.kubeflow.command",
    "worker-pool": "pipeline.worker_pool",
    "step": "pipeline.kubeflow.step",
}


def main(argv: Sequence[str] | None = None) -> NoReturn:
    arguments = parse(list(sys.argv[1:] if argv is None else argv))
    for name, value in environment.DEFAULTS.items():
        os.environ.setdefault(name, value)
    preload_cusolver()
    # TFX and Beam make millions of objects that last, which the collector would go over again and again.
    gc.set_threshold(100_000, 20, 20)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    console = Console()
    try:
        status = importlib.import_module(_MODULES[arguments.command]).main(arguments, console)
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        status = 0
    except (Exception, KeyboardInterrupt) as error:
        status, message = console.explain(error)
        console.say(f"bertline: {message}")
    # TensorFlow's and Beam's shutdown takes seconds, and hangs after an interrupt. All our files are closed.
    os._exit(status)


if __name__ == "__main__":
    main()
