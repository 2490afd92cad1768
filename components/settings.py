"""Settings for the gates and the serving folder."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from preprocessing.settings import Section

Share = Annotated[float, Field(ge=0, le=1)]
# Those of the tasks' metrics in which more is better.
Metric = Literal[
    "accuracy",
    "f1",
    "macro_f1",
    "micro_f1",
    "row_f1",
    "precision",
    "coverage",
    "recall",
    "recall_at_10",
    "mrr",
    "exact_match",
    "pearson",
    "spearman",
    "closeness",
]


class GateSettings(Section):
    floors: dict[Metric, Share] = Field(default_factory=dict)
    class_floor: Share | None = None
    slice_floor: Share | None = None
    must_pass: str | None = None
    max_teacher_loss: Share = 0.02
    max_latency_ms: float | None = Field(None, gt=0)
    force: bool = False


class ServingSettings(Section):
    out: str = Field("out", min_length=1)
    keep_versions: int = Field(5, ge=2)
