"""Trains, checks, evaluates and loads text models. docs/python.md has examples.

    result = bertline.run(data="tickets.csv", out="out/tickets")
    bertline.load("out/tickets").predict(["I was charged twice"])

The work is done in another process, so the calling environment needs neither TensorFlow nor TFX.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bertline.api import *  # noqa: F403

__all__ = [  # noqa: F405
    "BertlineError",
    "CheckResult",
    "EvaluationResult",
    "InputError",
    "Model",
    "RunResult",
    "check",
    "evaluate",
    "load",
    "run",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        # The API is imported on first use, because `make install` imports this package on older Pythons.
        if name not in __all__:
            raise AttributeError(f"module 'bertline' has no attribute {name!r}")
        return getattr(importlib.import_module("bertline.api"), name)

    def __dir__() -> list[str]:
        return __all__
