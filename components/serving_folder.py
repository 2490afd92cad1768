"""The serving folder: numbered versions, each with its manifest. The highest is live.

Nothing here imports TensorFlow.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

from components.shelves import BucketShelf, DiskShelf
from models.versions import FORMAT_VERSION, MANIFEST, Manifest, read_manifest
from preprocessing.errors import InputError, RunFailed
from preprocessing.places import Place, on_disk, place, replacing

# Hashes of the rows that a version learnt from, on which it must never be scored.
TRAINED_ROWS = "assets.extra/trained_rows.npy"
# The numbers of the rows whose labels are disputed, and the labels suggested for them.
SUSPECTS = "assets.extra/suspects.json"
MODEL_CARD = "MODEL_CARD.md"
# In a run's folder.
DETAILS, SUSPECT_LABELS = "details.json", "suspect-labels.csv"


class LiveVersionChanged(RunFailed):
    """Another version went live between the evaluation and the push."""


def write_atomically(path: Place, value: Any) -> None:
    with replacing(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


class ServingFolder:
    def __init__(self, out: str | Path) -> None:
        self.out = place(out)
        self.path = self.out / "serving"
        self._shelf = DiskShelf(self.path) if isinstance(self.path, Path) else BucketShelf(self.path)
        self._decision = self.out / "decision.json"

    def versions(self) -> list[int]:
        return self._shelf.versions()

    def live(self) -> int | None:
        return max(self.versions(), default=None)

    def folder(self, version: int) -> Place:
        return self.path / str(version)

    def manifest(self, version: int) -> Manifest:
        return read_manifest(self.folder(version))

    def push(
        self,
        source: Place,
        manifest: Manifest,
        *,
        over: int | None,
        card: str | None = None,
        check: Callable[[Path], None] | None = None,
    ) -> int:
        """Copies a model in, checks the copy, and makes it live, provided that `over` still is."""

        def build(staged: Path, version: int) -> None:
            with on_disk(source) as model:
                shutil.copytree(model, staged, ignore=shutil.ignore_patterns(".*"))
            pushed = datetime.now(timezone.utc).isoformat(timespec="seconds")
            write_atomically(staged / MANIFEST, manifest | {"version": version, "pushed": pushed})
            if card:
                (staged / MODEL_CARD).write_text(card, "utf-8")
            if check:
                check(staged)

        return self._shelf.add(build, lambda: self.require_live(over))

    def roll_back(self, target: int | None) -> tuple[int, int]:
        """Pushes an earlier version's model again, since a server follows the highest number.

        Returns the version restored and its new number. The default is the newest model that is neither
        live nor was rolled back before.
        """
        live = self.live()
        if live is None:
            raise InputError(f"{self.path} holds no versions.")
        current = self.manifest(live)
        withdrawn = current["withdrawn"] | {current["model_id"]: current["material"]}
        if target is None:
            earlier = [
                number for number in self.versions() if self.manifest(number)["model_id"] not in withdrawn
            ]
            if not earlier:
                raise InputError(
                    f"There is no version to go back to in {self.path}; `bertline models` lists them."
                )
            target = earlier[-1]
        if target not in self.versions():
            raise InputError(
                f"There is no version {target}. The versions are {', '.join(map(str, self.versions()))}."
            )
        manifest = self.manifest(target)
        if manifest["model_id"] == current["model_id"]:
            raise InputError(f"Version {target}'s model is the live one already.")
        withdrawn.pop(manifest["model_id"], None)
        manifest |= {"restored_from": target, "withdrawn": withdrawn}
        return target, self.push(self.folder(target), manifest, over=live)

    def prune(self, keep: int) -> None:
        """Removes all but the newest versions, and whatever a killed push left."""
        self._shelf.prune(max(keep, 2))

    def run_folder(self, run: str) -> Place:
        return self.out / "runs" / run

    def decision(self) -> dict[str, Any] | None:
        """The outcome of the last run that reached one."""
        return json.loads(self._decision.read_bytes()) if self._decision.exists() else None

    def record(self, decision: dict[str, Any]) -> None:
        write_atomically(self._decision, {"format_version": FORMAT_VERSION, **decision})

    def require_live(self, expected: int | None) -> None:
        if self.live() != expected:
            raise LiveVersionChanged(
                f"The live version changed from {expected or 'none'} to {self.live() or 'none'} meanwhile, "
                "so nothing was pushed. Run the command again."
            )
