"""Reads and writes the files inside artifacts."""

import io
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.feather
import tensorflow as tf
from tfx import types
from tfx.components.util import examples_utils
from tfx.dsl.component.experimental.annotations import BeamComponentParameter
from tfx.proto import example_gen_pb2
from tfx.types import artifact_utils
from tfx_bsl.coders import example_coder

from common import storage
from common.record import Record
from preprocessing.features import INDEX_COLUMNS, ROW

# An executor's inputs or outputs, by channel name.
type Artifacts = dict[str, list[types.Artifact]]
# TFX passes an empty pipeline, with the run's Beam options, to a component's argument of this type.
BeamPipeline = BeamComponentParameter[beam.Pipeline]

# The names of our files, each with the output artifact that holds it.
INGESTION_REPORT = "account.json"  # ExampleGen's examples
SKIPPED_ROWS = "skipped-rows.csv"
_INDEX = "index-{}.arrow"
PROFILE = "profile.json"  # Profile's profile
FINDINGS = "findings.json"  # DataGate's findings
LABELS = "labels.npz"  # DataGate's findings, and copied to Evaluator's blessing
PREDICTIONS = "predictions.json"  # Predict's scores
# A folder in Evaluator's blessing. It quotes users' texts, so it goes to the run's folder and to no version.
REVIEW = "review"
VERDICT = "verdict.json"  # Evaluator's blessing
DECISION = "decision.json"  # Pusher's pushed model

_BATCH_SIZE = 4096


def read(folder: str, name: str) -> bytes:
    return storage.read_file(os.path.join(folder, name))


def read_json(folder: str, name: str) -> Any:
    return json.loads(read(folder, name))


def read_record[R: Record](kind: type[R], folder: str, name: str) -> R:
    return kind.model_validate(read_json(folder, name))


def write(folder: str, name: str, content: bytes) -> None:
    storage.write_file(os.path.join(folder, name), content)


def write_json(folder: str, name: str, value: Any) -> None:
    write(folder, name, json.dumps(value, indent=2).encode())


def write_index(folder: str, split: str, table: pa.Table) -> None:
    """Writes a split's index: each row's file, line, label and hashes, which load faster than the texts."""
    pyarrow.feather.write_feather(table.select(INDEX_COLUMNS), buffer := io.BytesIO())
    write(folder, _INDEX.format(split), buffer.getvalue())


def read_index(folder: str, split: str) -> pa.Table:
    return pyarrow.feather.read_table(io.BytesIO(read(folder, _INDEX.format(split))))


def split_folder(uri: str, split: str) -> str:
    return os.path.join(uri, f"Split-{split}")


def set_examples_properties(examples: types.Artifact, splits: list[str]) -> None:
    examples.split_names = artifact_utils.encode_split_names(splits)
    examples_utils.set_payload_format(examples, example_gen_pb2.FORMAT_TF_EXAMPLE)
    examples_utils.set_file_format(examples, "tfrecords_gzip")


def write_examples(folder: str, shard: int, table: pa.Table) -> None:
    """Writes one gzipped TFRecord file of tf.Examples. A column holds strings, numbers or lists of them."""
    storage.make_folder(folder)
    lists = []
    for column in table.columns:
        values, offsets = column.combine_chunks(), pa.array(np.arange(len(table) + 1))
        if pa.types.is_list(values.type):
            values, offsets = values.values, values.offsets.cast(pa.int64())
        values = values.cast(pa.large_binary()) if pa.types.is_string(values.type) else values
        lists.append(pa.LargeListArray.from_arrays(offsets, values))
    records = example_coder.RecordBatchToExamples(pa.RecordBatch.from_arrays(lists, table.column_names))
    options = tf.io.TFRecordOptions("GZIP", compression_level=1)
    with tf.io.TFRecordWriter(os.path.join(folder, f"data_tfrecord-{shard:05}.gz"), options) as writer:
        for record in records:
            writer.write(record)


def read_example_batches(patterns: Sequence[str], features: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    files = sorted(path for pattern in patterns for path in storage.match_files(pattern))
    for records in tf.data.TFRecordDataset(files, "GZIP").batch(_BATCH_SIZE):
        yield tf.io.parse_example(records, features)


def read_strings(
    uri: str, split: str, names: Sequence[str], rows: np.ndarray | None = None
) -> dict[str, list[str]]:
    """Returns string features of a split in row order, for all rows or for the row numbers in `rows`."""
    features = {name: tf.io.FixedLenFeature([], tf.string) for name in names}
    features[ROW] = tf.io.FixedLenFeature([], tf.int64)
    parts: dict[str, list[np.ndarray]] = {name: [] for name in features}
    for batch in read_example_batches([os.path.join(split_folder(uri, split), "*")], features):
        kept = slice(None) if rows is None else np.isin(batch[ROW].numpy(), rows)
        for name, values in batch.items():
            parts[name].append(values.numpy()[kept])
    order = np.argsort(np.concatenate(parts[ROW]))
    return {name: [value.decode() for value in np.concatenate(parts[name])[order]] for name in names}


def read_rows(
    uri: str, split: str, names: Sequence[str], rows: np.ndarray | None = None
) -> dict[str, list[Any]]:
    """Returns the result of `read_strings` together with the index columns. `rows` must be ascending."""
    index = read_index(uri, split) if rows is None else read_index(uri, split).take(rows)
    return {**read_strings(uri, split, names, rows), **index.to_pydict()}
