"""The latest few of a folder's dated or numbered subfolders."""

from __future__ import annotations

import itertools
import os
import re
from collections import defaultdict
from collections.abc import Sequence

from preprocessing.errors import InputError

_NUMBER = re.compile(r"\d+")
# A year after a smaller number, as in 28-12-2026, a date with no full year, or eight digits that are not
# year, month and day.
_YEAR_NOT_FIRST = re.compile(
    r"^\D*\d{1,2}\D.*(?<!\d)(19|20)\d\d(?!\d)|^\D*(?!(19|20)\d\d(0[1-9]|1[0-2]))\d{4}(19|20)\d\d(?!\d)"
    r"|^\D*\d{1,2}\D\d{1,2}\D\d{1,2}(?!\d)"
)


def latest_spans(folder: str, paths: Sequence[str], window: int) -> list[str]:
    """Those of `paths` that lie in the latest `window` spans. A subfolder with no file yet is not a span.

    A span is named by the leading subfolders that hold a number: `week-9`, `2026-12-28` or `2026/12/28`.
    """
    spans: dict[str, list[str]] = defaultdict(list)
    for path in paths:
        parents = os.path.relpath(path, os.path.expanduser(folder)).split("/")[:-1]
        if span := "/".join(itertools.takewhile(_NUMBER.search, parents)):
            spans[span].append(path)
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
    latest = sorted(spans, key=lambda span: [int(number) for number in _NUMBER.findall(span)])[-window:]
    return [path for span in latest for path in spans[span]]
