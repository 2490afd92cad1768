"""Settings for the gate."""

from typing import Annotated, Any, Literal, get_args

from pydantic import Field, NonNegativeFloat, field_validator

from models.metric_specs import METRIC_SPECS
from preprocessing.settings import SettingsSection

Proportion = Annotated[float, Field(ge=0, le=1)]
_SPECS = {name: spec for specs in METRIC_SPECS.values() for name, spec in specs.items()}
_Score: Any = Literal[*(name for name, spec in _SPECS.items() if spec.higher_is_better)]
_Loss: Any = Literal[*(name for name, spec in _SPECS.items() if not spec.higher_is_better)]


class GateSettings(SettingsSection):
    floors: dict[_Score, Proportion] = Field(default_factory=dict)
    ceilings: dict[_Loss, NonNegativeFloat] = Field(default_factory=dict)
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
        for name in get_args(_Loss):
            if isinstance(floors, dict) and name in floors:
                raise ValueError(f"a lower {name} is better, so give it a limit with ceilings.{name}")
        return floors
