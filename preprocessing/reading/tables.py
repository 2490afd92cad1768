"""Detects a file's format and reads it as a table of strings."""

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

# Reads a task-specific format, such as CoNLL, from a file's name and lines. Returns None for other formats.
type TaskParser = Callable[[str, Sequence[str]], Table | None]

# For scale, a long novel has about 3 million characters.
MAX_FIELD_CHARACTERS = 5_000_000

_UNSUPPORTED_FORMATS = {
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
    path: str, settings: FormatSettings, requested: Sequence[str] = (), parser: TaskParser | None = None
) -> Table:
    """Returns all columns of a file. `requested`, the columns that the user named, help find the header."""
    content = read_bytes(path)
    digest = hashlib.sha256(content).hexdigest()
    table = _parse(path, content, settings, requested, parser)
    if not table.columns.num_rows:
        remedy = "Export it again, or leave it out."
        if table.skipped:
            first = table.skipped[0]
            remedy = f"Line {first.line}: {first.reason}. Correct the file, or leave it out.{table.advice}"
        raise InputError(f"{table.path} has no rows ({table.dialect}). {remedy}")
    _check_field_sizes(table)
    return replace(table, digest=digest)


def _parse(
    path: str, content: bytes, settings: FormatSettings, requested: Sequence[str], parser: TaskParser | None
) -> Table:
    name, content = unpack(path, content)
    name = os.path.basename(name).lower()
    for magic_bytes, description in _UNSUPPORTED_FORMATS.items():
        if content.startswith(magic_bytes):
            raise InputError(f"{path} is {description}. Give CSV, TSV, JSON, Parquet, .xlsx or TFRecord.")
    if content.startswith(b"PK\x03\x04"):
        return read_workbook(path, content, settings, requested)
    if name.endswith(".parquet") or content.startswith(b"PAR1\x15"):
        return read_parquet(path, content, settings.encoding)
    # Shards may have no extension. A TFRecord starts with an 8-byte length whose upper four bytes are zero.
    if re.search(r"\.tfrec\w*$", name) or (content[4:8] == bytes(4) and any(content[:4])):
        return read_tfrecord(path, content, settings.encoding)

    lines = Lines(path, content, settings.encoding)
    if parser and (table := parser(name, lines)):
        return table
    if name.endswith((".json", ".jsonl", ".ndjson")) or re.match(r'\[?\s*\{\s*"[^"]*"\s*:', lines[0]):
        return read_json(path, lines, one_per_line=not name.endswith(".json"))
    return read_delimited(path, lines, settings, requested, plain_text=not name.endswith((".csv", ".tsv")))


def _check_field_sizes(table: Table) -> None:
    for name, column in zip(table.columns.column_names, table.columns.columns, strict=True):
        lengths = pc.utf8_length(column).to_numpy()
        if lengths.max() > MAX_FIELD_CHARACTERS:
            raise InputError(
                f"{table.path}, line {table.lines[lengths.argmax()]}: column {name!r} has {lengths.max():,} "
                f"characters, and the limit is {MAX_FIELD_CHARACTERS:,}. Shorten or remove that row."
            )
