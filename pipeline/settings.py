"""All settings of a run: a YAML file, then options, then --set, checked together before any work."""

from __future__ import annotations

import argparse
import difflib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pydantic
import yaml

from common.errors import InputError
from evaluation.settings import GateSettings
from models.settings import TrainingSettings
from pipeline.beam.settings import BeamSettings
from pipeline.kubeflow.settings import KubeflowSettings
from preprocessing.settings import NULLS, ColumnSettings, DataSettings, FormatSettings, Section
from registry.settings import ServingSettings

_PATHS = ("data", "validation_data", "test_data", "unlabelled_data", "teacher", "must_pass", "out", "scratch")


class PredictSettings(FormatSettings, BeamSettings):
    pass


class EvaluateSettings(ColumnSettings):
    positive_class: str | None = None


class Settings(DataSettings, TrainingSettings, GateSettings, ServingSettings, BeamSettings, KubeflowSettings):
    notify: str | None = None

    def section[Part: Section](self, kind: type[Part]) -> Part:
        return kind(**{name: getattr(self, name) for name in kind.model_fields})

    def with_teacher_version(self, path_inside: str) -> Settings:
        """Returns the settings with the teacher fixed to one version, whatever is pushed there meanwhile."""
        if not self.teacher:
            return self
        names = ("teacher", "encoder") if self.encoder == self.teacher else ("teacher",)
        return self.model_copy(update=dict.fromkeys(names, self.teacher.rstrip("/") + path_inside))

    def recorded(self) -> dict[str, Any]:
        """The settings that decide a run's outcome. Others may hold secrets, and stay out of manifests."""
        names = {
            name for kind in (DataSettings, TrainingSettings, GateSettings) for name in kind.model_fields
        }
        return self.model_dump(mode="json", include=names - {"force", "checkpoint_seconds"})


def settings_from(arguments: argparse.Namespace) -> Settings:
    options = {name: value for name, value in vars(arguments).items() if name in Settings.model_fields}
    return load_settings(arguments.config, options, arguments.set)


def load_settings(config: str | None, options: Mapping[str, Any], assignments: Iterable[str]) -> Settings:
    """Paths in the file start from the file's folder, and all others from the working directory."""
    values = anchored(_read_yaml(Path(config)), Path(config).absolute().parent) if config else {}
    for name, value in anchored({**options, **parse_assignments(assignments)}, Path.cwd()).items():
        both_tables = isinstance(value, dict) and isinstance(values.get(name), dict)
        values[name] = values[name] | value if both_tables else value
    values = {name: value for name, value in values.items() if value not in NULLS}
    student = {"encoder": values["teacher"]} if "teacher" in values else {}
    return validated(Settings, anchored({"out": "out"}, Path.cwd()) | student | values)


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment}: write it as key=value.")
        value = _parse_yaml(text, f"--set {key}") if text.startswith(("[", "{")) else text
        name, dot, entry = key.partition(".")
        name = _plain_key(name)
        # A class's name stays as it was typed.
        entry = entry.strip() if name in ("label_map", "class_weights") else _plain_key(entry)
        earlier = values.get(name)
        values[name] = {**(earlier if isinstance(earlier, dict) else {}), entry: value} if dot else value
    return values


def validated[Part: Section](kind: type[Part], values: Mapping[str, Any]) -> Part:
    try:
        return kind(**values)
    except pydantic.ValidationError as error:
        faults = []
        for fault in error.errors():
            name = ".".join(str(part) for part in fault["loc"] if part != "[key]")
            if fault["type"] == "extra_forbidden":
                close = difflib.get_close_matches(name, list(kind.model_fields), 1)
                faults.append(
                    f"{name}: there is no such setting." + (f" Did you mean {close[0]}?" if close else "")
                )
            else:
                # What was typed for a secret's name may be the secret itself.
                value = "" if name.startswith("secret_") else f" = {fault['input']!r}"
                where = f"{name}{value}: " if name else ""
                faults.append(f"{where}{fault['msg'].removeprefix('Value error, ')}.")
        raise InputError("\n  ".join(["Bad settings:", *faults])) from None


def _read_yaml(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        raise InputError(f"{path} is not a .yaml settings file. To name a data file, write --data {path}.")
    try:
        values = _parse_yaml(path.read_bytes(), str(path)) or {}
    except OSError as error:
        raise InputError(f"Cannot read the settings file {path}: {error.strerror}.") from error
    if not isinstance(values, dict):
        raise InputError(f"{path} must hold lines of the form `key: value`.")
    return {_plain_key(key): value for key, value in values.items()}


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        # All stays text until its setting gives it a type, so that a column called "no" or "1.0" is safe.
        return yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{origin} is not valid YAML: {' '.join(str(error).split())}") from error


def _plain_key(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def anchored(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    result = dict(values)
    for name, value in values.items():
        if isinstance(value, str) and value not in NULLS and "://" not in value:
            path = os.path.normpath(base / os.path.expanduser(value))
            if name in _PATHS or (
                name == "encoder" and (os.path.isdir(path) or os.path.exists(f"{path}.index"))
            ):
                result[name] = path
    return result


def relative(values: Mapping[str, Any], base: Path) -> dict[str, Any]:
    """The reverse of `anchored`, for a settings file in `base`."""
    return {
        name: os.path.relpath(value, base)
        if name in (*_PATHS, "encoder") and os.path.isabs(value or "")
        else value
        for name, value in values.items()
    }
