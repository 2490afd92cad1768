"""Finds a pushed version, reads its manifest and checks its files. Nothing here imports TensorFlow."""

import io
from pathlib import Path

import numpy as np

from common import integrity
from common.errors import InputError
from common.integrity import DamagedFile
from common.storage import StoragePath, list_folder, storage_path
from registry.records import FORMAT_VERSION, Manifest

GRAPH, MANIFEST, MODEL_CARD = "saved_model.pb", "manifest.json", "MODEL_CARD.md"
# The hashes and the near-duplicate keys of a version's training texts, on which it must never be scored.
TRAINED_ROWS, TRAINED_NEAR_COPIES = "assets.extra/trained_rows.npy", "assets.extra/trained_near_copies.npy"
# The class of every row in the version's data, by the hash of its text.
LABEL_RECORD = "assets.extra/label_record.npz"
# The indices of the rows with suspect labels, and the labels suggested for them.
SUSPECTS = "assets.extra/suspects.json"
# The files that a model server loads.
MODEL_FILES = (GRAPH, "variables/")
# The same model for ONNX Runtime, if it matched the SavedModel.
ONNX_FOLDER, ONNX_MODEL, ONNX_TOKENIZER = "assets.extra/onnx", "model.onnx", "tokenizer.json"


class DamagedVersion(DamagedFile):
    def __init__(self, version: StoragePath, cause: str) -> None:
        super().__init__(version, cause)
        self.cause = cause

    def __str__(self) -> str:
        return (
            f"{self.cause} Restore version {self.args[0].name} from a backup, make another version live with "
            "`bertline rollback OUT VERSION`, or train a new one with `bertline run --force`."
        )


def read_manifest(version: StoragePath) -> Manifest:
    try:
        stored = integrity.read_json(version / MANIFEST)
        # This is checked first, because a newer format may have another shape.
        if isinstance(number := stored.get("format_version"), int) and number > FORMAT_VERSION:
            raise InputError(f"{version} was written by a newer Bertline (format {number}). Upgrade.")
        return Manifest.parse(stored, version / MANIFEST)
    except DamagedFile as error:
        cause = str(error)
        if not (version / MANIFEST).exists():
            cause += " So it is not a model that Bertline pushed, or is damaged."
        raise DamagedVersion(version, cause) from None


def read_verified(version: StoragePath, files: tuple[str, ...] = ("",)) -> Manifest:
    """Returns the manifest, after checking the version's files whose names begin with one of `files`.

    Release 0.3 stored no checksums, so damage to one of its versions may show only when it is loaded.
    """
    manifest = read_manifest(version)
    for name, expected in (manifest.files or {GRAPH: None}).items():
        if name.startswith(files):
            actual = integrity.file_checksum(version / name)
            if actual is None or expected not in (None, actual):
                raise DamagedVersion(version, f"{version / name} is {'damaged' if actual else 'missing'}.")
    if not manifest.files and TRAINED_ROWS.startswith(files):
        try:
            np.load(io.BytesIO((version / TRAINED_ROWS).read_bytes()))
        except (OSError, ValueError, EOFError):
            raise DamagedVersion(version, f"{version / TRAINED_ROWS} is missing or damaged.") from None
    return manifest


def folder_numbers(serving: StoragePath) -> list[int]:
    return sorted(int(path.name) for path in list_folder(serving) if path.name.isdecimal())


def version_numbers(serving: StoragePath) -> list[int]:
    """Returns the complete versions. In a bucket, those are the ones whose saved_model.pb is uploaded."""
    numbers = folder_numbers(serving)
    if isinstance(serving, Path):
        return numbers
    return [number for number in numbers if (serving / str(number) / GRAPH).exists()]


def version_at(path: StoragePath) -> StoragePath | None:
    """Returns `path` if it is a version, the live version if it is a serving or output folder, or None."""
    if (path / GRAPH).exists() or (path.name.isdecimal() and (path / MANIFEST).exists()):
        return path
    # A serving folder may have any name, since containers mount or copy it to paths such as /models.
    holds_versions = any((path / str(number) / MANIFEST).exists() for number in folder_numbers(path))
    is_serving = (holds_versions or path.name == "serving") and not list_folder(path / "serving")
    serving = path if is_serving else path / "serving"
    live = max(version_numbers(serving), default=None)
    return None if live is None else serving / str(live)


def find_version(model: str) -> StoragePath:
    path = storage_path(model)
    if isinstance(path, Path) and not path.is_dir():
        raise InputError(f"{model} is not a folder. Give a run's --out folder, or one version inside it.")
    if not (version := version_at(path)):
        raise InputError(f"No model has been pushed to {model} yet.")
    return version
