"""Predict: runs the exported candidate, then the live model, on raw test text."""

from __future__ import annotations

import dataclasses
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
        # A live model that takes other inputs cannot be compared. Only --force gets such data this far.
        compared = live_manifest is not None and live_manifest["inputs"] == inputs

        def predict(model: str, texts: Texts) -> Predictions:
            chunks = list(score_on_beam(model, texts, self._beam_pipeline_args, scores.uri))
            return {name: np.concatenate([chunk[name] for chunk in chunks]) for name in chunks[0]}

        sliced = [SLICE_PREFIX + name for name in settings.slices]
        rows, seen = _unseen_test_rows(
            input_dict["examples"][0].uri,
            [*inputs, LABEL, *sliced],
            [candidate, live] if compared else [candidate],
        )
        texts, labels = {name: rows[name] for name in inputs}, rows[LABEL]
        predictions = predict(candidate, texts)
        failed = _must_pass(
            config["must_pass"], settings, task, inputs, lambda texts: predict(candidate, texts)
        )
        own, trivial = task.row_scores(predictions, labels), task.trivial_scores(labels)
        reference = task.row_scores(predict(live, texts), labels) if compared else trivial

        characters = np.sum([[len(text) for text in column] for column in texts.values()], axis=0)
        slices = {
            SLICE_PREFIX + CLASS: labels,
            SLICE_PREFIX + "text length": np.take(
                _LENGTH_NAMES, np.digitize(characters, _LENGTH_EDGES)
            ).tolist(),
            # Marked, so that a column called "class" is not taken for the classes.
            **{f"{SLICE_PREFIX}column {name}": rows[SLICE_PREFIX + name] for name in settings.slices},
        }
        table = pa.table({SCORE: own.astype(np.float32), REFERENCE: reference.astype(np.float32), **slices})
        artifacts.write_examples(artifacts.split_folder(scores.uri, "test"), 0, table)
        artifacts.describe_examples(scores, ["test"])
        results = {
            "metrics": task.metrics(predictions, labels),
            "trivial": dataclasses.asdict(Paired.of(own, trivial)),
            "compared": compared,
            "slices": list(slices),
            "rows_seen_in_training": seen,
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


def _unseen_test_rows(examples: str, names: list[str], models: list[str]) -> tuple[dict[str, list[str]], int]:
    """The test rows that none of the models was trained on, and how many others there are."""
    columns = artifacts.read_columns(examples, "test", dict.fromkeys(names, tf.string) | {KEY: tf.int64})
    seen = np.isin(columns.pop(KEY), np.concatenate([trained_rows(model) for model in models]))
    if seen.all():
        raise InputError(
            "The live model was trained on every test row, so no comparison with it would be fair. "
            "Give test rows that it has not seen, or start afresh with another --out folder."
        )
    kept = np.flatnonzero(~seen)
    return {name: [values[row] for row in kept] for name, values in columns.items()}, int(seen.sum())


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
