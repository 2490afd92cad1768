"""Finds a pushed version and reads its manifest. Nothing here imports TensorFlow."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from preprocessing.errors import InputError
from preprocessing.places import Place, children, place

FORMAT_VERSION = 1
GRAPH, MANIFEST = "saved_model.pb", "manifest.json"

Manifest = dict[str, Any]


def read_manifest(version: Place) -> Manifest:
    try:
        manifest: Manifest = json.loads((version / MANIFEST).read_bytes())
    except (FileNotFoundError, ValueError) as error:
        raise InputError(
            f"{version} is not a model that Bertline pushed: it has no readable {MANIFEST}."
        ) from error
    if manifest["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{version} was written by a newer Bertline (format {manifest['format_version']}). Upgrade."
        )
    return manifest


def folder_numbers(serving: Place) -> list[int]:
    return sorted(int(path.name) for path in children(serving) if path.name.isdecimal())


def whole_versions(serving: Place) -> list[int]:
    """In a bucket, a version's graph is the last file to arrive."""
    return [number for number in folder_numbers(serving) if (serving / str(number) / GRAPH).exists()]


def version_at(path: Place) -> Place | None:
    """The folder itself if it is a version, or the live one of a serving folder or an output folder."""
    if (path / GRAPH).exists():
        return path
    serving = path if path.name == "serving" and not children(path / "serving") else path / "serving"
    live = max(whole_versions(serving), default=None)
    return None if live is None else serving / str(live)


def find_version(model: str) -> Place:
    path = place(model)
    if isinstance(path, Path) and not path.is_dir():
        raise InputError(f"{model} is not a folder. Give a run's --out folder, or one version inside it.")
    if not (version := version_at(path)):
        raise InputError(f"No model has been pushed to {model} yet.")
    return version
