"""Predict: runs the models on the raw test texts, and writes their predictions and each row's score."""

import collections
import json
from typing import Any

import numpy as np
import pyarrow as pa
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Examples, Model

from common.storage import copy_folder, scratch_folder
from components import artifacts
from components.artifacts import BeamPipeline
from components.beam_map import beam_args_of
from components.live_model import load_live, load_model, model_folder
from components.onnx_model import write_onnx_model
from components.review import baseline_predictions
from evaluation.comparison import Comparison
from evaluation.model_outputs import ModelOutputs
from evaluation.must_pass import read_must_pass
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


def predict_config(gate: GateSettings) -> str:
    """Returns the few gate settings that Predict needs, so that a new floor does not run the models again."""
    timed = bool(gate.max_latency_ms)
    return json.dumps({"must_pass": gate.must_pass, "timed": timed, "positive_class": gate.positive_class})


@component(use_beam=True)
def Predict(
    examples: InputArtifact[Examples],
    model: InputArtifact[Model],
    live: InputArtifact[Model],
    scores: OutputArtifact[Examples],
    onnx_model: OutputArtifact[Model],
    data_settings: Parameter[str],
    config: Parameter[str],
    digest: Parameter[str],
    beam_pipeline: BeamPipeline = None,
) -> None:
    """`digest` is a hash of the must-pass file, so that a change in it invalidates TFX's cache."""
    data, gate = DataSettings.model_validate_json(data_settings), json.loads(config)
    folder, beam_args = model_folder(model), beam_args_of(beam_pipeline)
    manifest = artifacts.read_record(CandidateManifest, folder, MANIFEST)
    candidate = load_model(manifest, folder, beam_args, scores.uri, {})
    live_model = load_live(live, beam_args, scores.uri, data.label_map)
    slice_names = [SLICE_PREFIX + column for column in data.slices]
    test_rows = artifacts.read_rows(examples.uri, "test", [*manifest.data.text_features, *slice_names])

    outputs = ModelOutputs.of(candidate, live_model, test_rows, gate["positive_class"])
    rows = outputs.comparison.rows
    if gate["must_pass"]:
        must_pass_rows = read_must_pass(gate["must_pass"], data, manifest.task).rows.to_pydict()
        outputs.must_pass = must_pass_rows, candidate.predict(must_pass_rows)
    if gate["timed"]:
        outputs.latency_ms = latency_ms(folder, {name: rows[name] for name in manifest.inputs})
    if manifest.teacher:
        teacher = open_teacher(manifest.teacher.name)
        # The teacher is copied because Beam's workers can reach the artifacts, but perhaps not its folder.
        with scratch_folder(scores.uri) as copy:
            copy_folder(str(teacher.path), copy)
            outputs.teacher = load_model(teacher.manifest, copy, beam_args, scores.uri, {}).predict(rows)
    outputs.baseline = baseline_predictions(examples.uri, manifest, outputs.comparison)
    write_onnx_model(onnx_model.uri, folder, manifest, examples.uri, outputs)

    artifacts.write(scores.uri, artifacts.PREDICTIONS, outputs.to_bytes())
    artifacts.write_examples(artifacts.split_folder(scores.uri, "test"), 0, _row_scores(outputs.comparison))
    artifacts.set_examples_properties(scores, ["test"])


def _row_scores(comparison: Comparison) -> pa.Table:
    """Returns the distinct rows of scores and slices, each with its number of occurrences as its weight."""
    columns: dict[str, list[Any]] = {SCORE: comparison.scores.tolist()}
    columns[REFERENCE] = comparison.reference_scores.tolist()
    columns |= {SLICE_PREFIX + kind: values for kind, values in comparison.slice_values().items()}
    counts = collections.Counter(zip(*columns.values(), strict=True))
    table = dict(zip(columns, map(list, zip(*counts, strict=True)), strict=True))
    table[WEIGHT] = list(counts.values())
    return pa.table(table | {name: np.array(table[name], np.float32) for name in (SCORE, REFERENCE, WEIGHT)})
