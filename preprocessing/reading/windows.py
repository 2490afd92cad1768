"""The latest few of a folder's dated or numbered subfolders."""

from __future__ import annotations

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from common.errors import InputError
from preprocessing.reading.files import modified_time, read_bytes
from preprocessing.reading.rows import listed

_NUMBER = re.compile(r"\d+")
# A year after a smaller number, as in 28-12-2026, a date with no full year, or eight digits that are not
# year, month and day.
_YEAR_NOT_FIRST = re.compile(
    r"^\D*\d{1,2}\D.*(?<!\d)(19|20)\d\d(?!\d)|^\D*(?!(19|20)\d\d(0[1-9]|1[0-2]))\d{4}(19|20)\d\d(?!\d)"
    r"|^\D*\d{1,2}\D\d{1,2}\D\d{1,2}(?!\d)"
)
_NAMED_NEW = re.compile(
    r"(?<![a-z])(latest|newest|new|current|recent|today|incoming|this.week)(?![a-z])", re.I
)
_NAMED_OLD = re.compile(r"(?<![a-z])(archived?|archives|old|older|backups?)(?![a-z])", re.I)
# Files that were copied or checked out together differ in time by chance.
_SAME_TIME_SECONDS = 600
_WEEKS, _MONTHS = 53, 12

type Spans = Mapping[str, list[str]]


def latest_spans(folder: str, paths: Sequence[str], window: int) -> tuple[list[str], list[str]]:
    """Returns those of `paths` that lie in the latest `window` spans, and notes on what is left out.

    A span is named by the leading subfolders that hold a number: `week-9`, `2026-12-28` or `2026/12/28`. A
    subfolder with no file yet is not a span.
    """
    spans: dict[str, list[str]] = defaultdict(list)
    others: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        parts = os.path.relpath(path, os.path.expanduser(folder)).split("/")
        span = "/".join(itertools.takewhile(_NUMBER.search, parts[:-1]))
        (spans[span] if span else others[parts[0]]).append(path)
    ordered = _in_order(folder, spans)
    earlier, latest = ordered[:-window], ordered[-window:]
    chosen = [path for span in latest for path in spans[span]]
    notes = []
    if earlier:
        _check_numbers_do_not_restart(folder, spans, ordered, chosen)
        notes.append(f"--window reads {listed(latest[::-1])}, and leaves out {listed(earlier[::-1])}.")
    if others:
        _check_no_newer_files(folder, others, chosen)
        notes.append(f"--window leaves out {listed(list(others))}, since it reads only numbered subfolders.")
    return chosen, notes


def _in_order(folder: str, spans: Spans) -> list[str]:
    if not spans:
        raise InputError(
            f"--window needs --data to be a folder with dated or numbered subfolders, such as 2026-12-28 or "
            f"week-9, and {folder} has none with a file in it."
        )
    shapes = {re.sub(r"[-_ .]", "", _NUMBER.sub("#", span)).casefold(): span for span in spans}
    if len(shapes) > 1:
        first, second, *_ = shapes.values()
        raise InputError(
            f"--window cannot tell which of {first!r} and {second!r} in {folder} is later. Name all the "
            "subfolders one way, and put a correction in the folder that it corrects."
        )
    if unclear := next(filter(_YEAR_NOT_FIRST.search, spans), None):
        raise InputError(
            f"--window cannot order {unclear!r} in {folder}. Put the full year first, as in 2026-12-28."
        )
    return sorted(spans, key=_numbers)


def _numbers(span: str) -> list[int]:
    return [int(number) for number in _NUMBER.findall(span)]


def _check_numbers_do_not_restart(folder: str, spans: Spans, ordered: list[str], chosen: list[str]) -> None:
    """Stops at week-1 after week-52. Either the gap in the numbers shows it, or else the files' times."""
    numbers = [_numbers(span)[0] for span in ordered]
    if not _MONTHS <= numbers[-1] <= _WEEKS:
        return
    period = _MONTHS if numbers[-1] == _MONTHS else _WEEKS
    widest_gap = max(later - earlier for earlier, later in itertools.pairwise(numbers))
    if widest_gap > 2 * (numbers[0] + period - numbers[-1]) or _is_newer(spans[ordered[0]], chosen):
        raise InputError(
            f"--window would leave out {ordered[0]!r} in {folder}, which seems to be newer than "
            f"{ordered[-1]!r}. Put the year first in the subfolders' names, as in 2027-W01. If it is old "
            "data, move it to a subfolder called archive."
        )


def _check_no_newer_files(folder: str, others: Spans, chosen: list[str]) -> None:
    for name, paths in others.items():
        if _NAMED_OLD.search(name) or not (_NAMED_NEW.search(name) or _is_newer(paths, chosen)):
            continue
        # `latest` is often a link to the last week's folder, or a copy of it.
        if not all(
            any(content == read_bytes(path) for path in chosen[::-1]) for content in map(read_bytes, paths)
        ):
            raise InputError(
                f"--window would leave out {name!r} in {folder}, which seems to hold newer data than the "
                "numbered subfolders. Move it to a dated or numbered subfolder. If it is not to be read, "
                "move it out of the folder or to a subfolder called archive."
            )


def _is_newer(paths: Sequence[str], others: Sequence[str]) -> bool:
    return max(map(modified_time, paths)) > max(map(modified_time, others)) + _SAME_TIME_SECONDS
