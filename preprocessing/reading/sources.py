"""Which files a run reads, and in what role."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from common.errors import InputError
from preprocessing.reading.files import beam_file_systems, is_clutter, is_remote
from preprocessing.reading.windows import latest_spans
from preprocessing.settings import DataSettings

Role = Literal["data", "validation", "test", "unlabelled"]

OPTIONS: dict[Role, str] = {
    "data": "--data",
    "validation": "--validation-data",
    "test": "--test-data",
    "unlabelled": "unlabelled_data",
}


@dataclass(frozen=True)
class Source:
    path: str
    role: Role
    # What was left out when the files of this role were chosen.
    notes: tuple[str, ...] = ()


def find_sources(
    settings: DataSettings, beam_args: Sequence[str] = (), staging_folder: str | None = None
) -> list[Source]:
    """The files of a run. A query is run here, and its rows are written to a file in `staging_folder`."""
    if settings.data and settings.query:
        raise InputError("Both --data and query are set. Give one of them.")
    if settings.window and settings.query:
        raise InputError("--window chooses among folders. Put the dates in the query instead.")
    if not settings.data and not settings.query:
        raise InputError("No data was given. Name a file, a folder or a pattern with --data.")

    patterns: dict[Role, str | None] = {
        "test": settings.test_data,
        "validation": settings.validation_data,
        "unlabelled": settings.unlabelled_data,
        "data": settings.data,
    }
    sources: list[Source] = []
    for role, pattern in patterns.items():
        if not pattern:
            continue
        # The data folder often holds the test file too.
        taken = {_identity(source.path) for source in sources}
        paths = [path for path in find_files(pattern) if _identity(path) not in taken]
        notes: list[str] = []
        if role == "data" and settings.window:
            paths, notes = latest_spans(pattern, paths, settings.window)
        if not paths:
            raise InputError(
                f"{OPTIONS[role]} {pattern} names only files that are already held out. Give each option its "
                "own files, or give --data alone to have it split."
            )
        sources = [Source(path, role, tuple(notes)) for path in paths] + sources

    if settings.query:
        from preprocessing.reading.bigquery import fetch_query

        if staging_folder is None:
            raise ValueError("A query needs a staging folder.")
        sources.insert(0, fetch_query(settings.query, beam_args, staging_folder))
    return sources


def find_files(pattern: str) -> list[str]:
    """The file itself, the data files at any depth of a folder, or those that match a glob."""
    paths = _find_remote(pattern) if is_remote(pattern) else _find_local(os.path.expanduser(pattern))
    if not paths:
        raise InputError(
            f"There is no data file at {pattern}. Give a file, a folder that holds some, or a quoted pattern "
            "such as 'data/*.csv'."
        )
    return sorted(set(paths))


def _identity(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)


def _find_local(pattern: str) -> list[str]:
    if os.path.isdir(pattern):
        return _walk(pattern)
    if os.path.exists(pattern):
        return [pattern]
    paths: list[str] = []
    for match in glob.glob(pattern, recursive=True):
        if not is_clutter(os.path.basename(match.rstrip("/"))):
            paths += _walk(match) if os.path.isdir(match) else [match]
    return paths


def _walk(folder: str) -> list[str]:
    def refuse(error: OSError) -> None:
        raise InputError(f"Cannot list the folder {error.filename}: {error.strerror}.")

    paths = []
    for parent, folders, names in os.walk(folder, onerror=refuse, followlinks=True):
        folders[:] = [name for name in folders if not is_clutter(name)]
        paths += [os.path.join(parent, name) for name in names if not is_clutter(name)]
    return paths


def _find_remote(pattern: str) -> list[str]:
    with beam_file_systems(pattern) as file_systems:

        def match(wildcard: str, fixed: str) -> list[str]:
            found = [entry.path for entry in file_systems.match([wildcard])[0].metadata_list]
            start = fixed.rfind("/") + 1
            return [path for path in found if not path.endswith("/") and not is_clutter(path[start:])]

        # An object store has no folders, only names that share a beginning.
        folder = pattern.rstrip("/") + "/"
        inside = match(glob.escape(folder) + "**", folder)
        if inside:
            return inside
        if not pattern.endswith("/") and file_systems.exists(pattern):
            return [pattern]
        return match(pattern, re.split(r"[*?[]", pattern)[0])
