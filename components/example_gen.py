"""ExampleGen: reads the user's files, and writes three splits of tf.Examples and an ingestion report."""

import functools
import io
import json
import math
from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from tfx import types
from tfx.dsl.components.base import base_beam_component, base_beam_executor, executor_spec
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter

from common.digests import files_digest
from common.errors import RunFailed
from common.progress import log
from common.spreadsheet import write_rows
from components import artifacts
from components.artifacts import Artifacts
from components.beam_map import map_on_beam
from preprocessing.datasets.dataset import Dataset, build_dataset
from preprocessing.datasets.parsed_file import read_source
from preprocessing.features import ROW
from preprocessing.hashing import SPLITS
from preprocessing.labels.by_task import label_reader_for
from preprocessing.reading.sources import find_sources
from preprocessing.settings import DataSettings

# Later steps parallelize by file, so a split is written as shards of about this size.
_SHARD_BYTES = 4 * 2**20


class Spec(types.ComponentSpec):
    PARAMETERS: ClassVar = {
        name: ExecutionParameter(type=str) for name in ("settings", "task", "digest", "split_by")
    }
    INPUTS: ClassVar[dict[str, ChannelParameter]] = {}
    OUTPUTS: ClassVar = {"examples": ChannelParameter(type=standard_artifacts.Examples)}


class Executor(base_beam_executor.BaseBeamExecutor):
    def Do(self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: dict[str, Any]) -> None:
        settings = DataSettings.model_validate_json(exec_properties["settings"])
        [examples] = output_dict["examples"]
        on_beam = functools.partial(map_on_beam, beam_args=self._beam_pipeline_args, scratch=examples.uri)

        sources = find_sources(settings, self._beam_pipeline_args, examples.uri)
        label_reader = label_reader_for(exec_properties["task"])
        read = functools.partial(read_source, settings=settings, label_reader=label_reader)
        parsed_files = list(on_beam(read, sources))
        dataset = build_dataset(parsed_files, settings, label_reader, exec_properties["split_by"])
        files = [(file.path, file.role, file.digest) for file in dataset.report.files]
        if not settings.query and files_digest(files) != exec_properties["digest"]:
            raise RunFailed("The data changed while the run was starting. Run it again.")
        list(on_beam(_write_shard, _shards(dataset, examples.uri)))
        artifacts.set_examples_properties(examples, list(SPLITS))
        for split in SPLITS:
            artifacts.write_index(examples.uri, split, dataset.splits[split])

        report = dataset.report.to_json()
        report |= {"label_counts": dataset.label_counts, "label_statistics": dataset.label_statistics}
        artifacts.write_json(examples.uri, artifacts.INGESTION_REPORT, report)
        skipped = ((row.file, row.line, row.reason) for row in dataset.report.skipped)
        write_rows(table := io.StringIO(), [("file", "line", "reason"), *skipped])
        artifacts.write_text(examples.uri, artifacts.SKIPPED_ROWS, table.getvalue())
        for note in report["notes"]:
            log.info("%s", note)
        log.info("rows: %s", ", ".join(f"{count:,} {name}" for name, count in report["rows"].items()))


class ExampleGen(base_beam_component.BaseBeamComponent):
    """Avoids FileBasedExampleGen, since Kubeflow never runs the driver that `StepBuilder.build` adds."""

    SPEC_CLASS = Spec
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)

    def __init__(self, settings: DataSettings, task: str, digest: str, split_by: str) -> None:
        """`digest` is a hash of the files and the code, so that a change in them invalidates TFX's cache."""
        examples = types.Channel(type=standard_artifacts.Examples)
        config = json.dumps(settings.model_dump())
        spec = Spec(settings=config, task=task, digest=digest, split_by=split_by, examples=examples)
        super().__init__(spec)


def _shards(dataset: Dataset, uri: str) -> Iterator[tuple[str, int, pa.Table]]:
    for split in SPLITS:
        # Unlabelled rows are stored at the end of the training split.
        names = [split, "unlabelled"] if split == "train" else [split]
        table = pa.concat_tables([dataset.splits[name] for name in names if name in dataset.splits])
        table = table.drop(["file", "line"]).append_column(ROW, pa.array(np.arange(len(table))))
        shards = min(math.ceil(table.nbytes / _SHARD_BYTES), len(table))
        for shard, rows in enumerate(np.array_split(np.arange(len(table)), shards)):
            # `take` copies; a slice would be pickled with the whole table's buffers.
            yield artifacts.split_folder(uri, split), shard, table.take(rows)


def _write_shard(shard: tuple[str, int, pa.Table]) -> None:
    artifacts.write_examples(*shard)
