"""Restricts the folders that contain the user's texts to their owner."""

import stat
from pathlib import Path

from common.progress import log
from common.storage import storage_path

RUN_FOLDERS = ("runs", "pipeline", "checkpoints")
TEXT_FOLDERS = (*RUN_FOLDERS, "tuning", "evaluations")


def make_private(out: str | Path, create: tuple[str, ...], restrict_others: bool = True) -> None:
    """Creates the `create` folders with mode 700, and can restrict the other text folders too."""
    root = storage_path(out)
    if not isinstance(root, Path):
        return  # a bucket has separate access rules
    for name in TEXT_FOLDERS if restrict_others else create:
        folder = root / name
        if name in create:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        if folder.is_dir() and folder.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            try:
                folder.chmod(0o700)
            except OSError as error:
                log.warning("%s holds texts, and cannot be made private: %s.", folder, error.strerror)
