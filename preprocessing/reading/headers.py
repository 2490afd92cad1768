"""Finds the header row among a file's first rows, if there is one."""

import re
import statistics
from collections import Counter
from collections.abc import Sequence

from preprocessing.reading.names import header_evidence

type Row = Sequence[str]

_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)*\s*")
# Empty, or up to three short words that do not end like a sentence.
_NAME = re.compile(r"(\S{1,30}( \S{1,30}){0,2}(?<![.!?]))?")
_NEVER_A_NAME = re.compile(r"\A(\S+ \S+ .*[.!]|nan|#?n/?a|null|none|#\S+!)\Z", re.IGNORECASE | re.DOTALL)


class RowSample:
    """Statistics of each column in a sample of the rows, against which a possible header is compared."""

    def __init__(self, rows: Sequence[Row]) -> None:
        self.width = statistics.mode(map(len, rows))
        # Concatenated files repeat their header. Dropping duplicates keeps it from looking like data.
        distinct = {tuple(cell.strip() for cell in row) for row in rows if len(row) == self.width}
        self._median_filled = statistics.median(sum(map(bool, row)) for row in distinct)
        self._value_counts = [Counter(filter(None, column)) for column in zip(*distinct, strict=True)]
        self.has_short_texts = sum(map(_all_names, distinct)) > max(3, len(distinct) / 4)
        self._is_numeric = [
            sum(count for cell, count in counts.items() if _NUMBER.fullmatch(cell)) > counts.total() / 2
            for counts in self._value_counts
        ]

    def looks_like_data(self, row: Row) -> bool:
        """Returns whether the row has a value that recurs in its column, or a number in a numeric column."""
        return len(row) == self.width and any(
            counts[cell.strip()] > 1 or (numeric and _NUMBER.fullmatch(cell))
            for cell, counts, numeric in zip(row, self._value_counts, self._is_numeric, strict=True)
        )

    def is_full(self, row: Row) -> bool:
        """Returns whether the row is as full as the data, unlike a title. An index may be left unnamed."""
        filled = sum(bool(cell.strip()) for cell in row)
        return max(min(2, self.width), self._median_filled - 1) <= filled <= self.width

    def is_outlier(self, row: Row) -> bool:
        """Returns whether a cell is the only exception in a column of numbers or of labels."""
        # A header can be a survey question, but a statement or a value like N/A belongs to a data row.
        if any(_NEVER_A_NAME.search(cell.strip()) for cell in row):
            return False
        return any(
            numeric or _is_only_singleton(cell.strip(), counts)
            for cell, counts, numeric in zip(row, self._value_counts, self._is_numeric, strict=False)
            if cell.strip()
        )


def _is_only_singleton(value: str, counts: Counter[str]) -> bool:
    folded = Counter(label.casefold() for label in counts.elements())
    return folded.total() > 10 and [label for label in folded if folded[label] == 1] == [value.casefold()]


def _all_names(row: Row) -> bool:
    return all(_NAME.fullmatch(cell.strip()) for cell in row)


def find_header(
    rows: Sequence[Row], sample: RowSample, requested: Sequence[str], required: bool
) -> int | None:
    """Returns the header's index among the top `rows`, or None. With `required`, there must be one."""
    evidence = [header_evidence(row, requested) for row in rows]
    best = max(range(len(rows)), key=lambda index: (evidence[index], len(rows[index]) == sample.width))
    if evidence[best] > 1:
        return best
    if sample.width == 1:
        return 0 if evidence[0] or required else None
    # pandas writes 0, 1, 2, ... as the header of unnamed columns.
    if [cell for cell in rows[0] if cell] == [str(number) for number in range(sum(map(bool, rows[0])))]:
        return 0

    first_data = next((index for index, row in enumerate(rows) if sample.looks_like_data(row)), None)
    full_rows = [index for index, row in enumerate(rows) if sample.is_full(row)]
    candidates = [index for index in full_rows if first_data is None or index < first_data]
    if first_data is None or sample.has_short_texts:
        # Data rows cannot be told from a preamble here, so only the first full row may be the header.
        candidates = candidates[:1]
    chosen_by_number = any(name.strip().isdecimal() for name in requested)
    # A row of short names suggests a header, unless many data rows are as short.
    trust_names = not (sample.has_short_texts or chosen_by_number)
    for index in sorted(candidates, key=lambda index: (evidence[index], index), reverse=True):
        if evidence[index] or sample.is_outlier(rows[index]) or (trust_names and _all_names(rows[index])):
            return index
    return next(iter(full_rows), 0) if required else None
