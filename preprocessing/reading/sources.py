"""Finds the files that a run reads, and the role of each: data, validation, test or unlabelled."""

import glob
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from common.errors import InputError
from common.storage import exists, is_remote, match_files
from preprocessing.reading.bigquery import fetch_query
from preprocessing.reading.dated_folders import latest_subfolders
from preprocessing.reading.files import is_clutter, reporting_remote_errors
from preprocessing.settings import DataSettings

Role = Literal["data", "validation", "test", "unlabelled"]


@dataclass(frozen=True)
class Source:
    path: str
    role: Role
    # Messages about the files that --window left out.
    notes: tuple[str, ...] = ()


def find_sources(
    settings: DataSettings, beam_args: Sequence[str] = (), staging_folder: str | None = None
) -> list[Source]:
    """Returns the files that a run reads. A query is run here, and its rows are saved in `staging_folder`."""
    if settings.data and settings.query:
        raise InputError("Both --data and query are set. Give one of them.")
    if settings.window and settings.query:
        raise InputError("--window picks the latest subfolders of --data. With query, filter by date in SQL.")
    if not settings.data and not settings.query:
        raise InputError("No data was given. Name a file, a folder or a pattern with --data.")

    options: list[tuple[Role, str, str | None]] = [
        ("test", "--test-data", settings.test_data),
        ("validation", "--validation-data", settings.validation_data),
        ("unlabelled", "unlabelled_data", settings.unlabelled_data),
        ("data", "--data", settings.data),
    ]
    sources: list[Source] = []
    for role, option, pattern in options:
        if not pattern:
            continue
        # A file keeps its first role, because the data folder often contains the test file too.
        assigned = {_real_path(source.path) for source in sources}
        paths = [path for path in find_files(pattern) if _real_path(path) not in assigned]
        notes: list[str] = []
        if role == "data" and settings.window:
            paths, notes = latest_subfolders(pattern, paths, settings.window)
        if not paths:
            raise InputError(
                f"{option} {pattern} names only files that are already held out. Give each "
                "option different files, or give only --data, which is then split automatically."
            )
        sources = [Source(path, role, tuple(notes)) for path in paths] + sources

    if settings.query:
        if staging_folder is None:
            raise ValueError("A query needs a staging folder.")
        sources.insert(0, Source(fetch_query(settings.query, beam_args, staging_folder), "data"))
    return sources


def find_files(pattern: str) -> list[str]:
    """Returns the paths for a file, a folder (its data files at any depth) or a glob pattern."""
    paths = _find_remote(pattern) if is_remote(pattern) else _find_local(os.path.expanduser(pattern))
    if not paths:
        raise InputError(
            f"There is no data file at {pattern}. Give a file, a folder of files, or a quoted pattern "
            "such as 'data/*.csv'."
        )
    return sorted(set(paths))


def _real_path(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)


def _find_local(pattern: str) -> list[str]:
    if os.path.exists(pattern):
        return _walk(pattern) if os.path.isdir(pattern) else [pattern]
    matches = glob.glob(pattern, recursive=True)
    wanted = [match for match in matches if not is_clutter(os.path.basename(match.rstrip("/")))]
    return [path for match in wanted for path in (_walk(match) if os.path.isdir(match) else [match])]


def _walk(folder: str) -> list[str]:
    def raise_input_error(error: OSError) -> None:
        raise InputError(f"Cannot list the folder {error.filename}: {error.strerror}.")

    paths = []
    for parent, folders, names in os.walk(folder, onerror=raise_input_error, followlinks=True):
        folders[:] = [name for name in folders if not is_clutter(name)]
        paths += [os.path.join(parent, name) for name in names if not is_clutter(name)]
    return paths


def _find_remote(pattern: str) -> list[str]:
    def match(wildcard: str, prefix: str) -> list[str]:
        start = prefix.rfind("/") + 1
        return [path for path in match_files(wildcard) if not is_clutter(path[start:])]

    with reporting_remote_errors(pattern):
        # An object store has no folders, only names with a common prefix.
        folder = pattern.rstrip("/") + "/"
        if in_folder := match(glob.escape(folder) + "**", folder):
            return in_folder
        if not pattern.endswith("/") and exists(pattern):
            return [pattern]
        return match(pattern, re.split(r"[*?[]", pattern)[0])
