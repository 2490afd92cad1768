"""From a path to bytes, out of their archive, and to text."""

from __future__ import annotations

import gzip
import io
import os
import re
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import PurePosixPath
from typing import Any

from common.errors import InputError

# Arrow addresses a column of strings with 32 bits.
MAX_BYTES = 2_000_000_000
# Text compresses some 3 to 10 times. Small archives are exempt, since repetitive ones do far better.
MAX_EXPANSION = 100
ALWAYS_UNPACKED_BYTES = 200_000_000

_CLUTTER = re.compile(
    r"\..*|~\$.*|.*~|__MACOSX|_SUCCESS|_temporary|_(common_)?metadata|thumbs\.db|desktop\.ini"
    r"|(readme|licen[cs]e)(\.\w+)?|.*\.(md|bak|tmp|lock|crc|part|crdownload)",
    re.IGNORECASE,
)


def is_clutter(relative_path: str) -> bool:
    """Whether this is something that people and programs leave beside data."""
    return any(_CLUTTER.fullmatch(part) for part in PurePosixPath(relative_path).parts)


def is_remote(path: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", path) is not None


@contextmanager
def beam_file_systems(path: str) -> Iterator[Any]:
    """Beam's file systems, with their failures as the user's to fix. The import takes seconds."""
    from apache_beam.io.filesystems import FileSystems

    try:
        yield FileSystems
    except Exception as error:  # Each cloud's client has errors of its own, with no common base.
        raise InputError(f"Cannot open {path}: {error}") from error


def read_bytes(path: str) -> bytes:
    if is_remote(path):
        with (
            beam_file_systems(path) as file_systems,
            file_systems.open(path, compression_type="uncompressed") as stream,
        ):
            content = _read_past(stream, MAX_BYTES)
        _check_size(path, len(content))
        return content
    try:
        with open(path, "rb") as stream:
            _check_size(path, stream.seek(0, io.SEEK_END))
            stream.seek(0)
            return stream.read()
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or 'it is not a regular file'}.") from error


def modified_time(path: str) -> float:
    if not is_remote(path):
        return os.path.getmtime(path)
    with beam_file_systems(path) as file_systems:
        return file_systems.last_updated(path)


def unpack(path: str, content: bytes) -> tuple[str, bytes]:
    """The name and bytes of the file inside a gzip or zip. A workbook is a zip too, and is left whole."""
    try:
        if content.startswith(b"\x1f\x8b"):
            unpacked = _read_past(gzip.GzipFile(fileobj=io.BytesIO(content)), _allowance(len(content)))
            check_expansion(path, len(content), len(unpacked))
            return re.sub(r"(?i)\.gz(ip)?$", "", path), unpacked
        if content.startswith(b"PK\x03\x04"):
            return _unzip(path, content)
    except (OSError, EOFError, RuntimeError, zlib.error, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot unpack {path}: {error}. Copy it again, or give it unpacked.") from error
    return path, content


def check_expansion(path: str, packed: int, unpacked: int) -> None:
    if unpacked > _allowance(packed):
        raise InputError(
            f"{path} has {packed:,} bytes and unpacks to more than {_allowance(packed):,}, the limit for its "
            "size. If that is right, give it uncompressed."
        )


def decode(path: str, content: bytes, encoding: str | None, first_line: int = 1) -> str:
    encoding = encoding or "utf-8"
    try:
        return content.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = first_line + content[: error.start].decode(encoding, "replace").count("\n")
        raise InputError(
            f"{path}, line {line}: the byte 0x{content[error.start]:02x} is not valid {encoding}. Save the "
            "file as UTF-8, or name its encoding: --set encoding=cp1252 for Excel's CSV on Western Windows, "
            "--set encoding=utf-16 for its Unicode Text."
        ) from error


def _allowance(packed: int) -> int:
    return min(MAX_BYTES, max(ALWAYS_UNPACKED_BYTES, MAX_EXPANSION * packed))


def _check_size(path: str, size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES:,} bytes. Give a sample of it.")


def _read_past(stream: Any, limit: int) -> bytes:
    """All of a stream, or just enough to show that it is longer than the limit."""
    content = io.BytesIO()
    while content.tell() <= limit and (block := stream.read(1 << 24)):
        content.write(block)
    return content.getvalue()


def _unzip(path: str, content: bytes) -> tuple[str, bytes]:
    archive = zipfile.ZipFile(io.BytesIO(content))
    # zipfile yields no more than the declared size, so a false declaration gains nothing.
    check_expansion(path, len(content), sum(member.file_size for member in archive.infolist()))
    if "xl/workbook.xml" in archive.namelist():
        return path, content
    names = [name for name in archive.namelist() if not name.endswith("/") and not is_clutter(name)]
    if len(names) != 1:
        raise InputError(
            f"{path} holds {len(names)} files ({', '.join(names[:5])}), and a zip must hold one table. "
            "Unpack it and name the files; save a spreadsheet as .xlsx or .csv."
        )
    with archive.open(names[0]) as member:
        unpacked = _read_past(member, MAX_BYTES)
    return unpack(path, unpacked) if names[0].lower().endswith(".xlsx") else (names[0], unpacked)
