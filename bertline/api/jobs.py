"""`run`, `check` and `evaluate`: the commands of those names, with settings as keyword arguments."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Mapping
from typing import Any

from bertline.api.frames import frame_as_file
from bertline.api.process import Process
from bertline.api.results import CheckResult, EvaluationResult, RunResult
from bertline.api.values import plain_value

type PathLike = str | os.PathLike[str]

_DATA_SETTINGS = ("data", "validation_data", "test_data", "unlabelled_data", "must_pass")
_PASSED_AND_REJECTED = (0, 3)


def run(config: PathLike | None = None, /, **settings: Any) -> RunResult:
    """Trains a model, and pushes it if it passes the gates.

    `config` is a YAML file of settings, which the keywords override. `data`, `validation_data`, `test_data`,
    `unlabelled_data` and `must_pass` take a path or a data frame. Bad settings or data raise `InputError`.
    """
    return _call(RunResult, "run", config, settings)


def check(config: PathLike | None = None, /, **settings: Any) -> CheckResult:
    """Reads the data as `run` would with the same arguments, and describes it. Nothing is trained."""
    return _call(CheckResult, "check", config, settings)


def evaluate(
    model: PathLike, data: Any, *, against: PathLike | None = None, **settings: Any
) -> EvaluationResult:
    """Scores a model on labelled data, which is a path or a data frame, and writes a report.

    `model` and `against` are each an output folder, for its live version, or one version's folder.
    """
    options = [f"--against={os.path.expanduser(against)}"] if against else []
    settings = {name: value for name, value in settings.items() if value is not None}
    data = os.path.expanduser(data) if isinstance(data, str | os.PathLike) else data
    return _call(EvaluationResult, "evaluate", model, settings | {"data": data}, *options)


def _call[Result: (RunResult, CheckResult, EvaluationResult)](
    kind: type[Result], command: str, target: PathLike | None, settings: Mapping[str, Any], *options: str
) -> Result:
    arguments: list[str] = [command, "--json", *options]
    with contextlib.ExitStack() as stack:
        for name, value in settings.items():
            if name in _DATA_SETTINGS and not isinstance(value, str | os.PathLike | None):
                value = stack.enter_context(frame_as_file(value))
            arguments.append(_option(name, value))
        process = Process(arguments if target is None else [*arguments, "--", os.path.expanduser(target)])
        stack.callback(process.stop)
        process.stdin.close()
        output = process.stdout.read()
        if process.wait() not in _PASSED_AND_REJECTED or not output:
            raise process.error()
    values = json.loads(output)
    return kind(
        **{field.name: values[field.metadata.get("key", field.name)] for field in dataclasses.fields(kind)}
    )


def _option(name: str, value: Any) -> str:
    """Returns a setting as the command line takes it. JSON is valid YAML, so --set reads lists and dicts."""
    value = plain_value(value)
    if name in ("text", "label", "slices") and isinstance(value, str):
        value = [value]  # a name such as "[body]" would otherwise be read as a list
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return f"--data={text}" if name == "data" else f"--set={name}={text}"
