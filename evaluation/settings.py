"""Settings for the gate."""

from __future__ import annotations

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeFloat, field_validator

from preprocessing.settings import Section

Share = Annotated[float, Field(ge=0, le=1)]
# The tasks' metrics in which more is better, and those in which less is.
Score = Literal[
    "accuracy",
    "f1",
    "positive_precision",
    "positive_recall",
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
Loss = Literal["ece", "mae", "rmse", "perplexity"]


class GateSettings(Section):
    floors: dict[Score, Share] = Field(default_factory=dict)
    ceilings: dict[Loss, NonNegativeFloat] = Field(default_factory=dict)
    positive_class: str | None = None
    class_floor: Share | None = None
    slice_floor: Share | None = None
    must_pass: str | None = None
    max_teacher_loss: Share = 0.02
    max_latency_ms: float | None = Field(None, gt=0)
    force: bool = False

    @field_validator("floors", mode="before")
    @classmethod
    def _no_floor_on_a_loss(cls, floors: Any) -> Any:
        for name in get_args(Loss):
            if isinstance(floors, dict) and name in floors:
                raise ValueError(f"a lower {name} is better, so give it a limit with ceilings.{name}")
        return floors
