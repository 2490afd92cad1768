"""Parses a five-field cron expression, and translates it for systemd, KFP and Vertex."""

from __future__ import annotations

import re
from dataclasses import dataclass

from common.errors import InputError

_DAYS = ("sun", "mon", "tue", "wed", "thu", "fri", "sat")
_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# Each field's name, its lowest and highest value, and the names of its values in ascending order.
_FIELDS = (
    ("minute", 0, 59, ()),
    ("hour", 0, 23, ()),
    ("day of the month", 1, 31, ()),
    ("month", 1, 12, _MONTHS),
    ("day of the week", 0, 7, _DAYS),
)
_PART = re.compile(r"(?:\*|(?P<first>\w+)-(?P<last>\w+))(?:/(?P<step>[1-9]\d*))?|(?P<only>\w+)", re.ASCII)


@dataclass(frozen=True)
class Cron:
    fields: tuple[str, ...]
    values: tuple[list[int], ...]

    @classmethod
    def parse(cls, text: str) -> Cron:
        fields = tuple(text.lower().split())
        if len(fields) != len(_FIELDS):
            raise InputError(f"--cron {text!r}: give five fields, as in '0 3 * * 1' for Mondays at 03:00.")
        return cls(
            fields,
            tuple(_expand_field(field, *limits) for field, limits in zip(fields, _FIELDS, strict=True)),
        )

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
        names = [_DAYS[number].title() for number in sorted({value % 7 for value in self.values[4]})]
        weekdays, time = "" if len(names) == 7 else ",".join(names) + " ", f"{hour}:{minute}:00"
        if self.fields[2].startswith("*") or self.fields[4].startswith("*"):
            return [f"{weekdays}*-{month}-{day} {time}"]
        # Given a day of the month and a weekday, cron fires when either matches. One systemd expression would
        # require both.
        return [f"*-{month}-{day} {time}", f"{weekdays}*-{month}-* {time}"]


def _expand_field(field: str, name: str, lowest: int, highest: int, names: tuple[str, ...]) -> list[int]:
    def number(word: str) -> int:
        return lowest + names.index(word) if word in names else int(word) if word.isdigit() else -1

    values: set[int] = set()
    for part in field.split(","):
        match = _PART.fullmatch(part)
        first = number(match["only"] or match["first"] or str(lowest)) if match else -1
        last = number(match["only"] or match["last"] or str(highest)) if match else -1
        if not match or not lowest <= first <= last <= highest:
            raise InputError(f"--cron: {part!r} is not a {name}; the range is {lowest} to {highest}.")
        values.update(range(first, last + 1, int(match["step"] or 1)))
    return sorted(values)
