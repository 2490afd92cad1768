"""TFX's Evaluator: TFMA slices Predict's scores, and the gate judges what it finds.

TFMA's own thresholds compare point estimates only (`metrics_validator.validate_metrics`), so none is set.
"""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any, ClassVar

import pydantic
import tensorflow_model_analysis as tfma
from tfx import types
from tfx.components.evaluator import component, constants, executor
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.types.standard_component_specs import EvaluatorSpec
from tfx.utils import io_utils, proto_utils

from components import artifacts
from components.live_model import live_version, model_folder
from components.predict import REFERENCE, SCORE, WEIGHT
from evaluation.comparison import slice_metrics
from evaluation.gate import Evidence, judge
from evaluation.paired import PairedComparison
from evaluation.settings import GateSettings
from preprocessing.features import SLICE_PREFIX
from registry.versions import MANIFEST

# TFMA takes the reference's score for the label and the candidate's for the prediction.
_METRICS = {
    "rows": "ExampleCount",
    "score": "MeanPrediction",
    "reference": "MeanLabel",
    "disagreement": "MeanSquaredError",
}


class Spec(EvaluatorSpec):
    PARAMETERS: ClassVar = EvaluatorSpec.PARAMETERS | {"settings": ExecutionParameter(type=str)}
    INPUTS: ClassVar = EvaluatorSpec.INPUTS | {
        "findings": ChannelParameter(type=standard_artifacts.ExampleAnomalies)
    }


class Executor(executor.Executor):
    def Do(
        self, input_dict: dict[str, Any], output_dict: dict[str, Any], exec_properties: dict[str, Any]
    ) -> None:
        settings = GateSettings.model_validate_json(exec_properties["settings"])
        results = artifacts.read_json(input_dict["examples"][0].uri, artifacts.RESULTS)
        manifest = artifacts.read_json(model_folder(input_dict["model"][0]), MANIFEST)
        config = proto_utils.proto_to_json(_eval_config(results["slices"]))
        inputs = {name: input_dict[name] for name in ("examples", "model")}
        super().Do(inputs, output_dict, exec_properties | {"eval_config": config})

        evidence = pydantic.TypeAdapter(Evidence).validate_python(results["evidence"])
        evidence = dataclasses.replace(evidence, slices=_read_slices(output_dict["evaluation"][0].uri))
        verdict, [blessing], [findings] = (
            judge(evidence, settings),
            output_dict["blessing"],
            input_dict["findings"],
        )
        blessed = settings.force or not verdict.faults
        if settings.force:
            verdict.shortfall = 0.0  # the user has accepted this model as the new standard
        notes = [
            "Forced, although: " * finding["severe"] + finding["message"]
            for finding in artifacts.read_json(findings.uri, artifacts.FINDINGS)
        ]
        gate = {
            **dataclasses.asdict(verdict),
            "forced": settings.force,
            "notes": notes + results["notes"] + manifest["training"]["collapses"],
            "live_version": live_version(input_dict["baseline_model"][0]),
            "reference": "live model" if evidence.against_live else evidence.trivial_model,
            "overall": results["overall"],
            "against_live": evidence.like_for_like and evidence.like_for_like.figures(),
            "slices": slice_metrics(evidence.slices),
        }
        record = {
            "metrics": evidence.metrics,
            "positive_class": evidence.positive_class,
            "confusions": results["confusions"],
        }
        artifacts.write_json(blessing.uri, artifacts.VERDICT, {"gate": gate, **record})
        io_utils.copy_file(*(os.path.join(one.uri, artifacts.LABELS) for one in (findings, blessing)))
        io_utils.copy_dir(
            *(os.path.join(one.uri, artifacts.REVIEW) for one in (input_dict["examples"][0], blessing))
        )
        artifacts.write_text(
            blessing.uri, constants.BLESSED_FILE_NAME if blessed else constants.NOT_BLESSED_FILE_NAME, ""
        )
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
        # The stock constructor can only build the stock spec.
        base_beam_component.BaseBeamComponent.__init__(self, spec)


def _eval_config(slices: list[str]) -> tfma.EvalConfig:
    metrics = [
        tfma.MetricConfig(class_name=kind, config=json.dumps({"name": name}))
        for name, kind in _METRICS.items()
    ]
    return tfma.EvalConfig(
        # With this model type, `model_eval_lib.default_extractors` loads no model.
        model_specs=[
            tfma.ModelSpec(
                model_type="materialized_prediction",
                prediction_key=SCORE,
                label_key=REFERENCE,
                example_weight_key=WEIGHT,
            )
        ],
        metrics_specs=[tfma.MetricsSpec(metrics=metrics, example_weights={"weighted": True})],
        slicing_specs=[tfma.SlicingSpec(), *(tfma.SlicingSpec(feature_keys=[name]) for name in slices)],
    )


def _read_slices(evaluation: str) -> dict[tuple[str, str], PairedComparison]:
    slices = {}
    for record in tfma.load_metrics(evaluation):
        values = {pair.key.name: pair.value.double_value.value for pair in record.metric_keys_and_values}
        key = [
            (part.column.removeprefix(SLICE_PREFIX), part.bytes_value.decode())
            for part in record.slice_key.single_slice_keys
        ]
        if key:
            slices[key[0]] = PairedComparison(**values | {"rows": int(values["rows"])})
    return dict(sorted(slices.items()))
