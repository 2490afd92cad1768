"""The data gate: reports TFDV's anomalies, drift and changed labels, and stops the run on severe findings.

TFX's ExampleValidator only records anomalies. It never fails a run, so this component does.
"""

import dataclasses
import json
import os
from collections.abc import Iterator
from typing import Any, ClassVar

from tensorflow_metadata.proto.v0 import anomalies_pb2
from tfx import types
from tfx.dsl.components.base import base_beam_component, base_beam_executor, executor_spec
from tfx.types import artifact_utils, standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.utils import io_utils

from common.errors import DataRejected
from common.progress import log
from components import artifacts
from components.artifacts import Artifacts
from components.live_model import load_live
from evaluation.data_gate.checks import LabelledRows, check_data, check_gate_settings
from evaluation.data_gate.finding import Finding
from evaluation.settings import GateSettings
from models.tasks import task_for
from preprocessing.features import LABEL, TEXT_COLUMNS
from preprocessing.hashing import SPLITS
from preprocessing.settings import DataSettings
from registry.records import JobProfile

# TFDV infers a domain for each string feature from the training split, such as "only integers". Our strings
# are free text however they look, so a value outside the domain is reported but does not stop the run.
_VALUE_ANOMALIES = ("ENUM_TYPE_", "BOOL_TYPE_", "INT_TYPE_", "FLOAT_TYPE_")


class Spec(types.ComponentSpec):
    PARAMETERS: ClassVar = {"config": ExecutionParameter(type=str)}
    INPUTS: ClassVar = {
        "examples": ChannelParameter(type=standard_artifacts.Examples),
        "anomalies": ChannelParameter(type=standard_artifacts.ExampleAnomalies),
        "profile": ChannelParameter(type=standard_artifacts.HyperParameters),
        "live": ChannelParameter(type=standard_artifacts.Model),
    }
    OUTPUTS: ClassVar = {"findings": ChannelParameter(type=standard_artifacts.ExampleAnomalies)}


class Executor(base_beam_executor.BaseBeamExecutor):
    def Do(self, input_dict: Artifacts, output_dict: Artifacts, exec_properties: dict[str, Any]) -> None:
        config, [output] = json.loads(exec_properties["config"]), output_dict["findings"]
        gate, examples = GateSettings.model_validate(config["gate"]), input_dict["examples"][0].uri
        profile = artifacts.read_record(JobProfile, input_dict["profile"][0].uri, artifacts.PROFILE)
        check_gate_settings(task_for(profile), gate)

        rows = LabelledRows.of(
            {split: artifacts.read_index(examples, split) for split in SPLITS},
            lambda split, numbers: artifacts.read_strings(
                examples, split, profile.data.text_features, numbers
            ),
        )
        live = load_live(input_dict["live"][0], self._beam_pipeline_args, output.uri, config["label_map"])
        findings, record = check_data(profile, rows, live, config["allow_leaks"])
        findings += _tfdv_findings(input_dict["anomalies"][0])
        severe = [finding.message for finding in findings if finding.severe]
        if severe and not gate.force:
            raise DataRejected(severe)
        for finding in findings:
            log.info("%s", finding.message)
        artifacts.write_json(output.uri, artifacts.FINDINGS, list(map(dataclasses.asdict, findings)))
        io_utils.write_bytes_file(os.path.join(output.uri, artifacts.LABELS), record.to_bytes())


class DataGate(base_beam_component.BaseBeamComponent):
    SPEC_CLASS = Spec
    EXECUTOR_SPEC = executor_spec.BeamExecutorSpec(Executor)

    def __init__(self, data: DataSettings, gate: GateSettings, **inputs: types.Channel) -> None:
        config = {"gate": gate.model_dump(), "label_map": data.label_map, "allow_leaks": data.allow_leaks}
        findings = types.Channel(type=standard_artifacts.ExampleAnomalies)
        super().__init__(Spec(config=json.dumps(config), findings=findings, **inputs))


def _tfdv_findings(artifact: types.Artifact) -> Iterator[Finding]:
    for split in artifact_utils.decode_split_names(artifact.split_names):
        path = os.path.join(artifacts.split_folder(artifact.uri, split), "SchemaDiff.pb")
        anomalies = anomalies_pb2.Anomalies.FromString(io_utils.read_bytes_file(path))
        for feature, anomaly in anomalies.anomaly_info.items():
            kinds = [anomalies_pb2.AnomalyInfo.Type.Name(reason.type) for reason in anomaly.reason]
            mild = all(kind.startswith(_VALUE_ANOMALIES) for kind in kinds)
            # With under 100 distinct texts or labels, TFDV flags any new one. ExampleGen checks the labels.
            if not (mild and feature in (*TEXT_COLUMNS, LABEL)):
                remedy = "" if mild else " Check that the files of all splits have the same columns."
                message = f"TFDV, {split} split, {feature}: {anomaly.short_description}.{remedy}"
                yield Finding(message, severe=not mild)
