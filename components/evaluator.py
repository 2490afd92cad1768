"""TFX's Evaluator: TFMA averages Predict's row scores by slice, and the gate's rules give the verdict.

No TFMA threshold is set, because `metrics_validator.validate_metrics` compares only point estimates.
"""

import json
import os
from collections.abc import Iterable
from typing import Any, ClassVar

import tensorflow_model_analysis as tfma
from tfx import types
from tfx.components.evaluator import component, constants, executor
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.types.standard_component_specs import EvaluatorSpec
from tfx.utils import proto_utils

from components import artifacts
from components.artifacts import Artifacts
from components.live_model import live_version, model_folder, read_live_manifest
from components.predict import REFERENCE, SCORE, WEIGHT
from components.review import write_review
from evaluation.candidate import apply_gate, gather_evidence
from evaluation.model_outputs import ModelOutputs
from evaluation.paired import PairedComparison
from evaluation.settings import GateSettings
from models.tasks import task_for
from preprocessing.features import SLICE_PREFIX
from registry.records import CandidateManifest
from registry.versions import MANIFEST

# The TFMA metric for each field of PairedComparison. TFMA is given the reference model's row score as the
# label, and the candidate's as the prediction.
_METRICS = {
    "rows": "ExampleCount",
    "score": "MeanPrediction",
    "reference": "MeanLabel",
    "disagreement": "MeanSquaredError",
}


class Spec(EvaluatorSpec):
    PARAMETERS: ClassVar = EvaluatorSpec.PARAMETERS | {"settings": ExecutionParameter(type=str)}
    INPUTS: ClassVar = EvaluatorSpec.INPUTS | {
        "findings": ChannelParameter(type=standard_artifacts.ExampleAnomalies),
        "raw_examples": ChannelParameter(type=standard_artifacts.Examples),  # for the suspect labels' texts
    }


class Executor(executor.Executor):
    def Do(self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: dict[str, Any]) -> None:
        settings = GateSettings.model_validate_json(exec_properties["settings"])
        [scores], [findings] = input_dict["examples"], input_dict["findings"]
        [model], [live] = input_dict["model"], input_dict["baseline_model"]
        [evaluation], [blessing] = output_dict["evaluation"], output_dict["blessing"]
        manifest = artifacts.read_record(CandidateManifest, model_folder(model), MANIFEST)
        task = task_for(manifest).with_positive_class(settings.positive_class)
        outputs = ModelOutputs.from_bytes(artifacts.read(scores.uri, artifacts.PREDICTIONS), task)
        config = proto_utils.proto_to_json(_eval_config(outputs.comparison.slice_values()))
        inputs = {"examples": [scores], "model": [model]}
        super().Do(inputs, output_dict, exec_properties | {"eval_config": config})

        notes = [
            "Forced, although: " * finding["severe"] + finding["message"]
            for finding in artifacts.read_json(findings.uri, artifacts.FINDINGS)
        ]
        notes += outputs.comparison.notes() + manifest.training.collapses
        live_manifest = read_live_manifest(model_folder(live))
        evidence = gather_evidence(outputs, _read_slices(evaluation.uri), manifest, live_manifest)
        verdict = apply_gate(evidence, outputs.comparison, settings, notes, live_version(live))
        artifacts.write_json(blessing.uri, artifacts.VERDICT, verdict.to_json())
        review, raw_examples = os.path.join(blessing.uri, artifacts.REVIEW), input_dict["raw_examples"][0].uri
        write_review(review, raw_examples, model_folder(model), manifest, outputs)
        # Pusher has no channel from DataGate, so the label record is copied into the blessing.
        artifacts.write(blessing.uri, artifacts.LABELS, artifacts.read(findings.uri, artifacts.LABELS))
        blessed = settings.force or not verdict.gate.faults
        marker = constants.BLESSED_FILE_NAME if blessed else constants.NOT_BLESSED_FILE_NAME
        artifacts.write(blessing.uri, marker, b"")
        blessing.set_int_custom_property(constants.ARTIFACT_PROPERTY_BLESSED_KEY, int(blessed))


class Evaluator(component.Evaluator):
    SPEC_CLASS = Spec
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)

    def __init__(self, settings: GateSettings, **inputs: types.Channel) -> None:
        spec = Spec(
            settings=settings.model_dump_json(),
            example_splits=json.dumps(["test"]),
            evaluation=types.Channel(type=standard_artifacts.ModelEvaluation),
            blessing=types.Channel(type=standard_artifacts.ModelBlessing),
            **inputs,
        )
        # The parent's constructor is skipped because it always builds the standard EvaluatorSpec.
        base_beam_component.BaseBeamComponent.__init__(self, spec)


def _eval_config(slice_kinds: Iterable[str]) -> tfma.EvalConfig:
    metrics = [
        tfma.MetricConfig(class_name=kind, config=json.dumps({"name": name}))
        for name, kind in _METRICS.items()
    ]
    slices = [tfma.SlicingSpec(feature_keys=[SLICE_PREFIX + kind]) for kind in slice_kinds]
    features = {"prediction_key": SCORE, "label_key": REFERENCE, "example_weight_key": WEIGHT}
    return tfma.EvalConfig(
        # With this model type, `model_eval_lib.default_extractors` loads no model.
        model_specs=[tfma.ModelSpec(model_type="materialized_prediction", **features)],
        metrics_specs=[tfma.MetricsSpec(metrics=metrics, example_weights={"weighted": True})],
        slicing_specs=[tfma.SlicingSpec(), *slices],
    )


def _read_slices(evaluation_uri: str) -> dict[tuple[str, str], PairedComparison]:
    slices = {}
    for record in tfma.load_metrics(evaluation_uri):
        values = {pair.key.name: pair.value.double_value.value for pair in record.metric_keys_and_values}
        key = [
            (part.column.removeprefix(SLICE_PREFIX), part.bytes_value.decode())
            for part in record.slice_key.single_slice_keys
        ]
        if key:  # the overall slice has an empty key
            slices[key[0]] = PairedComparison(**values | {"rows": int(values["rows"])})
    return dict(sorted(slices.items()))
