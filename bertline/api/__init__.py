"""The Python API. Each call starts the `bertline` command, and returns its JSON output as a typed result."""

from bertline.api.jobs import check, evaluate, run
from bertline.api.model import Model, load
from bertline.api.process import BertlineError, InputError
from bertline.api.results import CheckResult, EvaluationResult, RunResult

__all__ = [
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
