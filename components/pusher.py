"""TFX's Pusher with an atomic executor. The standard one copies straight into the serving folder."""

import json
import os
from typing import Any, ClassVar

from tfx import types
from tfx.components.pusher import component, executor
from tfx.dsl.components.base import base_component, executor_spec
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter
from tfx.types.standard_component_specs import PusherSpec

from common import integrity
from common.storage import atomic_write, read_file_or_none, storage_path
from components import artifacts
from components.artifacts import Artifacts
from components.onnx_model import read_onnx_files, read_onnx_match
from evaluation.model_card import model_card
from registry.push_check import check_in_fresh_process
from registry.records import CandidateManifest, Decision, Evaluation, Manifest, OnnxRuntimeMatch
from registry.serving_folder import DAMAGED_DIGEST_PREFIX, DETAILS, SUSPECT_LABELS, ServingFolder
from registry.versions import LABEL_RECORD, MANIFEST, MODEL_CARD


class Executor(executor.Executor):
    def Do(self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: dict[str, Any]) -> None:
        config, [pushed] = json.loads(exec_properties["custom_config"]), output_dict["pushed_model"]
        serving, model = ServingFolder(config["out"]), self.GetModelPath(input_dict)
        candidate = artifacts.read_record(CandidateManifest, model, MANIFEST)
        blessing = input_dict["model_blessing"][0].uri
        verdict = artifacts.read_record(Evaluation, blessing, artifacts.VERDICT)
        gate, live_version = verdict.gate, verdict.gate.live_version
        serving.require_live(live_version)
        review, run_folder = os.path.join(blessing, artifacts.REVIEW), serving.run_folder(config["run"])
        integrity.write_json(run_folder / DETAILS, artifacts.read_json(review, DETAILS))
        if suspects := read_file_or_none(os.path.join(review, SUSPECT_LABELS)):
            with atomic_write(run_folder / SUSPECT_LABELS) as file:
                file.write(suspects)

        version, onnx_uri = None, input_dict["onnx_model"][0].uri
        onnx = read_onnx_match(onnx_uri)
        live_is_intact = not config["live"].startswith(DAMAGED_DIGEST_PREFIX)
        if not self.CheckBlessing(input_dict):
            status, reasons = "rejected", gate.faults
        elif live_version and live_is_intact and _is_same(serving.manifest(live_version), candidate, onnx):
            status, reasons = "unchanged", ["The candidate is the model that is live already."]
        else:
            status = "pushed"
            reasons = [f"Forced, although: {failure}" for failure in gate.faults] + gate.merits
            # Pushing a model that was rolled back takes it off the list of withdrawn models.
            withdrawn = {
                key: digest for key, digest in serving.withdrawn().items() if digest != candidate.material
            }
            additions = verdict.to_json() | {"settings": config["settings"], "withdrawn": withdrawn}
            additions["onnx"] = onnx
            manifest = Manifest(**candidate.to_json() | additions)
            labels = artifacts.read(blessing, artifacts.LABELS)
            files = {MODEL_CARD: model_card(manifest).encode(), LABEL_RECORD: labels}
            files |= read_onnx_files(onnx_uri) if onnx else {}
            version = serving.push(
                storage_path(model), manifest, over=live_version, files=files, check=check_in_fresh_process
            )
        self._mark_output(pushed, serving, version)
        decision = Decision(
            status=status,
            reasons=reasons + gate.notes,
            **{key: config[key] for key in ("digest", "run", "settings")},
            **verdict.to_json("confusions"),
            training=candidate.training,
            data=candidate.data,
            tokens=candidate.tokens,
            rows=candidate.data.rows,
        )
        artifacts.write_json(pushed.uri, artifacts.DECISION, decision.to_json())
        serving.record(decision)

    def _mark_output(self, pushed: types.Artifact, serving: ServingFolder, version: int | None) -> None:
        """Sets the standard properties of a PushedModel, which only TFX's private methods know."""
        if version is None:
            self._MarkNotPushed(pushed)
        else:
            self._MarkPushed(pushed, str(serving.folder(version)), str(version))


def _is_same(live: Manifest, candidate: CandidateManifest, onnx: OnnxRuntimeMatch | None) -> bool:
    """A live model is pushed again if its int8 form no longer matches, as after a new must-pass example."""
    was_int8, is_int8 = (match and match.precision == "int8" for match in (live.onnx, onnx))
    return live.model_id == candidate.model_id and bool(is_int8 or not was_int8)


class Spec(PusherSpec):
    INPUTS: ClassVar = PusherSpec.INPUTS | {"onnx_model": ChannelParameter(type=standard_artifacts.Model)}


class Pusher(component.Pusher):
    SPEC_CLASS = Spec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(Executor)

    def __init__(self, config: dict[str, Any], **inputs: types.Channel) -> None:
        pushed_model = types.Channel(type=standard_artifacts.PushedModel)
        spec = Spec(custom_config=json.dumps(config, sort_keys=True), pushed_model=pushed_model, **inputs)
        # The parent's constructor is skipped because it always builds the standard PusherSpec.
        base_component.BaseComponent.__init__(self, spec)
