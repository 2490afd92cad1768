"""The data gate: reports TFDV's anomalies, drift and changed labels, and stops the run on severe findings.

TFX's ExampleValidator only records anomalies. It never fails a run, so this component does.
"""

import dataclasses
from collections.abc import Iterator

from tensorflow_metadata.proto.v0 import anomalies_pb2
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types import artifact_utils
from tfx.types.standard_artifacts import ExampleAnomalies, Examples, HyperParameters, Model

from common.errors import DataRejected
from common.progress import log
from components import artifacts
from components.artifacts import BeamPipeline
from components.beam_map import beam_args_of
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


@component(use_beam=True)
def DataGate(
    examples: InputArtifact[Examples],
    anomalies: InputArtifact[ExampleAnomalies],
    profile: InputArtifact[HyperParameters],
    live: InputArtifact[Model],
    findings: OutputArtifact[ExampleAnomalies],
    data_settings: Parameter[str],
    gate_settings: Parameter[str],
    beam_pipeline: BeamPipeline = None,
) -> None:
    data = DataSettings.model_validate_json(data_settings)
    gate = GateSettings.model_validate_json(gate_settings)
    job = artifacts.read_record(JobProfile, profile.uri, artifacts.PROFILE)
    check_gate_settings(task_for(job), gate)

    rows = LabelledRows.of(
        {split: artifacts.read_index(examples.uri, split) for split in SPLITS},
        lambda split, numbers: artifacts.read_strings(examples.uri, split, job.data.text_features, numbers),
    )
    live_model = load_live(live, beam_args_of(beam_pipeline), findings.uri, data.label_map)
    found, record = check_data(job, rows, live_model, data.allow_leaks)
    found += _tfdv_findings(anomalies)
    severe = [finding.message for finding in found if finding.severe]
    if severe and not gate.force:
        raise DataRejected(severe)
    for finding in found:
        log.info("%s", finding.message)
    artifacts.write_json(findings.uri, artifacts.FINDINGS, list(map(dataclasses.asdict, found)))
    artifacts.write(findings.uri, artifacts.LABELS, record.to_bytes())


def _tfdv_findings(artifact: ExampleAnomalies) -> Iterator[Finding]:
    for split in artifact_utils.decode_split_names(artifact.split_names):
        content = artifacts.read(artifacts.split_folder(artifact.uri, split), "SchemaDiff.pb")
        for feature, anomaly in anomalies_pb2.Anomalies.FromString(content).anomaly_info.items():
            kinds = [anomalies_pb2.AnomalyInfo.Type.Name(reason.type) for reason in anomaly.reason]
            mild = all(kind.startswith(_VALUE_ANOMALIES) for kind in kinds)
            # With under 100 distinct texts or labels, TFDV flags any new one. ExampleGen checks the labels.
            if not (mild and feature in (*TEXT_COLUMNS, LABEL)):
                remedy = "" if mild else " Check that the files of all splits have the same columns."
                message = f"TFDV, {split} split, {feature}: {anomaly.short_description}.{remedy}"
                yield Finding(message, severe=not mild)
