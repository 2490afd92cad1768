"""Predict: runs the exported candidate, then the live model, on raw test text."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tfx import types
from tfx.dsl.components.base import base_beam_component, base_beam_executor, executor_spec
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter

from components import artifacts
from components.gate import CLASS, Paired
from components.live_model import manifest_in, model_folder, trained_rows
from components.must_pass import read_must_pass
from components.scoring import Texts, score_on_beam
from components.serving_folder import MANIFEST
from models.tasks import task_for
from models.tasks.base import Predictions, Task
from preprocessing.errors import InputError
from preprocessing.features import KEY, LABEL, SLICE_PREFIX
from preprocessing.settings import DataSettings

# The features of the scores: the candidate's, and the live model's or else the trivial model's.
SCORE, REFERENCE = "score", "reference"
# The slice on which the two models are compared: wins on a new class must not hide losses on the old ones.
KNOWN = ("known to the live model", "yes")
_LENGTH_EDGES = (50, 200, 1000)
_LENGTH_NAMES = (
    "under 50 characters",
    "50 to 199 characters",
    "200 to 999 characters",
    "1,000 characters or more",
)


class Spec(types.ComponentSpec):
    PARAMETERS: ClassVar = {"config": ExecutionParameter(type=str), "digest": ExecutionParameter(type=str)}
    INPUTS: ClassVar = {
        "examples": ChannelParameter(type=standard_artifacts.Examples),
        "model": ChannelParameter(type=standard_artifacts.Model),
        "live": ChannelParameter(type=standard_artifacts.Model),
    }
    OUTPUTS: ClassVar = {"scores": ChannelParameter(type=standard_artifacts.Examples)}


class Executor(base_beam_executor.BaseBeamExecutor):
    def Do(
        self, input_dict: dict[str, Any], output_dict: dict[str, Any], exec_properties: dict[str, Any]
    ) -> None:
        config, [scores] = json.loads(exec_properties["config"]), output_dict["scores"]
        settings = DataSettings.model_validate(config["data"])
        candidate, live = model_folder(input_dict["model"][0]), model_folder(input_dict["live"][0])
        manifest, live_manifest = artifacts.read_json(candidate, MANIFEST), manifest_in(live)
        task, inputs = task_for(manifest), manifest["inputs"]

        def predict(model: str, texts: Texts) -> Predictions:
            chunks = list(score_on_beam(model, texts, self._beam_pipeline_args, scores.uri))
            return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

        names = [*inputs, LABEL, *(SLICE_PREFIX + name for name in settings.slices)]
        dtypes = dict.fromkeys(names, tf.string) | {KEY: tf.int64}
        test = artifacts.read_columns(input_dict["examples"][0].uri, "test", dtypes)
        unseen = ~np.isin(test[KEY], trained_rows(candidate))
        if not unseen.any():
            raise InputError(
                "The live model was trained on every test row, so a warm start from it cannot be judged. "
                "Give test rows that it has not seen, or leave out --warm-start."
            )
        # A live model that takes other inputs cannot be compared. Only --force gets such data this far.
        live_task = task_for(live_manifest) if live_manifest and live_manifest["inputs"] == inputs else None
        fair = unseen & ~np.isin(test[KEY], trained_rows(live)) if live_task else unseen
        live_task = live_task if fair.any() else None
        rows = _select(test, np.flatnonzero(fair if fair.any() else unseen))

        texts, labels = {name: rows[name] for name in inputs}, rows[LABEL]
        predictions = predict(candidate, texts)
        failed = _must_pass(
            config["must_pass"], settings, task, inputs, functools.partial(predict, candidate)
        )
        own, trivial = task.row_scores(predictions, labels), task.trivial_scores(labels)
        reference = task.row_scores(predict(live, texts), labels) if live_task else trivial

        slices = _slices(rows, inputs, settings)
        known = live_task.knows(labels) if live_task else np.zeros(len(labels), bool)
        slices[SLICE_PREFIX + KNOWN[0]] = np.where(known, KNOWN[1], "no").tolist()
        # Thirty copies of one canned message are one piece of evidence, not thirty.
        distinct = sorted(
            {pair: row for row, pair in enumerate(zip(rows[KEY], labels, strict=True))}.values()
        )
        table = pa.table({SCORE: own.astype(np.float32), REFERENCE: reference.astype(np.float32), **slices})
        artifacts.write_examples(artifacts.split_folder(scores.uri, "test"), 0, table.take(distinct))
        artifacts.describe_examples(scores, ["test"])
        results = {
            "metrics": task.metrics(predictions, labels),
            "trivial": dataclasses.asdict(Paired.of(own[distinct], trivial[distinct])),
            "compared": bool(live_task),
            "slices": list(slices),
            "rows_seen_in_training": len(test[KEY]) - len(labels),
            "live_saw_every_row": not fair.any(),
            "must_pass_failures": failed,
        }
        artifacts.write_json(scores.uri, artifacts.RESULTS, results)


class Predict(base_beam_component.BaseBeamComponent):
    SPEC_CLASS = Spec
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)

    def __init__(
        self, settings: DataSettings, must_pass: str | None, digest: str, **inputs: types.Channel
    ) -> None:
        """`digest` stands for the content of the must-pass file."""
        config = json.dumps({"data": settings.model_dump(), "must_pass": must_pass})
        scores = types.Channel(type=standard_artifacts.Examples)
        super().__init__(Spec(config=config, digest=digest, scores=scores, **inputs))


def _select(columns: dict[str, list[Any]], rows: np.ndarray) -> dict[str, list[Any]]:
    return {name: [values[row] for row in rows] for name, values in columns.items()}


def _slices(rows: dict[str, list[Any]], inputs: list[str], settings: DataSettings) -> dict[str, list[str]]:
    characters = np.sum([[len(text) for text in rows[name]] for name in inputs], axis=0)
    slices = {
        CLASS: rows[LABEL],
        "text length": np.take(_LENGTH_NAMES, np.digitize(characters, _LENGTH_EDGES)).tolist(),
        # Marked, so that a column called "class" is not taken for the classes.
        **{f"column {name}": rows[SLICE_PREFIX + name] for name in settings.slices},
    }
    return {SLICE_PREFIX + kind: values for kind, values in slices.items()}


def _must_pass(
    path: str | None,
    settings: DataSettings,
    task: Task,
    inputs: list[str],
    predict: Callable[[Texts], Predictions],
) -> list[int]:
    """The lines of the must-pass file that the candidate gets wrong."""
    if not path:
        return []
    rows = read_must_pass(path, settings).rows.to_pydict()
    scores = task.row_scores(predict({name: rows[name] for name in inputs}), rows[LABEL])
    return [line for line, score in zip(rows["line"], scores, strict=True) if score < 1]
