"""The report of which files were read and what happened to each of their rows."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from preprocessing.datasets.parsed_file import Columns
from preprocessing.reading.rows import SkippedRow


@dataclass(frozen=True)
class FileReport:
    path: str
    role: str
    digest: str
    dialect: str
    rows: int  # including skipped rows


@dataclass(frozen=True)
class IngestionReport:
    files: Sequence[FileReport]
    columns: Columns
    split_rows: dict[str, int]
    labels: dict[str, int]
    skipped: Sequence[SkippedRow]
    notes: Sequence[str]
    distinct_training_texts: int
    training_bytes: int
    split_by: str
    # A message that describes label leakage in the texts, or None if there is none.
    giveaway: str | None

    @property
    def rows(self) -> dict[str, int]:
        return {
            "read": sum(file.rows for file in self.files),
            "skipped": len(self.skipped),
            **self.split_rows,
        }

    @property
    def digest(self) -> str:
        """A hash of the files' contents and roles. It ignores their names and modification times."""
        contents = sorted(f"{file.role} {file.digest}" for file in self.files)
        return hashlib.sha256("\n".join(contents).encode()).hexdigest()

    def to_json(self) -> dict[str, Any]:
        """Returns the part that ships with the model: names, counts and line numbers, but no texts."""
        labels = self.columns.labels
        return {
            "rows": self.rows,
            "labels": dict(self.labels),
            "columns": {
                "text": list(self.columns.text),
                "label": labels[0] if len(labels) == 1 else list(labels),
                "group": self.columns.group,
            },
            "files": [dict(vars(file)) for file in self.files],
            "digest": self.digest,
            "notes": list(self.notes),
            "distinct_training_texts": self.distinct_training_texts,
            "training_bytes": self.training_bytes,
            "split_by": self.split_by,
            "giveaway": self.giveaway,
        }
