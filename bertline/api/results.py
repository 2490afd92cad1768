"""What `run`, `check` and `evaluate` return. The commands print the same values with --json."""

from dataclasses import dataclass, field
from typing import Any, Literal


@dataclass(frozen=True)
class RunResult:
    status: Literal["pushed", "unchanged", "rejected"]
    reasons: list[str]
    metrics: dict[str, float]
    """The candidate's metrics on the test split. It is empty if the data gate stopped the run."""
    positive_class: str | None
    rows: dict[str, int]
    model: str | None
    """The folder of the live version. After a rejection that is the earlier model, if there is one."""
    report: str
    training: dict[str, Any] = field(repr=False)
    seconds: dict[str, float] = field(repr=False)


@dataclass(frozen=True)
class CheckResult:
    rows: dict[str, int]
    labels: dict[str, int]
    """The number of rows in each class."""
    columns: dict[str, Any]
    notes: list[str]
    label_leakage: str | None = field(metadata={"key": "giveaway"})
    """How the texts give their labels away, if they do. That would stop a run."""
    max_length: int
    truncated_share: float
    unknown_share: float
    token_lengths: dict[str, int] = field(repr=False)
    files: list[dict[str, Any]] = field(repr=False)
    skipped: list[dict[str, Any]] = field(repr=False)
    """The file, line and reason of each row that would be left out."""


@dataclass(frozen=True)
class EvaluationResult:
    model: str
    reasons: list[str]
    metrics: dict[str, float]
    positive_class: str | None
    rows: dict[str, int]
    against: dict[str, Any] | None
    """The other model's metrics and the paired comparison, if `against` was given."""
    report: str
