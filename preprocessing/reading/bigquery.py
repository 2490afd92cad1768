"""The rows of a BigQuery query, staged as a JSON Lines file."""

from __future__ import annotations

import functools
import json
import uuid
from collections.abc import Sequence

from common.errors import InputError
from preprocessing.reading.files import read_bytes
from preprocessing.reading.sources import Source


def fetch_query(query: str, beam_args: Sequence[str], folder: str) -> Source:
    import apache_beam as beam
    from apache_beam.io.filesystems import FileSystems
    from apache_beam.options.pipeline_options import GoogleCloudOptions, PipelineOptions

    # Beam's default local runner downloads a program. A runner in `beam_args` comes later, and wins.
    options = PipelineOptions(["--runner=FnApiRunner", *beam_args])
    cloud = options.view_as(GoogleCloudOptions)
    if not cloud.project or not (cloud.temp_location or "").startswith("gs://"):
        raise InputError(
            "A query needs the setting beam_args with --project=PROJECT, which pays for it, and "
            "--temp_location=gs://BUCKET/FOLDER, where BigQuery exports the result."
        )

    shards = FileSystems.join(folder, f"query-{uuid.uuid4().hex}")
    try:
        with beam.Pipeline(options=options) as pipeline:
            _ = (
                pipeline
                | beam.io.ReadFromBigQuery(query=query, use_standard_sql=True)
                | beam.Map(functools.partial(json.dumps, default=str))
                | beam.io.WriteToText(shards)
            )
    except Exception as error:  # Runners wrap the service's errors in types of their own.
        cause = str(error).strip().rpartition("\n")[2]
        raise InputError(f"The query failed: {cause}. Check it, and your access, in BigQuery.") from error

    written = [entry.path for entry in FileSystems.match([f"{shards}-*"])[0].metadata_list]
    # BigQuery returns rows in any order, and the same rows must give the same digest.
    rows = sorted(row for shard in written for row in read_bytes(shard).splitlines(keepends=True))
    FileSystems.delete(written)
    if not rows:
        raise InputError("The query returned no rows. Check its conditions.")
    path = FileSystems.join(folder, "query.jsonl")
    with FileSystems.create(path) as staged:
        staged.write(b"".join(rows))
    return Source(path, "data")
