"""One file of any supported format, as a table of strings."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.reading.delimited import read_delimited
from preprocessing.reading.files import read_bytes, unpack
from preprocessing.reading.lines import Lines
from preprocessing.reading.records import read_json, read_parquet, read_tfrecord
from preprocessing.reading.rows import Table
from preprocessing.reading.workbooks import read_workbook
from preprocessing.settings import FormatSettings

__all__ = ["Table", "read_table"]

# A task's own format: given a text file's name and lines, it returns their table, or None if it is another.
type OwnFormat = Callable[[str, Sequence[str]], Table | None]

# A long novel has some 3 million.
MAX_FIELD_CHARACTERS = 5_000_000

_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old or password-protected Office file",
    b"%PDF-": "a PDF",
    b"\x89PNG": "a picture",
    b"\xff\xd8\xff": "a picture",
    b"SQLite format 3": "a database",
    b"BZh91AY": "a bzip2 archive",
    b"\xfd7zXZ": "an xz archive",
    b"\x28\xb5\x2f\xfd": "a Zstandard archive",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the file)",
    b"<!DOCTYPE html": "a web page",
}


def read_table(
    path: str, settings: FormatSettings, wanted: Sequence[str] = (), own: OwnFormat | None = None
) -> Table:
    """Every column of a file. `wanted` are the columns that the user named, which help to find the header."""
    content = read_bytes(path)
    digest = hashlib.sha256(content).hexdigest()
    table = _parse(path, *unpack(path, content), settings, wanted, own)
    if not table.columns.num_rows:
        remedy = "Export it again, or leave it out."
        if table.skipped:
            first = table.skipped[0]
            remedy = f"Line {first.line}: {first.reason}. Correct the file, or leave it out.{table.advice}"
        raise InputError(f"{table.path} has no rows ({table.dialect}). {remedy}")
    _check_field_sizes(table)
    return replace(table, digest=digest)


def _parse(
    path: str,
    name: str,
    content: bytes,
    settings: FormatSettings,
    wanted: Sequence[str],
    own: OwnFormat | None,
) -> Table:
    name = os.path.basename(name).lower()
    for signature, kind in _OTHER_FORMATS.items():
        if content.startswith(signature):
            raise InputError(f"{path} is {kind}. Give CSV, TSV, JSON, Parquet, .xlsx or TFRecord.")
    if content.startswith(b"PK\x03\x04"):
        return read_workbook(path, content, settings, wanted)
    if name.endswith(".parquet") or content.startswith(b"PAR1\x15"):
        return read_parquet(path, content, settings.encoding)
    # Shards are named in many ways. A TFRecord opens with a length of eight bytes, whose upper half is zero.
    if re.search(r"\.tfrec\w*$", name) or (content[4:8] == bytes(4) and any(content[:4])):
        return read_tfrecord(path, content, settings.encoding)

    lines = Lines(path, content, settings.encoding)
    if own and (table := own(name, lines)):
        return table
    if name.endswith((".json", ".jsonl", ".ndjson")) or re.match(r'\[?\s*\{\s*"[^"]*"\s*:', lines[0]):
        return read_json(path, lines, one_per_line=not name.endswith(".json"))
    return read_delimited(path, lines, settings, wanted, plain_text=not name.endswith((".csv", ".tsv")))


def _check_field_sizes(table: Table) -> None:
    for name, column in zip(table.columns.column_names, table.columns.columns, strict=True):
        lengths = pc.utf8_length(column).to_numpy()
        if lengths.max() > MAX_FIELD_CHARACTERS:
            raise InputError(
                f"{table.path}, line {table.lines[lengths.argmax()]}: column {name!r} has {lengths.max():,} "
                f"characters, and the limit is {MAX_FIELD_CHARACTERS:,}. Shorten or remove that row."
            )
