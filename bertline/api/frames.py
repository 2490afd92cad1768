"""Hands a data frame to the pipeline's process as a JSON Lines file, which exists only during the call."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertline.api.process import InputError
from bertline.api.values import plain_value
from bertline.runtime import cache_folder


@contextlib.contextmanager
def frame_as_file(frame: Any) -> Iterator[Path]:
    """Yields a temporary file named by its content's hash, so that a rerun on the frame is `unchanged`."""
    import fcntl  # Windows lacks it, and should get the launcher's message and not an import error.

    content, folder = _json_lines(frame).encode(), cache_folder() / "frames"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    lock = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(lock, fcntl.LOCK_SH)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(content)
        yield Path(file.name).replace(folder / f"frame-{hashlib.sha256(content).hexdigest()[:16]}.jsonl")
    finally:
        # Calls share these files, so the last one to finish removes them all, with any that a kill left.
        with contextlib.suppress(BlockingIOError):
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in folder.iterdir():
                path.unlink()
        os.close(lock)


def _json_lines(frame: Any) -> str:
    rows = plain_value(_rows(frame))
    # A file of one JSON object would be searched for the list that holds its rows.
    return "".join(json.dumps(row) + "\n" for row in ([rows] if len(rows) == 1 else rows))


def _rows(frame: Any) -> list[dict[Any, Any]]:
    if hasattr(frame, "to_dicts"):  # Polars
        frame = frame.to_dicts()
    elif hasattr(frame, "to_pylist"):  # Arrow
        frame = frame.to_pylist()
    elif hasattr(frame, "iloc") and hasattr(frame, "columns"):  # pandas
        if not frame.columns.is_unique:
            raise InputError("Two columns of the data frame have the same name. Rename one of them.")
        frame = frame.to_dict("records")
    if not isinstance(frame, list) or not all(isinstance(row, dict) for row in frame):
        raise InputError(f"Give a path, a data frame or a list of dicts, not a {type(frame).__name__}.")
    return frame
