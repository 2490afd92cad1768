"""The serving folder: numbered model versions, each with a manifest. The highest version is the live one.

Nothing here imports TensorFlow.
"""

import contextlib
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from pathlib import Path

from common import integrity
from common.errors import InputError, RunFailed
from common.integrity import DamagedFile
from common.progress import log
from common.storage import StoragePath, list_folder, local_folder, storage_path
from registry.push_check import reporting_damage_to
from registry.records import FORMAT_VERSION, Decision, Manifest
from registry.version_stores import BucketVersionStore, DiskVersionStore
from registry.versions import MANIFEST, MODEL_CARD, read_manifest, read_verified, version_numbers

# The files in a run's folder.
REPORT_JSON, DETAILS, SUSPECT_LABELS = "report.json", "details.json", "suspect-labels.csv"
RUN_NAME = re.compile(r"\d{8}T\d{6}\.\d{6}Z")
# The prefix of the digest of a live version that is damaged.
DAMAGED_DIGEST_PREFIX = "damaged"


class LiveVersionChanged(RunFailed):
    """Another version went live between the evaluation and the push."""


def new_run_id() -> str:
    return datetime.now(UTC).strftime("%Y%m%dT%H%M%S.%fZ")


class ServingFolder:
    def __init__(self, out: str | Path) -> None:
        self.out = storage_path(out)
        self.path = path = self.out / "serving"
        self._store = DiskVersionStore(path) if isinstance(path, Path) else BucketVersionStore(path)
        self._decision_path = self.out / "decision.json"

    def versions(self) -> list[int]:
        return version_numbers(self.path)

    def live(self) -> int | None:
        return max(self.versions(), default=None)

    def folder(self, version: int) -> StoragePath:
        return self.path / str(version)

    def manifest(self, version: int) -> Manifest:
        return read_manifest(self.folder(version))

    def readable_manifests(self) -> Iterator[Manifest]:
        """Yields the manifests that are not damaged, the newest first."""
        for version in reversed(self.versions()):
            with contextlib.suppress(DamagedFile):
                yield self.manifest(version)

    def withdrawn(self) -> dict[str, str]:
        """Returns the rolled-back models, as `model_id` -> `material` (a hash of the rows and settings)."""
        return next((manifest.withdrawn for manifest in self.readable_manifests()), {})

    def push(
        self,
        source: StoragePath,
        manifest: Manifest,
        *,
        over: int | None,
        files: Mapping[str, bytes] | None = None,
        check: Callable[[Path], None] | None = None,
    ) -> int:
        """Adds a model with extra `files`, checks it, and returns its number. `over` must still be live."""

        def build(staged: Path, version: int) -> None:
            with local_folder(source) as model:
                shutil.copytree(model, staged, ignore=shutil.ignore_patterns(".*"))
            for name, content in (files or {}).items():
                (staged / name).parent.mkdir(parents=True, exist_ok=True)
                (staged / name).write_bytes(content)
            _write_manifest(staged, manifest.model_copy(), version)
            if check:
                check(staged)

        return self._store.add(build, lambda: self.require_live(over))

    def roll_back(self, target: int | None, check: Callable[[Path], None] | None = None) -> tuple[int, int]:
        """Pushes an earlier model again as a new version, because a server loads the highest number.

        Returns the restored version and its new number. Without `target`, it restores the newest model that
        is not live and has not been rolled back before.
        """
        versions, withdrawn, live_model_id = self.versions(), self.withdrawn(), None
        if not versions:
            raise InputError(f"{self.path} holds no versions.")
        # A damaged live model is replaced but not marked as rolled back, so its data may be used again.
        with contextlib.suppress(DamagedFile):
            live_manifest = read_verified(self.folder(versions[-1]))
            live_model_id = live_manifest.model_id
            withdrawn[live_model_id] = live_manifest.material
        if target is None:
            earlier = (old for old in versions[-2::-1] if self.manifest(old).model_id not in withdrawn)
            if (target := next(earlier, None)) is None:
                raise InputError(
                    f"There is no version to go back to in {self.path}; `bertline models` lists them."
                )
        if target not in versions:
            numbers = ", ".join(map(str, versions))
            raise InputError(f"There is no version {target}. The versions are {numbers}.")
        manifest = read_verified(self.folder(target))
        if manifest.model_id == live_model_id:
            raise InputError(f"Version {target}'s model is already live.")
        withdrawn.pop(manifest.model_id, None)
        manifest.restored_from, manifest.withdrawn = target, withdrawn
        with reporting_damage_to(self.folder(target)):
            return target, self.push(self.folder(target), manifest, over=versions[-1], check=check)

    def prune(self, keep: int) -> None:
        """Removes all but the newest `keep` versions, and the leftovers of interrupted pushes."""
        self._store.prune(max(keep, 2))

    def runs(self) -> list[StoragePath]:
        """Returns the folders of the runs, oldest first, ignoring any other files among them."""
        return [path for path in list_folder(self.out / "runs") if RUN_NAME.fullmatch(path.name)]

    def run_folder(self, run: str) -> StoragePath:
        return self.out / "runs" / run

    def decision(self) -> Decision | None:
        """Returns the last decision that a run recorded, or None."""
        if not self._decision_path.exists():
            return None
        try:
            return Decision.read(self._decision_path)
        except DamagedFile as error:
            log.warning("%s It is rebuilt from the last run's report, or else by the next run.", error)
        reports = (Decision.read_or_none(run / REPORT_JSON) for run in self.runs()[::-1])
        if decision := next(filter(None, reports), None):
            decision = Decision(**decision.to_json("seconds"))
            with contextlib.suppress(OSError):  # a read-only user still gets the decision
                self.record(decision)
        return decision

    def record(self, decision: Decision) -> None:
        integrity.write_json(self._decision_path, {"format_version": FORMAT_VERSION, **decision.to_json()})

    def require_live(self, expected: int | None) -> None:
        if self.live() != expected:
            raise LiveVersionChanged(
                f"The live version changed from {expected or 'none'} to {self.live() or 'none'} meanwhile, "
                "so nothing was pushed. Run the command again."
            )


def _write_manifest(staged: Path, manifest: Manifest, version: int) -> None:
    """Writes the manifest, with the checksums of the other files. The model card is the user's to edit."""
    checksums = integrity.folder_checksums(staged)
    manifest.files = {name: value for name, value in checksums.items() if name not in (MANIFEST, MODEL_CARD)}
    manifest.version, manifest.pushed = version, datetime.now(UTC).isoformat(timespec="seconds")
    integrity.write_json(staged / MANIFEST, manifest.to_json())
