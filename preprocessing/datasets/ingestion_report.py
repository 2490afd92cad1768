"""What became of every row that was read."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from preprocessing.datasets.parsed_file import Columns
from preprocessing.reading.rows import Skipped


@dataclass(frozen=True)
class FileReport:
    path: str
    role: str
    digest: str
    dialect: str
    # Skipped rows included.
    rows: int


@dataclass(frozen=True)
class IngestionReport:
    files: Sequence[FileReport]
    columns: Columns
    split_rows: dict[str, int]
    labels: dict[str, int]
    skipped: Sequence[Skipped]
    notes: Sequence[str]
    distinct_training_texts: int
    training_bytes: int
    split_by: str
    # Says how the texts give their labels away, if they do.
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
        """Changes with the files' bytes and roles, and not with their names or times."""
        contents = sorted(f"{file.role} {file.digest}" for file in self.files)
        return hashlib.sha256("\n".join(contents).encode()).hexdigest()

    def to_json(self) -> dict[str, Any]:
        """This ships with the model, so it holds names, counts and line numbers, and none of the texts."""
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
