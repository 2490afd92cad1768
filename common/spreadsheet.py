"""Writes delimited files that are safe to open in a spreadsheet."""

import csv
import json
import re
from collections.abc import Iterable
from typing import TextIO

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?")


def write_rows(file: TextIO, rows: Iterable[Iterable[object]], delimiter: str = ",") -> None:
    """Writes the rows, with an apostrophe before any text that a spreadsheet would run as a formula."""
    csv.writer(file, delimiter=delimiter).writerows([_escape(cell) for cell in row] for row in rows)


def _escape(cell: object) -> object:
    if isinstance(cell, list):
        return json.dumps(cell, ensure_ascii=False)
    if not isinstance(cell, str):
        return cell
    text = cell.replace("\0", "\ufffd")  # many programs treat NUL as the end of a string
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
