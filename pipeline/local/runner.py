"""Runs the pipeline with TFX's LocalDagRunner, showing progress and pruning old artifacts."""

import copy
import functools
import shutil
import time
from collections.abc import Callable
from pathlib import Path

from ml_metadata import metadata_store
from ml_metadata.proto.metadata_store_pb2 import Event, Execution
from tfx.dsl.compiler.constants import PIPELINE_RUN_ID_PARAMETER_NAME
from tfx.orchestration.local.local_dag_runner import LocalDagRunner
from tfx.orchestration.pipeline import Pipeline
from tfx.orchestration.portable.runtime_parameter_utils import substitute_runtime_parameter
from tfx.proto.orchestration import pipeline_pb2

from common.console import Console
from common.progress import log
from components import artifacts
from models.tasks import task_named
from pipeline.beam.settings import hide_arguments_from_tfx, listen_on_loopback_only
from pipeline.inputs import Inputs
from pipeline.local.cache import ArtifactCache
from pipeline.local.workspace import Workspace
from pipeline.outcome import prune_checkpoints
from pipeline.pipeline import create_pipeline
from pipeline.settings import Settings
from registry import push_check

# Artifacts hold copies of the data and the model, so only the last runs keep theirs.
_RUNS_WITH_ARTIFACTS = 2


def run_locally(
    settings: Settings, inputs: Inputs, workspace: Workspace, console: Console, seconds: dict[str, float]
) -> None:
    """Runs the pipeline. Step times go into `seconds` as steps finish, so that they survive a failure."""
    task_named(settings.task)
    hide_arguments_from_tfx()
    listen_on_loopback_only()
    pipeline = create_pipeline(settings, inputs, workspace.run)
    cache = ArtifactCache(workspace.out)
    cache.remove_damaged(component.id for component in pipeline.components)
    lineage = _Lineage(pipeline, cache)
    # Pruning before the run as well frees a disk that earlier failed runs have filled.
    lineage.prune()
    prune_checkpoints(settings.out, keep_newest=2)

    def run_step(step: str, launch: Callable[[], None]) -> None:
        console.begin_step(f"[{len(seconds) + 1:2}/{len(pipeline.components)}] {step}")
        started = time.monotonic()
        if step == "evaluator":
            push_check.start_checker()
        launch()
        seconds[step], execution = round(time.monotonic() - started, 1), lineage.latest_execution()
        if execution.last_known_state != Execution.CACHED:
            cache.record(lineage.outputs([execution]))
        if step == "example-gen":
            skipped = workspace.folder / artifacts.SKIPPED_ROWS
            shutil.copy(lineage.outputs([execution])[0] / artifacts.SKIPPED_ROWS, skipped)
            if skipped.read_bytes().count(b"\n") > 1:
                log.info("The skipped rows are listed in %s", skipped)
        console.end_step("cached" if execution.last_known_state == Execution.CACHED else f"{seconds[step]} s")

    _StepwiseRunner(workspace.run, run_step).run(pipeline)
    lineage.prune()


class _StepwiseRunner(LocalDagRunner):
    """Runs the steps one at a time under one run id, because `LocalDagRunner.run_with_ir` has no hooks."""

    def __init__(self, run_id: str, run_step: Callable[[str, Callable[[], None]], None]) -> None:
        super().__init__()
        self._run_id, self._run_step = run_id, run_step

    def run_with_ir(self, pipeline: pipeline_pb2.Pipeline, run_options: None = None) -> None:
        substitute_runtime_parameter(pipeline, {PIPELINE_RUN_ID_PARAMETER_NAME: self._run_id})
        for node in pipeline.nodes:
            single_step = copy.deepcopy(pipeline)
            del single_step.nodes[:]
            single_step.nodes.append(node)
            launch = functools.partial(super().run_with_ir, single_step)
            self._run_step(node.pipeline_node.node_info.id, launch)


class _Lineage:
    def __init__(self, pipeline: Pipeline, cache: ArtifactCache) -> None:
        self._cache = cache
        self._steps = [component.id for component in pipeline.components]
        self._store = metadata_store.MetadataStore(pipeline.metadata_connection_config)

    def latest_execution(self) -> Execution:
        newest = metadata_store.ListOptions(limit=1, order_by=metadata_store.OrderByField.ID, is_asc=False)
        return self._store.get_executions(list_options=newest)[0]

    def outputs(self, executions: list[Execution]) -> list[Path]:
        events = self._store.get_events_by_execution_ids([execution.id for execution in executions])
        ids = {event.artifact_id for event in events if event.type == Event.OUTPUT}
        return [Path(artifact.uri) for artifact in self._store.get_artifacts_by_id(ids)]

    def prune(self) -> None:
        """Deletes all but each step's latest outputs. Their metadata stays, since TFX then ignores it."""
        kept = set()
        for step in self._steps:
            context = self._store.get_context_by_type_and_name("node", f"bertline.{step}")
            executions = self._store.get_executions_by_context(context.id) if context else []
            succeeded = (Execution.COMPLETE, Execution.CACHED)
            successful = [execution for execution in executions if execution.last_known_state in succeeded]
            latest = sorted(successful, key=lambda execution: execution.id)[-_RUNS_WITH_ARTIFACTS:]
            kept |= set(map(self._cache.name, self.outputs(latest)))
        self._cache.remove_temporary_files(self._steps)
        for path in self._cache.artifacts(self._steps):
            if self._cache.name(path) not in kept:
                self._cache.remove(path)
