"""Where the header is among a file's first rows, if it has one."""

from __future__ import annotations

import re
import statistics
from collections import Counter
from collections.abc import Sequence

from preprocessing.reading.names import header_evidence

type Row = Sequence[str]

_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)*\s*")
_NAME = re.compile(r"(\S{1,30}( \S{1,30}){0,2}(?<![.!?]))?")

_NEVER_A_NAME = re.compile(r"\A(\S+ \S+ .*[.!]|nan|#?n/?a|null|none|#\S+!)\Z", re.IGNORECASE | re.DOTALL)


class Body:
    """What a sample of the rows shows about each column."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.width = Counter(map(len, rows)).most_common(1)[0][0]
        # Joined files repeat their header, which must not make its names look like values.
        distinct = {tuple(cell.strip() for cell in row) for row in rows if len(row) == self.width}
        self._filled = statistics.median(sum(map(bool, row)) for row in distinct)
        self._counts = [Counter(filter(None, column)) for column in zip(*distinct, strict=True)]
        self.has_short_texts = sum(map(_all_names, distinct)) > max(3, len(distinct) / 4)
        self._numeric = [
            sum(count for cell, count in counts.items() if _NUMBER.fullmatch(cell)) > counts.total() / 2
            for counts in self._counts
        ]

    def holds(self, row: Row) -> bool:
        """Whether the row has a value that recurs in its column, or a number among numbers."""
        return len(row) == self.width and any(
            counts[cell.strip()] > 1 or (numeric and _NUMBER.fullmatch(cell))
            for cell, counts, numeric in zip(row, self._counts, self._numeric, strict=True)
        )

    def is_spanned_by(self, row: Row) -> bool:
        """Whether the row is as full as the others, unlike a title. A header may leave an index unnamed."""
        filled = sum(bool(cell.strip()) for cell in row)
        return max(min(2, self.width), self._filled - 1) <= filled <= self.width

    def is_named_by(self, row: Row) -> bool:
        """Whether the row is all short names, which says nothing where the texts are as short."""
        return _all_names(row) and not self.has_short_texts

    def differs_from(self, row: Row) -> bool:
        """Whether the row is the one exception in a column of numbers or of labels."""
        # A header may be a survey's question, but a statement or a missing value is a row with a bad label.
        if any(_NEVER_A_NAME.search(cell.strip()) for cell in row):
            return False
        return any(
            numeric or _is_exception(cell.strip(), counts)
            for cell, counts, numeric in zip(row, self._counts, self._numeric, strict=False)
            if cell.strip()
        )


def _is_exception(value: str, counts: Counter[str]) -> bool:
    folded = Counter(label.casefold() for label in counts.elements())
    return folded.total() > 10 and [label for label in folded if folded[label] == 1] == [value.casefold()]


def _all_names(row: Row) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in row)


def find_header(top: Sequence[Row], body: Body, wanted: Sequence[str], required: bool) -> int | None:
    """The header's index in `top`. With `required`, the user has said that there is one."""
    evidence = [header_evidence(row, wanted) for row in top]
    best = max(range(len(top)), key=lambda index: (evidence[index], len(top[index]) == body.width))
    if evidence[best] > 1:
        return best
    if body.width == 1:
        return 0 if evidence[0] or required else None
    # pandas numbers the columns that have no names.
    if [cell for cell in top[0] if cell] == [str(number) for number in range(sum(map(bool, top[0])))]:
        return 0

    first_data = next((index for index, row in enumerate(top) if body.holds(row)), None)
    spanning = [index for index, row in enumerate(top) if body.is_spanned_by(row)]
    above = [index for index in spanning if first_data is None or index < first_data]
    if first_data is None or body.has_short_texts:
        # Rows of data cannot be told from details of the export, so none may be passed over.
        above = above[:1]
    numbered = any(name.strip().isdecimal() for name in wanted)
    for index in sorted(above, key=lambda index: (evidence[index], index), reverse=True):
        if (
            evidence[index]
            or body.differs_from(top[index])
            or (body.is_named_by(top[index]) and not numbered)
        ):
            return index
    return next(iter(spanning), 0) if required else None
