"""Parses a five-field cron expression, and translates it for systemd, KFP and Vertex."""

import contextlib
import re
from dataclasses import dataclass
from typing import Self, cast

from cronsim import CronSimError
from cronsim.cronsim import Field

from common.errors import InputError

_DAYS = ("Sun", "Mon", "Tue", "Wed", "Thu", "Fri", "Sat")
_FIELD_NAMES = {
    Field.MINUTE: "a minute",
    Field.HOUR: "an hour",
    Field.DAY: "a day of the month",
    Field.MONTH: "a month",
    Field.DOW: "a day of the week",
}
# cronsim also reads extensions such as `L`, `5#2` and `5/10`, which not every scheduler understands.
_STANDARD_SYNTAX = re.compile(r"(\*|\w+-\w+)(/[1-9]\d*)?|\d+|[a-z]{3}", re.ASCII)


@dataclass(frozen=True)
class Cron:
    fields: tuple[str, ...]
    values: tuple[list[int], ...]

    @classmethod
    def parse(cls, text: str) -> Self:
        fields = tuple(text.lower().split())
        if len(fields) != len(_FIELD_NAMES):
            raise InputError(f"--cron {text!r}: give five fields, as in '0 3 * * 1' for Mondays at 03:00.")
        return cls(fields, tuple(map(_expand_field, fields, _FIELD_NAMES)))

    def __str__(self) -> str:
        return " ".join(self.fields)

    def numeric_expression(self) -> str:
        """Returns the same schedule with numbers in place of names, and Sunday as 0 because KFP rejects 7."""
        values = (*self.values[:4], sorted({value % 7 for value in self.values[4]}))
        return " ".join(
            field if field.startswith("*") and "," not in field else ",".join(map(str, numbers))
            for field, numbers in zip(self.fields, values, strict=True)
        )

    def systemd_calendars(self) -> list[str]:
        """Returns the same schedule as systemd OnCalendar expressions."""
        minute, hour, day, month, _ = (
            "*" if field == "*" else ",".join(f"{value:02}" for value in values)
            for field, values in zip(self.fields, self.values, strict=True)
        )
        names = [_DAYS[number] for number in sorted({value % 7 for value in self.values[4]})]
        weekdays, time = "" if len(names) == 7 else ",".join(names) + " ", f"{hour}:{minute}:00"
        if self.fields[2].startswith("*") or self.fields[4].startswith("*"):
            return [f"{weekdays}*-{month}-{day} {time}"]
        # Given a day of the month and a weekday, cron fires when either matches. One systemd expression would
        # require both.
        return [f"*-{month}-{day} {time}", f"{weekdays}*-{month}-* {time}"]


def _expand_field(text: str, field: Field) -> list[int]:
    """Returns one field's values. `CronSim`, which parses whole expressions, refuses some that cron takes."""
    with contextlib.suppress(CronSimError):
        if all(map(_STANDARD_SYNTAX.fullmatch, text.split(","))):
            return sorted(cast(set[int], field.parse(text.upper())))
    lowest, *_, highest = _expand_field("*", field)
    raise InputError(f"--cron: {text!r} is not {_FIELD_NAMES[field]}; the range is {lowest} to {highest}.")
