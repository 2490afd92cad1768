"""The data gate: reports TFDV's anomalies and drift, and stops the run on severe ones.

ExampleValidator only records what it finds, and never fails.
"""

import dataclasses
import os
from collections.abc import Iterator

from tensorflow_metadata.proto.v0 import anomalies_pb2
from tfx import types
from tfx.dsl.component.experimental.annotations import InputArtifact, OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types import artifact_utils
from tfx.types.standard_artifacts import ExampleAnomalies, HyperParameters, Model
from tfx.utils import io_utils

from components import artifacts
from components.drift import Finding, drift
from components.live_model import manifest_in, model_folder
from preprocessing.errors import DataRejected
from preprocessing.features import LABEL, TEXTS
from preprocessing.progress import log

# TFDV guesses from the training split which strings a feature may hold, such as only numbers. Ours are names
# and texts whatever they look like, so an anomaly in their values is told, and stops nothing.
_VALUE_ANOMALIES = ("ENUM_TYPE_", "BOOL_TYPE_", "INT_TYPE_", "FLOAT_TYPE_")


@component
def DataGate(
    anomalies: InputArtifact[ExampleAnomalies],
    profile: InputArtifact[HyperParameters],
    live: InputArtifact[Model],
    findings: OutputArtifact[ExampleAnomalies],
    force: Parameter[int],
) -> None:
    found = list(_anomalies(anomalies))
    if manifest := manifest_in(model_folder(live)):
        found += drift(artifacts.read_json(profile.uri, artifacts.PROFILE), manifest)
    severe = [finding.message for finding in found if finding.severe]
    if severe and not force:
        raise DataRejected(severe)
    for finding in found:
        log.info("%s", finding.message)
    artifacts.write_json(findings.uri, artifacts.FINDINGS, [dataclasses.asdict(finding) for finding in found])


def _anomalies(artifact: types.Artifact) -> Iterator[Finding]:
    for split in artifact_utils.decode_split_names(artifact.split_names):
        path = os.path.join(artifacts.split_folder(artifact.uri, split), "SchemaDiff.pb")
        for feature, anomaly in anomalies_pb2.Anomalies.FromString(
            io_utils.read_bytes_file(path)
        ).anomaly_info.items():
            kinds = [anomalies_pb2.AnomalyInfo.Type.Name(reason.type) for reason in anomaly.reason]
            mild = all(kind.startswith(_VALUE_ANOMALIES) for kind in kinds)
            # TFDV takes fewer than 100 texts or labels for the only ones allowed. ExampleGen checks labels.
            if not (mild and feature in (*TEXTS, LABEL)):
                yield Finding(
                    f"TFDV, {split} split, {feature}: {anomaly.short_description}.", severe=not mild
                )
