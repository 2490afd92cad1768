"""Hands a data frame to the pipeline's process as a JSON Lines file, which exists only during the call."""

import contextlib
import fcntl
import hashlib
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from bertline.runtime import cache_folder


@contextlib.contextmanager
def frame_as_file(frame: Any) -> Iterator[Path]:
    """The file is named after its content, so a second run on the same frame finds that nothing is new."""
    content, folder = _json_lines(frame).encode(errors="backslashreplace"), cache_folder() / "frames"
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
    if hasattr(frame, "write_ndjson"):  # Polars
        return str(frame.write_ndjson())
    if hasattr(frame, "to_pylist"):  # Arrow
        frame = frame.to_pylist()
    elif hasattr(frame, "iloc") and hasattr(frame, "columns"):  # pandas
        return str(frame.to_json(orient="records", lines=True, double_precision=15, date_format="iso"))
    if not isinstance(frame, list) or not all(isinstance(row, dict) for row in frame):
        raise TypeError(
            f"Give data as a path, a data frame or a list of dicts, not as {type(frame).__name__}."
        )
    return "".join(json.dumps(row, default=_plain_value) + "\n" for row in frame)


def _plain_value(value: Any) -> Any:
    """Returns a NumPy value as the Python one, and anything else, such as a date, as text."""
    return value.tolist() if hasattr(value, "tolist") else str(value)
