"""Files that outlive a run, on a disk or in a Cloud Storage bucket."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

from common.errors import InputError


@functools.cache
def _client() -> Any:
    from google.cloud import storage

    return storage.Client(project=None)


@dataclass(frozen=True, order=True)
class BucketPath:
    """The part of `pathlib.Path` that we use. A folder is only the beginning of some objects' names."""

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
        return self.blob.exists()

    def read_bytes(self) -> bytes:
        from google.api_core.exceptions import NotFound

        try:
            return self.blob.download_as_bytes()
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


def place(address: str | Path) -> StoragePath:
    scheme, separator, rest = str(address).partition("://")
    if not separator:
        return Path(address).absolute()
    if scheme != "gs":
        raise InputError(f"{address}: models are kept in a folder or under gs://, not under {scheme}://.")
    bucket, _, key = rest.partition("/")
    return BucketPath(bucket, key.strip("/"))


def children(folder: StoragePath) -> list[StoragePath]:
    # Only a missing folder is empty; any other failure to list must not pass for a first run.
    try:
        return sorted(folder.iterdir())
    except FileNotFoundError:
        return []


def modified(path: StoragePath) -> float:
    if isinstance(path, Path):
        return path.stat().st_mtime
    blob = path.blob
    blob.reload()
    return blob.updated.timestamp()


def remove(path: StoragePath) -> None:
    """A file, or a folder with all that it holds."""
    if isinstance(path, BucketPath):
        for blob in [path.blob] if path.exists() else list(path.objects()):
            blob.delete()
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


@contextlib.contextmanager
def replacing(path: StoragePath) -> Iterator[IO[bytes]]:
    """A file to write, which then appears at `path` whole or not at all."""
    if isinstance(path, BucketPath):
        with tempfile.NamedTemporaryFile() as file:
            yield file
            file.flush()
            path.blob.upload_from_filename(file.name)
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    # A name of its own, since on a cluster two runs may write one file at once.
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")
    try:
        with partial.open("wb") as stream:
            yield stream
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


@contextlib.contextmanager
def on_disk(folder: StoragePath, inside: Path | None = None) -> Iterator[Path]:
    """The folder itself, or a passing copy of one in a bucket."""
    if isinstance(folder, Path):
        yield folder
        return
    with tempfile.TemporaryDirectory(prefix="bertline-", dir=inside) as copy:
        for blob in folder.objects():
            name = blob.name.removeprefix(f"{folder.key}/")
            # TensorFlow marks each folder with an empty object.
            if not blob.name.endswith("/") and not {"", ".."} & set(name.split("/")):
                Path(copy, name).parent.mkdir(parents=True, exist_ok=True)
                blob.download_to_filename(os.path.join(copy, name))
        yield Path(copy)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
