"""Settings for the gate."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeFloat, field_validator

from preprocessing.settings import SettingsSection

Proportion = Annotated[float, Field(ge=0, le=1)]
# The metrics for which higher is better. They take a floor.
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
# The metrics for which lower is better. They take a ceiling.
Loss = Literal["ece", "mae", "rmse", "perplexity"]


class GateSettings(SettingsSection):
    floors: dict[Score, Proportion] = Field(default_factory=dict)
    ceilings: dict[Loss, NonNegativeFloat] = Field(default_factory=dict)
    positive_class: str | None = None
    class_floor: Proportion | None = None
    slice_floor: Proportion | None = None
    must_pass: str | None = None
    max_teacher_loss: Proportion = 0.02
    max_latency_ms: float | None = Field(None, gt=0)
    force: bool = False

    @field_validator("floors", mode="before")
    @classmethod
    def _reject_floors_on_losses(cls, floors: Any) -> Any:
        for name in get_args(Loss):
            if isinstance(floors, dict) and name in floors:
                raise ValueError(f"a lower {name} is better, so give it a limit with ceilings.{name}")
        return floors
