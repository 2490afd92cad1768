"""Settings for reading, splitting and tokenizing data."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


# A YAML file may give one value where several are allowed.
OneOrMore = BeforeValidator(_as_list)


class Section(BaseModel):
    """The settings that one step reads."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, allow_inf_nan=False)


class FormatSettings(Section):
    """How a file is written. Whatever is left unset is worked out for each file."""

    separator: str | None = None
    quoting: Literal["double", "single", "none"] | None = None
    header: bool | None = None
    encoding: str | None = None


class DataSettings(FormatSettings):
    data: str | None = None
    validation_data: str | None = None
    test_data: str | None = None
    text: Annotated[tuple[str, ...], OneOrMore, Field(max_length=2)] = ()
    label: Annotated[tuple[str, ...], OneOrMore] = ()
    group: str | None = None
