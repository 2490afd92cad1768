"""Predict: runs the exported candidate, then the live model, on raw test text."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import os
import traceback
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import tensorflow as tf
from tfx import types
from tfx.dsl.components.base import base_beam_component, base_beam_executor, executor_spec
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.utils import io_utils

from components import artifacts
from components.gate import CLASS, Paired
from components.live_model import manifest_in, model_folder, trained_rows
from components.must_pass import read_must_pass
from components.review import write_review
from components.scoring import score_on_beam
from components.serving_folder import DETAILS
from components.settings import GateSettings
from models.distillation import Teacher
from models.predictor import joined, latency_ms
from models.tasks import task_for
from models.tasks.base import Ask, Predictions, Rows, Task
from models.versions import MANIFEST
from preprocessing.errors import InputError
from preprocessing.features import KEY, LABEL, SLICE_PREFIX, TEXTS
from preprocessing.progress import log
from preprocessing.settings import DataSettings

# The features of the scores: the candidate's, and the live model's or else the trivial model's.
SCORE, REFERENCE = "score", "reference"
# TFMA spends a millisecond on each example, so rows that are alike in all of these are one, with a weight.
WEIGHT = "weight"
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
        manifest = artifacts.read_json(candidate, MANIFEST)
        task = task_for(manifest)

        def ask(model: str, texts: Rows, signature: str) -> Predictions:
            return joined(list(score_on_beam(model, texts, self._beam_pipeline_args, scores.uri, signature)))

        texts = TEXTS[: len(manifest["data"]["columns"]["text"])]
        names = [*texts, LABEL, *(SLICE_PREFIX + name for name in settings.slices)]
        dtypes = dict.fromkeys(names, tf.string) | {KEY: tf.int64}
        examples = input_dict["examples"][0].uri
        test = artifacts.read_columns(examples, "test", dtypes) | artifacts.read_places(examples, "test")
        rows, live_task, live_saw_every_row = _fair_rows(test, candidate, live)

        predictions = task.predict(functools.partial(ask, candidate), rows)
        failed = _must_pass(config["must_pass"], settings, manifest, functools.partial(ask, candidate))
        own, trivial = task.row_scores(predictions, rows), task.trivial_scores(predictions, rows)
        earlier = live_task.predict(functools.partial(ask, live), rows) if live_task else None
        reference = task.row_scores(earlier, rows) if earlier else trivial
        review = os.path.join(scores.uri, artifacts.REVIEW)
        try:
            write_review(review, examples, candidate, manifest, rows, predictions, earlier)
        # The verdict needs none of it, and an unattended run must not lose a good model to a table.
        except Exception as error:
            traceback.print_exception(error)
            log.warning("The report will lack its details (%s); the log says why.", type(error).__name__)
            artifacts.write_json(review, DETAILS, {})

        slices = _slices(task, rows, settings)
        known = live_task.knows(rows) if live_task else np.zeros(len(own), bool)
        slices[SLICE_PREFIX + KNOWN[0]] = np.where(known, KNOWN[1], "no").tolist()
        # Thirty copies of one canned message are one piece of evidence, not thirty.
        distinct = sorted(
            {pair: row for row, pair in enumerate(zip(rows[KEY], rows[LABEL], strict=True))}.values()
        )
        table = _weighted({SCORE: own.tolist(), REFERENCE: reference.tolist(), **slices}, distinct)
        artifacts.write_examples(artifacts.split_folder(scores.uri, "test"), 0, table)
        artifacts.describe_examples(scores, ["test"])
        weights = task.row_weights(rows)[distinct]
        weights /= weights.mean()
        taught = None
        if manifest["teacher"]:
            # Beam's workers can reach the artifacts, but perhaps not the teacher.
            teacher = os.path.join(scores.uri, "teacher")
            io_utils.copy_dir(str(Teacher(manifest["teacher"]["name"]).version.path), teacher)
            theirs = task.row_scores(task.predict(functools.partial(ask, teacher), rows), rows)
            io_utils.delete_dir(teacher)
            taught = dataclasses.asdict(Paired.of(own[distinct], theirs[distinct]))
        served = {name: rows[name] for name in manifest["inputs"]}
        results = {
            "teacher": taught,
            "latency_ms": latency_ms(candidate, served) if config["timed"] else None,
            "metrics": task.metrics(predictions, rows),
            "answered": _answered(own[distinct], predictions, distinct),
            "trivial": dataclasses.asdict(Paired.of(own[distinct] * weights, trivial[distinct] * weights)),
            "weighted": bool(np.ptp(weights)),
            "compared": bool(live_task),
            "slices": list(slices),
            "rows_seen_in_training": len(test[KEY]) - len(own),
            "live_saw_every_row": live_saw_every_row,
            "must_pass_failures": failed,
        }
        artifacts.write_json(scores.uri, artifacts.RESULTS, results)


class Predict(base_beam_component.BaseBeamComponent):
    SPEC_CLASS = Spec
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)

    def __init__(
        self, settings: DataSettings, gate: GateSettings, digest: str, **inputs: types.Channel
    ) -> None:
        """`digest` stands for the content of the must-pass file."""
        config = json.dumps(
            {"data": settings.model_dump(), "must_pass": gate.must_pass, "timed": bool(gate.max_latency_ms)}
        )
        scores = types.Channel(type=standard_artifacts.Examples)
        super().__init__(Spec(config=config, digest=digest, scores=scores, **inputs))


def _fair_rows(
    test: dict[str, list[Any]], candidate: str, live: str
) -> tuple[dict[str, list[Any]], Task | None, bool]:
    """The rows that neither model learnt, the live model's task if it can be compared, and if it saw all."""
    unseen = ~np.isin(test[KEY], trained_rows(candidate))
    if not unseen.any():
        raise InputError(
            "The model that training started from had learnt every test row, so the result cannot be judged. "
            "Give test rows that it has not seen, or leave out --warm-start or change --encoder."
        )
    # A live model with another task or other inputs cannot be compared. Only --force gets that far.
    ours, theirs = artifacts.read_json(candidate, MANIFEST), manifest_in(live)
    live_task = (
        task_for(theirs) if theirs and all(theirs[key] == ours[key] for key in ("task", "inputs")) else None
    )
    fair = unseen & ~np.isin(test[KEY], trained_rows(live)) if live_task else unseen
    kept = np.flatnonzero(fair if fair.any() else unseen)
    rows = {name: [values[row] for row in kept] for name, values in test.items()}
    return rows, live_task if fair.any() else None, not fair.any()


def _weighted(columns: dict[str, list[Any]], rows: list[int]) -> pa.Table:
    counts = collections.Counter(tuple(values[row] for values in columns.values()) for row in rows)
    table = dict(zip(columns, map(list, zip(*counts, strict=True)), strict=True)) | {
        WEIGHT: list(counts.values())
    }
    return pa.table(table | {name: np.array(table[name], np.float32) for name in (SCORE, REFERENCE, WEIGHT)})


def _answered(scores: np.ndarray, predictions: Predictions, rows: list[int]) -> dict[str, Any] | None:
    """The scores of the rows on which the candidate does not abstain, if it may and there are any."""
    kept = scores[~predictions["abstain"][rows]] if "abstain" in predictions else scores[:0]
    return dataclasses.asdict(Paired.of(kept, kept)) if len(kept) else None


def _slices(task: Task, rows: Rows, settings: DataSettings) -> dict[str, Any]:
    characters = np.sum([[len(text) for text in rows[name]] for name in TEXTS if name in rows], axis=0)
    # A row with several classes is in the slice of each.
    classes = [tuple(sorted(set(task.labelling.names(label)))) or ("(none)",) for label in rows[LABEL]]
    slices = {
        **({CLASS: classes} if task.labels else {}),
        "text length": np.take(_LENGTH_NAMES, np.digitize(characters, _LENGTH_EDGES)).tolist(),
        # Marked, so that a column called "class" is not taken for the classes.
        **{f"column {name}": rows[SLICE_PREFIX + name] for name in settings.slices},
    }
    return {SLICE_PREFIX + kind: values for kind, values in slices.items()}


def _must_pass(path: str | None, settings: DataSettings, manifest: dict[str, Any], ask: Ask) -> list[int]:
    """The lines of the must-pass file that the candidate gets wrong."""
    if not path:
        return []
    task, rows = task_for(manifest), read_must_pass(path, settings, manifest["task"]).rows.to_pydict()
    scores = task.row_scores(task.predict(ask, rows), rows)
    return [line for line, score in zip(rows["line"], scores, strict=True) if score < task.pass_mark]
