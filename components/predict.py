"""Predict: runs the exported candidate and the live model on the raw test texts, and scores each row."""

import collections
import dataclasses
import json
import os
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from tfx import types
from tfx.dsl.components.base import base_beam_component, base_beam_executor, executor_spec
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.utils import io_utils

from components import artifacts
from components.artifacts import Artifacts
from components.live_model import load_live, load_model, model_folder
from components.review import write_review
from evaluation.candidate import Measurements, compare_with_teacher, evaluate_candidate, must_pass_failures
from evaluation.comparison import Comparison
from evaluation.paired import PairedComparison
from evaluation.settings import GateSettings
from models.encoders.checkpoint import open_teacher
from models.inference.predictor import latency_ms
from preprocessing.features import SLICE_PREFIX
from preprocessing.settings import DataSettings
from registry.records import CandidateManifest
from registry.versions import MANIFEST

# The output's features: the candidate's row score, and the live model's (or else the trivial model's).
SCORE, REFERENCE = "score", "reference"
# TFMA takes a millisecond per example, so rows with equal scores and slices become one weighted example.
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
    def Do(self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: dict[str, Any]) -> None:
        config, [scores] = json.loads(exec_properties["config"]), output_dict["scores"]
        settings = DataSettings.model_validate(config["data"])
        folder, examples = model_folder(input_dict["model"][0]), input_dict["examples"][0].uri
        beam_args = self._beam_pipeline_args
        manifest = artifacts.read_record(CandidateManifest, folder, MANIFEST)
        candidate = load_model(manifest, folder, beam_args, scores.uri, {})
        live = load_live(input_dict["live"][0], beam_args, scores.uri, settings.label_map)
        slice_names = [SLICE_PREFIX + column for column in settings.slices]
        test_rows = artifacts.read_rows(examples, "test", [*manifest.data.text_features, *slice_names])

        comparison, evidence = evaluate_candidate(candidate, live, test_rows, config["positive_class"])
        must_pass, inputs = config["must_pass"], {name: comparison.rows[name] for name in manifest.inputs}
        teacher = manifest.teacher
        evidence = dataclasses.replace(
            evidence,
            must_pass_failures=must_pass_failures(candidate, must_pass, settings) if must_pass else [],
            latency_ms=latency_ms(folder, inputs) if config["timed"] else None,
            against_teacher=self._against_teacher(comparison, teacher.name, scores.uri) if teacher else None,
        )

        write_review(os.path.join(scores.uri, artifacts.REVIEW), examples, folder, manifest, comparison)
        slices = {SLICE_PREFIX + kind: values for kind, values in comparison.slice_values().items()}
        row_scores = {SCORE: comparison.scores.tolist(), REFERENCE: comparison.reference_scores.tolist()}
        table = _merge_equal_rows(row_scores | slices)
        artifacts.write_examples(artifacts.split_folder(scores.uri, "test"), 0, table)
        artifacts.set_examples_properties(scores, ["test"])
        measured = Measurements.of(comparison, evidence, list(slices))
        artifacts.write_json(scores.uri, artifacts.RESULTS, measured.to_json())

    def _against_teacher(self, comparison: Comparison, name: str, scratch: str) -> PairedComparison:
        # The teacher is copied because Beam's workers can reach the artifacts, but perhaps not its folder.
        version, folder = open_teacher(name), os.path.join(scratch, "teacher")
        io_utils.copy_dir(str(version.path), folder)
        teacher = load_model(version.manifest, folder, self._beam_pipeline_args, scratch, {})
        paired = compare_with_teacher(comparison, teacher)
        io_utils.delete_dir(folder)
        return paired


class Predict(base_beam_component.BaseBeamComponent):
    SPEC_CLASS = Spec
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)

    def __init__(
        self, settings: DataSettings, gate: GateSettings, digest: str, **inputs: types.Channel
    ) -> None:
        """`digest` is a hash of the must-pass file, so that a change in it invalidates TFX's cache."""
        # Only these gate settings are passed, so changing a floor does not run the models again.
        config = {
            "data": settings.model_dump(),
            "must_pass": gate.must_pass,
            "timed": bool(gate.max_latency_ms),
            "positive_class": gate.positive_class,
        }
        scores = types.Channel(type=standard_artifacts.Examples)
        super().__init__(Spec(config=json.dumps(config), digest=digest, scores=scores, **inputs))


def _merge_equal_rows(columns: dict[str, list[Any]]) -> pa.Table:
    """Returns the distinct rows, each with its number of occurrences as its weight."""
    counts = collections.Counter(zip(*columns.values(), strict=True))
    table = dict(zip(columns, map(list, zip(*counts, strict=True)), strict=True))
    table[WEIGHT] = list(counts.values())
    return pa.table(table | {name: np.array(table[name], np.float32) for name in (SCORE, REFERENCE, WEIGHT)})
