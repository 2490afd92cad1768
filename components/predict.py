"""Predict: runs the exported candidate, then the live model, on raw test text."""

from __future__ import annotations

import collections
import dataclasses
import json
import os
import traceback
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pydantic
import tensorflow as tf
from tfx import types
from tfx.dsl.components.base import base_beam_component, base_beam_executor, executor_spec
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.utils import io_utils

from common.errors import InputError
from common.progress import log
from components import artifacts
from components.live_model import judged_model, model_folder
from components.review import write_review
from evaluation.comparison import Comparison
from evaluation.data_gate.label_agreement import count_confusions
from evaluation.gate import Evidence
from evaluation.judged_model import JudgedModel
from evaluation.must_pass import read_must_pass
from evaluation.paired import PairedComparison
from evaluation.settings import GateSettings
from models.inference.predictor import latency_ms
from models.training.distillation import Teacher
from preprocessing.features import SLICE_PREFIX, TEXTS
from preprocessing.settings import DataSettings
from registry.serving_folder import DETAILS

# The features of the scores: the candidate's, and the live model's or else the trivial model's.
SCORE, REFERENCE = "score", "reference"
# TFMA spends a millisecond on each example, so rows that are alike in all of these are one, with a weight.
WEIGHT = "weight"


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
        folder, examples = model_folder(input_dict["model"][0]), input_dict["examples"][0].uri
        candidate = judged_model(folder, self._beam_pipeline_args, scores.uri, {})
        live = judged_model(
            model_folder(input_dict["live"][0]), self._beam_pipeline_args, scores.uri, settings.label_map
        )
        assert candidate
        manifest = candidate.manifest
        names = [
            *TEXTS[: len(manifest["data"]["columns"]["text"])],
            *(SLICE_PREFIX + one for one in settings.slices),
        ]
        test = artifacts.read_columns(examples, "test", dict.fromkeys(names, tf.string))
        test |= artifacts.read_index(examples, "test").to_pydict()

        # A live model with another task or other inputs cannot be compared. Only --force gets that far.
        other = live if live and live.does_same_job(manifest) else None
        comparison = Comparison.of(candidate, other, test, config["positive_class"])
        comparison = comparison or Comparison.of(candidate, None, test, config["positive_class"])
        if not comparison:
            raise InputError(
                "The model that training started from had learnt every test row, so the result cannot be "
                "judged. Give test rows that it has not seen, or leave out --warm-start or change --encoder."
            )
        served = {name: comparison.rows[name] for name in manifest["inputs"]}
        evidence = dataclasses.replace(
            comparison.evidence(manifest, live.manifest if live else None),
            live_saw_every_row=comparison.other is not other,
            must_pass_failures=_must_pass(config["must_pass"], settings, candidate),
            latency_ms=latency_ms(folder, served) if config["timed"] else None,
            against_teacher=manifest["teacher"] and self._against_teacher(comparison, manifest, scores.uri),
        )

        review = os.path.join(scores.uri, artifacts.REVIEW)
        try:
            write_review(review, examples, folder, manifest, comparison)
        # The verdict needs none of it, and an unattended run must not lose a good model to a table.
        except Exception as error:
            traceback.print_exception(error)
            log.warning("The report will lack its details (%s); the log says why.", type(error).__name__)
            artifacts.write_json(review, DETAILS, {})
        slices = {SLICE_PREFIX + kind: values for kind, values in comparison.slice_values().items()}
        table = _weighted(
            {SCORE: comparison.scores.tolist(), REFERENCE: comparison.reference_scores.tolist()} | slices
        )
        artifacts.write_examples(artifacts.split_folder(scores.uri, "test"), 0, table)
        artifacts.describe_examples(scores, ["test"])
        results = {
            "evidence": pydantic.TypeAdapter(Evidence).dump_python(evidence),
            "overall": comparison.overall.figures(),
            "slices": list(slices),
            "confusions": count_confusions(
                comparison.task.prediction_records(comparison.predictions, comparison.rows)
            ),
            "notes": comparison.notes(),
        }
        artifacts.write_json(scores.uri, artifacts.RESULTS, results)

    def _against_teacher(
        self, comparison: Comparison, manifest: dict[str, Any], scratch: str
    ) -> PairedComparison:
        # Beam's workers can reach the artifacts, but perhaps not the teacher.
        folder = os.path.join(scratch, "teacher")
        io_utils.copy_dir(str(Teacher(manifest["teacher"]["name"]).version.path), folder)
        teacher = judged_model(folder, self._beam_pipeline_args, scratch, {})
        assert teacher
        scores = comparison.task.row_scores(teacher.predict(comparison.rows), comparison.rows)
        io_utils.delete_dir(folder)
        return PairedComparison.of(comparison.scores, scores)


class Predict(base_beam_component.BaseBeamComponent):
    SPEC_CLASS = Spec
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)

    def __init__(
        self, settings: DataSettings, gate: GateSettings, digest: str, **inputs: types.Channel
    ) -> None:
        """`digest` stands for the content of the must-pass file."""
        wanted = {
            "must_pass": gate.must_pass,
            "timed": bool(gate.max_latency_ms),
            "positive_class": gate.positive_class,
        }
        config = json.dumps({"data": settings.model_dump(), **wanted})
        scores = types.Channel(type=standard_artifacts.Examples)
        super().__init__(Spec(config=config, digest=digest, scores=scores, **inputs))


def _weighted(columns: dict[str, list[Any]]) -> pa.Table:
    counts = collections.Counter(zip(*columns.values(), strict=True))
    table = dict(zip(columns, map(list, zip(*counts, strict=True)), strict=True)) | {
        WEIGHT: list(counts.values())
    }
    return pa.table(table | {name: np.array(table[name], np.float32) for name in (SCORE, REFERENCE, WEIGHT)})


def _must_pass(path: str | None, settings: DataSettings, model: JudgedModel) -> list[int]:
    """The lines of the must-pass file that the candidate gets wrong."""
    if not path:
        return []
    task, rows = model.task, read_must_pass(path, settings, model.manifest["task"]).rows.to_pydict()
    scores = task.row_scores(model.predict(rows), rows)
    return [line for line, score in zip(rows["line"], scores, strict=True) if score < task.pass_mark]
