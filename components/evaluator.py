"""TFX's Evaluator: TFMA slices Predict's scores, and the gate judges what it finds.

TFMA's own thresholds compare point estimates only (`metrics_validator.validate_metrics`), so none is set.
"""

from __future__ import annotations

import dataclasses
import json
import os
from typing import Any, ClassVar

import tensorflow_model_analysis as tfma
from tfx import types
from tfx.components.evaluator import component, constants, executor
from tfx.dsl.components.base import base_beam_component, executor_spec
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.types.standard_component_specs import EvaluatorSpec
from tfx.utils import io_utils, proto_utils

from components import artifacts
from components.gate import Evidence, Paired, judge
from components.live_model import manifest_in, model_folder
from components.predict import KNOWN, REFERENCE, SCORE, WEIGHT
from components.settings import GateSettings
from models.tasks import task_for
from models.versions import MANIFEST
from preprocessing.features import SLICE_PREFIX

_HARDER = 1.1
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
        live = manifest_in(model_folder(input_dict["baseline_model"][0]))
        config = proto_utils.proto_to_json(_eval_config(results["slices"]))
        inputs = {name: input_dict[name] for name in ("examples", "model")}
        super().Do(inputs, output_dict, exec_properties | {"eval_config": config})

        overall, slices = _read_slices(output_dict["evaluation"][0].uri)
        task, known = task_for(manifest), slices.get(KNOWN)
        slices = {key: paired for key, paired in slices.items() if key[0] != KNOWN[0]}
        evidence = Evidence(
            metric=task.headline,
            metrics=results["metrics"],
            trivial_model=task.trivial_model + ", with rows weighted" * results["weighted"],
            against_trivial=Paired(**results["trivial"]),
            against_live=known,
            against_teacher=results["teacher"] and Paired(**results["teacher"]),
            target_precision=task.options.get("target_precision"),
            answered=results["answered"] and Paired(**results["answered"]),
            latency_ms=results["latency_ms"],
            slices=slices,
            shortfall=live["gate"]["shortfall"] if live else 0.0,
            live_record=_record(live, task.difficulty(overall.rows)) if results["compared"] else None,
        )
        verdict = judge(evidence, settings)
        if lines := results["must_pass_failures"]:
            verdict.faults.append(
                f"It fails the must-pass examples on lines {str(lines)[1:-1]} of {settings.must_pass}."
            )
        if live and manifest["material"] in live["withdrawn"].values():
            verdict.faults.append("A model trained on these very rows and settings was rolled back.")
        if results["live_saw_every_row"]:
            verdict.faults.append(
                "The live model was trained on every test row, so it cannot be compared with."
            )

        notes = [
            finding["message"]
            for finding in artifacts.read_json(input_dict["findings"][0].uri, artifacts.FINDINGS)
        ]
        if seen := results["rows_seen_in_training"]:
            notes.append(f"{seen:,} test rows were left out, because the live model was trained on them.")
        blessed = settings.force or not verdict.faults
        if settings.force:
            verdict.shortfall = 0.0  # the user has accepted this model as the new standard
        [blessing] = output_dict["blessing"]
        record = {
            **dataclasses.asdict(verdict),
            "forced": settings.force,
            "notes": notes + manifest["training"]["collapses"],
            "live_version": live and live["version"],
            "reference": "live model" if results["compared"] else task.trivial_model,
            "metrics": results["metrics"],
            "overall": overall.figures(),
            "against_live": known and known.figures(),
            "slices": [
                {"by": kind, "value": value, **paired.figures()} for (kind, value), paired in slices.items()
            ],
        }
        artifacts.write_json(blessing.uri, artifacts.VERDICT, record)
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


def _record(live: Any, difficulty: float) -> tuple[int, float] | None:
    """The rows and score of the live version's own test, unless today's is harder by its very nature."""
    then = live["gate"]["overall"]
    comparable = difficulty <= _HARDER * task_for(live).difficulty(then["rows"])
    return (then["rows"], then["score"]) if comparable else None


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


def _read_slices(evaluation: str) -> tuple[Paired, dict[tuple[str, str], Paired]]:
    slices = {}
    for record in tfma.load_metrics(evaluation):
        values = {pair.key.name: pair.value.double_value.value for pair in record.metric_keys_and_values}
        key = [
            (part.column.removeprefix(SLICE_PREFIX), part.bytes_value.decode())
            for part in record.slice_key.single_slice_keys
        ]
        slices[key[0] if key else ("", "")] = Paired(**values | {"rows": int(values["rows"])})
    return slices.pop(("", "")), dict(sorted(slices.items()))
