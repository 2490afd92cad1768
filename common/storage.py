"""Reads, writes, lists and copies files. No other module names a library that reaches remote storage.

Data and TFX's artifacts have addresses: strings that are a local path or have any scheme that Beam knows,
such as gs:// or s3://. The files that outlive a run have a `StoragePath`, on a local disk or in a Cloud
Storage bucket. Those use Google's client, because an atomic push needs its preconditions and checksums.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, Literal, cast

from common.errors import InputError


def is_remote(address: str) -> bool:
    return re.match(r"[A-Za-z][A-Za-z0-9+.-]+://", address) is not None


def open_file(address: str, mode: Literal["rb", "wb"] = "rb") -> IO[bytes]:
    """Returns the open file. For writing, its folder is created if necessary."""
    if mode == "wb":
        make_folder(os.path.dirname(address))
    if not is_remote(address):
        return open(address, mode)
    opener = _beam().create if mode == "wb" else _beam().open
    return cast(IO[bytes], opener(address, compression_type="uncompressed"))


def read_file(address: str) -> bytes:
    with open_file(address) as file:
        return file.read()


def read_file_or_none(address: str) -> bytes | None:
    return read_file(address) if exists(address) else None


def write_file(address: str, content: bytes) -> None:
    with open_file(address, "wb") as file:
        file.write(content)


def exists(address: str) -> bool:
    """Returns whether there is a file at the address."""
    return _beam().exists(address) if is_remote(address) else os.path.isfile(address)


def match_files(pattern: str) -> list[str]:
    """Returns the sorted addresses of the files that match a glob pattern, in which ** spans folders."""
    if is_remote(pattern):
        found = (entry.path for entry in _beam().match([pattern])[0].metadata_list)
        return sorted(address for address in found if not address.endswith("/"))
    return sorted(filter(os.path.isfile, glob.glob(pattern, recursive=True, include_hidden=True)))


def make_folder(address: str) -> None:
    # An object store has no folders, only names with a common prefix.
    if not is_remote(address):
        Path(address).mkdir(parents=True, exist_ok=True)


def copy_folder(source: str, destination: str) -> None:
    source = os.path.join(source, "")
    for address in match_files(f"{glob.escape(source)}**"):
        copy_address = os.path.join(destination, address.removeprefix(source))
        with open_file(address) as file, open_file(copy_address, "wb") as copy:
            shutil.copyfileobj(file, copy)


@contextlib.contextmanager
def scratch_folder(parent: str) -> Iterator[str]:
    """Yields the address of a new folder in `parent`, which is deleted with its contents afterwards."""
    folder = os.path.join(parent, f"bertline-{uuid.uuid4().hex}")
    make_folder(folder)
    try:
        yield folder
    finally:
        if not is_remote(folder):
            shutil.rmtree(folder)
        elif addresses := match_files(f"{glob.escape(folder)}/**"):
            _beam().delete(addresses)


def _beam() -> Any:
    # Importing Beam takes seconds, which commands on local files must not spend.
    from apache_beam.io.filesystems import FileSystems

    return FileSystems


@functools.cache
def _client() -> Any:
    from google.cloud import storage

    return storage.Client(project=None)


@dataclass(frozen=True, order=True)
class BucketPath:
    """A gs:// path with the `pathlib.Path` methods that we use. A folder is just a prefix of object names."""

    bucket: str
    key: str

    def __truediv__(self, name: str) -> BucketPath:
        return BucketPath(self.bucket, f"{self.key}/{name}".lstrip("/"))

    def __str__(self) -> str:
        return f"gs://{self.bucket}/{self.key}"

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def parent(self) -> BucketPath:
        return BucketPath(self.bucket, self.key.rpartition("/")[0])

    @property
    def blob(self) -> Any:
        return _client().bucket(self.bucket).blob(self.key)

    def exists(self) -> bool:
        return bool(self.blob.exists())

    def read_bytes(self) -> bytes:
        from google.api_core.exceptions import NotFound

        try:
            return bytes(self.blob.download_as_bytes())
        except NotFound as error:
            raise FileNotFoundError(str(self)) from error

    def iterdir(self) -> Iterator[BucketPath]:
        listing = self.objects(delimiter="/")
        # The prefixes are known only once every page has been read.
        keys = {blob.name for blob in listing} | listing.prefixes
        return iter({BucketPath(self.bucket, key.rstrip("/")) for key in keys} - {self})

    def objects(self, delimiter: str | None = None) -> Any:
        return _client().list_blobs(self.bucket, prefix=f"{self.key}/".lstrip("/"), delimiter=delimiter)


StoragePath = Path | BucketPath


def storage_path(address: str | Path) -> StoragePath:
    scheme, separator, rest = str(address).partition("://")
    if not separator:
        return Path(address).absolute()
    if scheme != "gs":
        raise InputError(f"{address}: models are stored in a folder or under gs://, not under {scheme}://.")
    bucket, _, key = rest.partition("/")
    return BucketPath(bucket, key.strip("/"))


def list_folder(folder: StoragePath) -> list[StoragePath]:
    # Only a missing folder counts as empty. Other errors propagate, or they would look like a first run.
    try:
        return sorted(folder.iterdir())
    except FileNotFoundError:
        return []


def modification_time(path: StoragePath | str) -> float:
    if not isinstance(path, BucketPath):
        return _beam().last_updated(path) if is_remote(str(path)) else os.path.getmtime(path)
    blob = path.blob
    blob.reload()
    return float(blob.updated.timestamp())


def remove(path: StoragePath) -> None:
    """Deletes a file, or a folder and its contents."""
    if isinstance(path, BucketPath):
        for blob in [path.blob] if path.exists() else list(path.objects()):
            blob.delete()
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


@contextlib.contextmanager
def atomic_write(path: StoragePath) -> Iterator[IO[bytes]]:
    """Yields a temporary file to write, which atomically replaces `path` when the block succeeds."""
    if isinstance(path, BucketPath):
        with tempfile.NamedTemporaryFile() as file:
            yield file
            file.flush()
            path.blob.upload_from_filename(file.name)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # The name is unique because two runs on a cluster may write the same file at once.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
        fsync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def local_folder(folder: StoragePath, temporary_root: Path | None = None) -> Iterator[Path]:
    """Yields a local folder as it is, or a temporary local copy of a bucket folder."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="bertline-", dir=temporary_root) as local_copy:
        for blob in folder.objects():
            name = blob.name.removeprefix(f"{folder.key}/")
            # TensorFlow marks each folder with an empty object.
            if not blob.name.endswith("/") and not {"", ".."} & set(name.split("/")):
                Path(local_copy, name).parent.mkdir(parents=True, exist_ok=True)
                blob.download_to_filename(os.path.join(local_copy, name))
        yield Path(local_copy)


def fsync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
