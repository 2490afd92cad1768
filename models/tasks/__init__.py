"""The tasks, by the name that `--task` takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from models.tasks.base import Task
from models.tasks.classification import Classification
from preprocessing.errors import InputError

TASKS: dict[str, type[Task]] = {"classification": Classification}


def task_named(name: str) -> type[Task]:
    if name not in TASKS:
        raise InputError(f"task: {name!r} is not one of: {', '.join(TASKS)}.")
    return TASKS[name]


def task_for(profile: Mapping[str, Any]) -> Task:
    """The task of a run's profile, or of a version's manifest."""
    return task_named(profile["task"])(profile["label_counts"])
