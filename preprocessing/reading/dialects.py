"""Which separator and quoting a delimited file uses, and its records under them.

The parsing is the csv module's. The choice is ours, because general sniffers go wrong on prose: they take a
text's commas for separators, and after one stray quote or ragged row they drop every line above it.
"""

from __future__ import annotations

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

from preprocessing.reading.files import MAX_BYTES
from preprocessing.reading.names import header_evidence
from preprocessing.settings import SEPARATOR_NAMES, FormatSettings, Quoting

_SAMPLE_LINES, _SAMPLE_CHARACTERS = 1000, 2**22
# How far down a header may lie.
TOP_ROWS = 30

# No line holds it (see `Lines`), so with this separator a line is one field.
_NO_SEPARATOR = "\0"

_QUOTING: dict[Quoting, dict[str, Any]] = {
    "double": {},
    "single": {"quotechar": "'"},
    "backslash": {"escapechar": "\\"},
    "none": {"quoting": csv.QUOTE_NONE},
}
_QUOTED_FIELD = {
    "double": r'"[^"]*(?:""[^"]*)*"',
    "single": r"'[^']*(?:''[^']*)*'",
    "backslash": r'"[^"\\]*(?:\\.[^"\\]*)*"',
}


class Record(NamedTuple):
    fields: list[str]
    first_line: int
    last_line: int
    stray_quote: bool = False


@dataclass(frozen=True)
class Dialect:
    separator: str
    quoting: Quoting = "double"
    space_after_separator: bool = False

    def __str__(self) -> str:
        names = {character: name for name, character in SEPARATOR_NAMES.items()}
        layout = f"{names.get(self.separator, repr(self.separator))}-separated"
        quotes = {"none": "no quoting", "backslash": "double quotes with backslash escapes"}
        return ", ".join(
            [
                "one column" if self.separator == _NO_SEPARATOR else layout,
                quotes.get(self.quoting, f"{self.quoting} quotes"),
            ]
        )

    def records(self, lines: Sequence[str]) -> Iterator[Record]:
        """The records that are not blank. Where quoting breaks, that line alone is taken literally."""
        # An open quote may run to the end of the file. The limit on a field is checked afterwards.
        csv.field_size_limit(MAX_BYTES)
        done = broken_at = 0
        while done < len(lines):
            start = done
            # A quote left open above the last break would only run into it again, in quadratic time.
            stop = start + 1 if start + 1 < broken_at else len(lines)
            reader = csv.reader(
                (lines[index] + "\n" for index in range(start, stop)),
                delimiter=self.separator,
                skipinitialspace=self.space_after_separator,
                strict=True,
                **_QUOTING[self.quoting],
            )
            try:
                for fields in reader:
                    first, done = done + 1, start + reader.line_num
                    if "".join(fields).strip():
                        yield Record(fields, first, done)
            except csv.Error:
                done, broken_at = done + 1, max(broken_at, start + reader.line_num)
                yield Record(self.split_literally(lines[done - 1]), done, done, stray_quote=True)

    def split_literally(self, line: str) -> list[str]:
        return [re.sub(r'^"([^"]*)"$', r"\1", field) for field in line.split(self.separator)]


def choose_dialect(
    lines: Sequence[str], settings: FormatSettings, wanted: Sequence[str], plain_text: bool
) -> Dialect:
    """`plain_text` says that the file's name does not promise a table."""
    sample = _sample(lines)
    separator = settings.separator or _choose_separator(sample, settings, wanted, plain_text)
    if separator == _NO_SEPARATOR:
        return Dialect(separator, settings.quoting or ("none" if plain_text else "double"))
    filled = [line for line in sample if line.strip()]
    spaced = sum(f"{separator} " in line for line in filled) > len(filled) / 2
    return Dialect(separator, settings.quoting or _choose_quoting(lines, separator), spaced)


def _sample(lines: Iterable[str]) -> list[str]:
    """Returns the first lines, and fewer of them if they are long."""
    sample, characters = [], 0
    for line in islice(lines, _SAMPLE_LINES):
        sample.append(line)
        characters += len(line)
        if characters > _SAMPLE_CHARACTERS and len(sample) >= TOP_ROWS:
            break
    return sample


def _choose_separator(
    sample: Sequence[str], settings: FormatSettings, wanted: Sequence[str], plain_text: bool
) -> str:
    """The one that shows a header, or else the one that gives most rows the same number of fields."""
    scores: dict[str, tuple[int, float]] = {}
    for separator in SEPARATOR_NAMES.values():
        dialect = Dialect(separator, settings.quoting or "double")
        rows = [record.fields for record in dialect.records(sample)]
        split = [row for row in rows if len(row) > 1]
        if not split:
            continue
        evidence = max(header_evidence(row, wanted) for row in split[:TOP_ROWS])
        # One usual name may be a word of a text, as in "nice, review", so the other rows must agree.
        if evidence < 2:
            evidence = 0
            named = header_evidence(rows[0], wanted) > 0
            if len(split) < 0.7 * len(rows):
                continue
            promised = separator == "\t" or (named and len(rows[0]) > 1)
            if not promised and _is_punctuation(split, expect_prose=plain_text or named):
                continue
        scores[separator] = (evidence, _usual_width(split)[1] / len(rows))
    # On a tie the first wins, which is the one least likely to occur in a text.
    return max(scores, key=scores.__getitem__, default=_NO_SEPARATOR)


def _is_punctuation(rows: Sequence[list[str]], expect_prose: bool) -> bool:
    """In a sentence a space follows the mark, and nothing that it sets off repeats as a label does."""
    spaced = sum(all(field.startswith(" ") for field in row[1:]) for row in rows) > len(rows) / 2
    repeating = any(len(set(column)) <= len(rows) / 2 for column in zip(*rows, strict=False))
    return (spaced or not repeating) if expect_prose else (spaced and not repeating)


def _usual_width(rows: Sequence[list[str]]) -> tuple[int, int]:
    return Counter(map(len, rows)).most_common(1)[0] if rows else (1, 0)


def _choose_quoting(lines: Sequence[str], separator: str) -> Quoting:
    def fields(quoting: str) -> re.Pattern[str]:
        mark = re.escape(separator)
        return re.compile(rf"(?:^|(?<={mark})) ?{_QUOTED_FIELD[quoting]}(?={mark}|$)")

    def loose(quoting: str) -> int:
        pattern = fields(quoting)
        return sum('"' in pattern.sub("", line) for line in quoted)

    sample = [line for line in _sample(lines) if line.strip()]
    quoted = _sample(line for line in lines if '"' in line)
    width, _ = _usual_width([record.fields for record in Dialect(separator).records(sample)])

    if not any(field.startswith('"') for line in quoted for field in line.split(separator)):
        # Apostrophes are common, so they count as quotes only if most lines have them or some need them.
        wrapped = list(filter(fields("single").search, sample))
        needed = [line for line in wrapped if separator in "".join(fields("single").findall(line))]
        if len(wrapped) > len(sample) / 2 or any(line.count(separator) >= width for line in needed):
            return "single"

    loose_lines = loose("double")
    if any('\\"' in line for line in quoted) and loose("backslash") < loose_lines:
        return "backslash"
    if separator in "\t|":
        # Texts rarely hold these separators, so many writers quote nothing. One that quotes leaves no loose
        # quote, except where a text goes on in the next line, and then one of the two lines is short.
        short_lines = sum(line.count(separator) + 1 < width for line in quoted)
        if loose_lines >= len(quoted) / 2 and short_lines < loose_lines / 20:
            return "none"
    return "double"
