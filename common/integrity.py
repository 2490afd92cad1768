"""Checksums that detect damaged files in an output folder."""

import base64
import contextlib
import functools
import hashlib
import json
import sqlite3
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import google_crc32c

from common.errors import InputError
from common.storage import BucketPath, StoragePath, atomic_write

_CHECKSUM_KEY = "checksum"


class DamagedFile(InputError):
    """A file that Bertline wrote is missing, truncated or modified."""


def wrong_shape(path: StoragePath) -> DamagedFile:
    return DamagedFile(f"{path} is damaged: some of its required keys are missing.")


def file_checksum(path: StoragePath) -> str | None:
    """Returns the file's CRC32C, or None if it is missing. A bucket reports it without a download."""
    if isinstance(path, BucketPath):
        blob = path.blob.bucket.get_blob(path.key)
        return str(blob.crc32c) if blob else None
    if not path.is_file():
        return None
    checksum = google_crc32c.Checksum()
    with path.open("rb") as file:
        for block in iter(functools.partial(file.read, 2**22), b""):
            checksum.update(block)
    return base64.b64encode(checksum.digest()).decode()


def folder_checksums(folder: Path) -> dict[str, str | None]:
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): file_checksum(path) for path in files}


def write_json(path: StoragePath, value: Mapping[str, Any]) -> None:
    """Writes a JSON object atomically, adding a checksum of its content."""
    stored = json.loads(json.dumps(value))
    with atomic_write(path) as file:
        file.write(json.dumps(stored | {_CHECKSUM_KEY: _content_checksum(stored)}, indent=2).encode() + b"\n")


def read_json(path: StoragePath) -> dict[str, Any]:
    """Returns the verified object that `write_json` wrote. Older releases' files may have no checksum."""
    try:
        stored = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise DamagedFile(f"{path} is missing.") from None
    except ValueError:
        raise DamagedFile(f"{path} is damaged: it is not valid JSON.") from None
    if not isinstance(stored, dict):
        raise wrong_shape(path)
    expected = _content_checksum(stored)
    if stored.pop(_CHECKSUM_KEY, expected) != expected:
        raise DamagedFile(f"{path} is damaged: it has changed since it was written.")
    return stored


def read_json_or_none(path: StoragePath) -> dict[str, Any] | None:
    with contextlib.suppress(DamagedFile):
        return read_json(path)
    return None


def is_intact_database(path: Path) -> bool:
    try:
        with contextlib.closing(sqlite3.connect(path)) as database:
            return database.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    except (sqlite3.DatabaseError, UnicodeDecodeError):
        return False


def _content_checksum(value: Mapping[str, Any]) -> str:
    content = {key: item for key, item in value.items() if key != _CHECKSUM_KEY}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
