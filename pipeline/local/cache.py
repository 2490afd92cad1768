"""Verifies TFX's local cache with checksums. TFX itself trusts any artifact whose folder exists."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path

from common import integrity
from common.progress import log
from common.storage import remove

_ARTIFACT = re.compile(r"\d+(\.old)?")
_CHECKSUMS = "checksums.json"
# No step reads these logs, and they contain none of the user's texts.
TENSORBOARD_LOGS = "trainer/model_run"


class ArtifactCache:
    def __init__(self, out: Path) -> None:
        self._root, self._database = out / "pipeline", out / "metadata.sqlite"
        self._checksums = integrity.read_json_or_none(self._root / _CHECKSUMS) or {}

    def artifacts(self, steps: Iterable[str]) -> list[Path]:
        """Returns the artifact folders, STEP/OUTPUT/NUMBER. Other files under the root are left alone."""
        found = (path for step in steps for path in (self._root / step).glob("[!.]*/*"))
        return [path for path in found if _ARTIFACT.fullmatch(path.name) and path.is_dir()]

    def name(self, artifact: Path) -> str:
        """Returns STEP/OUTPUT/NUMBER, which stays the same when the output folder is moved."""
        return "/".join(artifact.parts[-3:])

    def record(self, artifacts: Iterable[Path]) -> None:
        """Stores the checksums of a step's outputs."""
        kept = {name: files for name, files in self._checksums.items() if (self._root / name).exists()}
        self._checksums = kept | {self.name(path): integrity.folder_checksums(path) for path in artifacts}
        integrity.write_json(self._root / _CHECKSUMS, self._checksums)

    def remove_damaged(self, steps: Iterable[str]) -> None:
        """Removes artifacts whose checksums have changed, so that their steps run again."""
        database = self._database
        if database.exists() and not integrity.is_intact_database(database):
            backup = database.replace(f"{database}.damaged").name
            log.warning("%s is damaged. It was renamed to %s, and a new one is started.", database, backup)
        for path in self.artifacts(steps):
            recorded = self._checksums.get(self.name(path))
            if recorded is None and self.name(path).startswith(TENSORBOARD_LOGS):
                continue
            if recorded != integrity.folder_checksums(path):
                if recorded is not None:
                    log.warning("%s is damaged, so its step runs again.", path)
                self.remove(path)

    def remove(self, artifact: Path) -> None:
        # The folder is renamed first, so that TFX never reuses a half-deleted one.
        shutil.rmtree(artifact if artifact.suffix else artifact.rename(artifact.with_suffix(".old")))

    def remove_temporary_files(self, steps: Iterable[str]) -> None:
        for folder in (self._root / step / ".system" for step in steps):
            if folder.exists():
                remove(folder)
