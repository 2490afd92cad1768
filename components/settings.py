"""Settings for the gates and the serving folder."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from preprocessing.settings import Section

Share = Annotated[float, Field(ge=0, le=1)]


class GateSettings(Section):
    floors: dict[Literal["accuracy", "macro_f1", "f1"], Share] = Field(default_factory=dict)
    class_floor: Share | None = None
    slice_floor: Share | None = None
    must_pass: str | None = None
    force: bool = False


class ServingSettings(Section):
    out: str = Field("out", min_length=1)
    keep_versions: int = Field(5, ge=2)
