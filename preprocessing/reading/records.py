"""Formats whose values carry their names: JSON, JSON Lines, Parquet and TFRecord."""

from __future__ import annotations

import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.reading.files import check_expansion, decode
from preprocessing.reading.grids import column_names
from preprocessing.reading.rows import MAX_COLUMNS, Skipped, StringBuilder, Table

_DEEPEST_KEY = 4
_BY_RECORD = "lines count records"
_SURROGATE = re.compile("[\ud800-\udfff]")
# Numbers stay as they were typed: 1.10 is not 1.1.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)


def cell_text(value: Any) -> str:
    if isinstance(value, str):
        # An export that cuts an emoji in half leaves a code point that UTF-8 cannot hold.
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list) and len(value) < 2:
        return cell_text(value[0]) if value else ""
    if isinstance(value, bool | list | dict):
        return cell_text(json.dumps(value, ensure_ascii=False, default=str))
    return str(value)


def read_json(path: str, lines: Sequence[str], one_per_line: bool) -> Table:
    """Either name is used for either layout, so `one_per_line` only says how to read a damaged file."""
    filled = (line.strip() for line in lines if line.strip())
    first, second = next(filled, ""), next(filled, "")
    if first.startswith("{") and second.startswith("{") and not first.endswith("["):
        return _read_json_lines(path, lines)
    try:
        document = _JSON.decode("\n".join(lines))
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Give a list of objects, one for each row.") from None
    except json.JSONDecodeError as error:
        if not first or (one_per_line and first != "{" and not first.startswith("[")):
            return _read_json_lines(path, lines)
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}): "
            f"{error.doc[max(0, error.pos - 20) : error.pos + 20]!r}. Correct it, or export the file again."
        ) from error
    return _tabulate(path, enumerate(_find_records(document), 1), f"JSON, {_BY_RECORD}")


def read_parquet(path: str, content: bytes, encoding: str | None) -> Table:
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_expansion(path, len(content), sum(group.total_byte_size for group in groups))
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}. Export it again.") from error
    return _from_arrow(path, table.flatten(), encoding, f"Parquet, {_BY_RECORD}")


def read_tfrecord(path: str, content: bytes, encoding: str | None) -> Table:
    # Neither import brings in TensorFlow. Beam has no public way to read records outside a pipeline.
    from apache_beam.io.tfrecordio import _TFRecordUtil
    from tfx_bsl.coders.example_coder import ExamplesToRecordBatchDecoder

    stream = io.BytesIO(content)
    examples = []
    try:
        while (example := _TFRecordUtil.read_record(stream)) is not None:
            examples.append(example)
    except ValueError as error:
        raise InputError(
            f"{path}, record {len(examples) + 1}: the TFRecord is damaged or cut short. Export it again."
        ) from error
    try:
        batch = ExamplesToRecordBatchDecoder().DecodeBatch(examples)
    except RuntimeError as error:
        raise InputError(f"{path} must hold tf.Example records, all of one layout: {error}") from error
    table = pa.Table.from_batches([batch]).select(sorted(batch.schema.names))
    return _from_arrow(path, table, encoding, f"TFRecord, {_BY_RECORD}")


def _read_json_lines(path: str, lines: Sequence[str]) -> Table:
    broken = []

    def numbered_records() -> Iterator[tuple[int, Any]]:
        for number, line in enumerate(lines, 1):
            if line.strip():
                try:
                    yield number, _JSON.decode(line.lstrip("\ufeff").rstrip(", "))
                except (json.JSONDecodeError, RecursionError):
                    broken.append(Skipped(path, number, "not valid JSON"))

    table = _tabulate(path, numbered_records(), "JSON Lines")
    return replace(table, skipped=sorted([*table.skipped, *broken], key=lambda row: row.line))


def _find_records(document: Any) -> list[Any]:
    """A list of objects, alone or under one key, or the layouts of pandas' `to_json` and `to_dict`."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names = [cell_text(name) for name in document["columns"]]
        return [
            dict(zip(names, row, strict=True)) if isinstance(row, list) and len(row) == len(names) else row
            for row in document["data"]
        ]
    lists = [value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)]
    if len(lists) == 1:
        return lists[0]
    if values and all(isinstance(value, dict) for value in values):
        if not all(key.isdecimal() for key in values[0]):
            return values
        return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
    if not lists and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]


def _tabulate(path: str, numbered_records: Iterable[tuple[int, Any]], dialect: str) -> Table:
    cells: dict[str, StringBuilder] = defaultdict(StringBuilder)
    lines: list[int] = []
    skipped = []
    for line, record in numbered_records:
        if not isinstance(record, dict):
            skipped.append(Skipped(path, line, "not a JSON object"))
            continue
        for name, value in _flatten(record).items():
            cells[name].pad(len(lines))
            cells[name].append(cell_text(value))
        lines.append(line)
        if len(cells) > MAX_COLUMNS:
            raise InputError(
                f"{path}, line {line}: the objects have more than {MAX_COLUMNS:,} different keys. Give each "
                'row the same few, as in {"text": "...", "label": "..."}.'
            )
    for column in cells.values():
        column.pad(len(lines))
    columns = [column.finish() for column in cells.values()]
    table = pa.table(columns, names=column_names([cell_text(name) for name in cells], len(cells)))
    return Table(path, table, np.array(lines, dtype=np.int64), dialect, skipped=skipped)


def _flatten(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in record.items():
        if isinstance(value, dict) and prefix.count(".") < _DEEPEST_KEY:
            flat.update(_flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def _from_arrow(path: str, table: pa.Table, encoding: str | None, dialect: str) -> Table:
    def decoded(value: Any, line: int) -> Any:
        if isinstance(value, list):
            return [decoded(item, line) for item in value]
        return decode(path, value, encoding, line) if isinstance(value, bytes) else value

    def strings(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
        if pa.types.is_floating(column.type):
            # pandas turns whole numbers with a gap into floats; Arrow writes 1.0 as "1" again.
            numbers = column.cast(pa.float64())
            return pc.if_else(pc.is_nan(numbers), "", column.cast(pa.string())).fill_null("")
        if column.type in (pa.string(), pa.large_string()) or pa.types.is_integer(column.type):
            return column.cast(pa.string()).fill_null("")
        values = column.to_pylist()
        return pa.array(
            [cell_text(decoded(value, line)) for line, value in enumerate(values, 1)], pa.string()
        )

    names = column_names(table.column_names, table.num_columns)
    columns = pa.table([strings(column) for column in table.columns], names=names)
    return Table(path, columns, np.arange(1, table.num_rows + 1, dtype=np.int64), dialect)
