"""Delimited files that are safe to open in a spreadsheet."""

from __future__ import annotations

import csv
import json
import re
from collections.abc import Iterable
from typing import TextIO

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def write_rows(file: TextIO, rows: Iterable[Iterable[object]], separator: str = ",") -> None:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    csv.writer(file, delimiter=separator).writerows([_as_text(cell) for cell in row] for row in rows)


def _as_text(cell: object) -> object:
    if isinstance(cell, str):
        cell = cell.replace("\0", "\ufffd")  # many programs take NUL for the end of a text
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False)
    return (
        f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell
    )
