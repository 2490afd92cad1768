"""Reads the formats whose records have named fields: JSON, JSON Lines, Parquet and TFRecord."""

import io
import json
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from common.errors import InputError
from preprocessing.reading.files import check_expansion, decode
from preprocessing.reading.grids import named_table
from preprocessing.reading.rows import MAX_COLUMNS, SkippedRow, StringBuilder, Table

_MAX_KEY_DEPTH = 4
_LINES_ARE_RECORDS = "lines count records"
_INVALID = object()  # stands for a line that is not valid JSON
_SURROGATE = re.compile("[\ud800-\udfff]")
# Numbers are kept as written, because the label 1.10 is not the label 1.1.
_JSON_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda _: None, strict=False)


def cell_text(value: Any) -> str:
    """Returns a value as a string. A missing value is empty, and a list of one item becomes that item."""
    if isinstance(value, str):
        # An export that cuts an emoji in half leaves a lone surrogate, which UTF-8 cannot encode.
        return value if value.isascii() else _SURROGATE.sub("\ufffd", value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, list) and len(value) < 2:
        return cell_text(value[0]) if value else ""
    if isinstance(value, bool | list | dict):
        return cell_text(json.dumps(value, ensure_ascii=False, default=str))
    return str(value)


def read_json(path: str, lines: Sequence[str], one_per_line: bool) -> Table:
    """Reads JSON or JSON Lines, whichever the content is. `one_per_line` decides only for invalid JSON."""
    non_blank = (line.strip() for line in lines if line.strip())
    first, second = next(non_blank, ""), next(non_blank, "")
    if first.startswith("{") and second.startswith("{") and not first.endswith("["):
        return _read_json_lines(path, lines)
    try:
        document = _JSON_DECODER.decode("\n".join(lines))
    except RecursionError:
        raise InputError(f"{path} is nested too deeply. Give a list of objects, one for each row.") from None
    except json.JSONDecodeError as error:
        if not first or (one_per_line and first != "{" and not first.startswith("[")):
            return _read_json_lines(path, lines)
        raise InputError(
            f"{path}, line {error.lineno}, column {error.colno}: this is not valid JSON ({error.msg}): "
            f"{error.doc[max(0, error.pos - 20) : error.pos + 20]!r}. Correct it, or export the file again."
        ) from error
    return _tabulate(path, enumerate(_find_records(document), 1), f"JSON, {_LINES_ARE_RECORDS}")


def read_parquet(path: str, content: bytes, encoding: str | None) -> Table:
    import pyarrow.parquet as pq

    try:
        file = pq.ParquetFile(pa.BufferReader(content))
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_expansion(path, len(content), sum(group.total_byte_size for group in groups))
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}. Export it again.") from error
    return _from_arrow(path, table.flatten(), encoding, f"Parquet, {_LINES_ARE_RECORDS}")


def read_tfrecord(path: str, content: bytes, encoding: str | None) -> Table:
    # Neither import loads TensorFlow. Beam has no public API that reads records outside a pipeline.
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
        raise InputError(
            f"{path} must hold tf.Example records with consistent feature types: {error}"
        ) from error
    table = pa.Table.from_batches([batch]).select(sorted(batch.schema.names))
    return _from_arrow(path, table, encoding, f"TFRecord, {_LINES_ARE_RECORDS}")


def _read_json_lines(path: str, lines: Sequence[str]) -> Table:
    def parse(line: str) -> Any:
        try:
            return _JSON_DECODER.decode(line.lstrip("\ufeff").rstrip(", "))
        except (json.JSONDecodeError, RecursionError):
            return _INVALID

    records = ((number, parse(line)) for number, line in enumerate(lines, 1) if line.strip())
    return _tabulate(path, records, "JSON Lines")


def _find_records(document: Any) -> list[Any]:
    """Returns the rows of a list of objects (bare or under one key), or of a data frame saved by pandas."""
    if not isinstance(document, dict):
        return document if isinstance(document, list) else [document]
    values = list(document.values())
    if isinstance(document.get("columns"), list) and isinstance(document.get("data"), list):
        names = [cell_text(name) for name in document["columns"]]
        return [
            dict(zip(names, row, strict=True)) if isinstance(row, list) and len(row) == len(names) else row
            for row in document["data"]
        ]
    record_lists = [
        value for value in values if isinstance(value, list) and value and isinstance(value[0], dict)
    ]
    if len(record_lists) == 1:
        return record_lists[0]
    if values and all(isinstance(value, dict) for value in values):
        if not all(key.isdecimal() for key in values[0]):
            return values
        # The layout is {column: {row number: value}}.
        return [{name: column.get(key) for name, column in document.items()} for key in values[0]]
    if not record_lists and all(isinstance(value, list) and len(value) == len(values[0]) for value in values):
        return [dict(zip(document, row, strict=True)) for row in zip(*values, strict=True)]
    return [document]


def _tabulate(path: str, numbered_records: Iterable[tuple[int, Any]], dialect: str) -> Table:
    builders: dict[str, StringBuilder] = defaultdict(StringBuilder)
    lines: list[int] = []
    skipped = []
    for line, record in numbered_records:
        if not isinstance(record, dict):
            skipped.append(
                SkippedRow(path, line, "not valid JSON" if record is _INVALID else "not a JSON object")
            )
            continue
        for name, value in _flatten(record).items():
            builders[name].pad(len(lines))
            builders[name].append(cell_text(value))
        lines.append(line)
        if len(builders) > MAX_COLUMNS:
            raise InputError(
                f"{path}, line {line}: the objects have more than {MAX_COLUMNS:,} different keys. Give every "
                'row the same keys, as in {"text": "...", "label": "..."}.'
            )
    for column in builders.values():
        column.pad(len(lines))
    table = named_table(list(map(cell_text, builders)), [column.finish() for column in builders.values()])
    return Table(path, table, np.array(lines, dtype=np.int64), dialect, skipped=skipped)


def _flatten(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in record.items():
        if isinstance(value, dict) and prefix.count(".") < _MAX_KEY_DEPTH:
            flat.update(_flatten(value, f"{prefix}{name}."))
        else:
            flat[prefix + name] = value
    return flat


def _from_arrow(path: str, table: pa.Table, encoding: str | None, dialect: str) -> Table:
    def decoded(value: Any, line: int) -> Any:
        if isinstance(value, list):
            return [decoded(item, line) for item in value]
        return decode(path, value, encoding, line) if isinstance(value, bytes) else value

    def as_strings(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
        if pa.types.is_floating(column.type):
            # pandas stores integers with missing values as floats. Arrow formats 1.0 as "1" again.
            numbers = column.cast(pa.float64())
            return pc.if_else(pc.is_nan(numbers), "", column.cast(pa.string())).fill_null("")
        if column.type in (pa.string(), pa.large_string()) or pa.types.is_integer(column.type):
            return column.cast(pa.string()).fill_null("")
        cells = [cell_text(decoded(value, line)) for line, value in enumerate(column.to_pylist(), 1)]
        return pa.array(cells, pa.string())

    columns = named_table(table.column_names, [as_strings(column) for column in table.columns])
    return Table(path, columns, np.arange(1, table.num_rows + 1, dtype=np.int64), dialect)
