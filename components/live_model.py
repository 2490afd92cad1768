"""LiveModel: outputs the version that is being served, which may not be the last one blessed."""

import functools
import os
from collections.abc import Sequence

from tfx import types
from tfx.dsl.component.experimental.annotations import OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.types.standard_artifacts import Model
from tfx.utils import path_utils

from common.storage import copy_folder, exists, local_folder
from components import artifacts
from components.scoring import score_on_beam
from evaluation.evaluated_model import EvaluatedModel
from models.inference import predictor
from models.inference.chunks import concatenate_predictions
from models.inference.decoders import Predictions
from preprocessing.label_names import LabelMap
from preprocessing.labels.base import Rows
from registry.records import CandidateManifest, Manifest
from registry.serving_folder import DAMAGED_DIGEST_PREFIX, ServingFolder
from registry.versions import MANIFEST, read_verified

_LIVE = "live.json"


@component
def LiveModel(model: OutputArtifact[Model], out: Parameter[str], digest: Parameter[str]) -> None:
    """`digest` describes the serving folder's state, so that a change there invalidates TFX's cache."""
    serving = ServingFolder(out)
    live = serving.live()
    # Kubeflow passes on only files, so the artifact needs one even when there is no live model.
    artifacts.write_json(model.uri, _LIVE, {"version": live})
    # A forced run treats a damaged live version as absent, and replaces it.
    if live is not None and not digest.startswith(DAMAGED_DIGEST_PREFIX):
        read_verified(serving.folder(live))
        with local_folder(serving.folder(live)) as folder:
            copy_folder(str(folder), model_folder(model))


def live_version(model: types.Artifact) -> int | None:
    version: int | None = artifacts.read_json(model.uri, _LIVE)["version"]
    return version


def model_folder(model: types.Artifact) -> str:
    return str(path_utils.serving_model_dir(model.uri))


def read_live_manifest(folder: str | None) -> Manifest | None:
    """Returns the manifest in LiveModel's output, or None if it found no model."""
    if folder and exists(os.path.join(folder, MANIFEST)):
        return artifacts.read_record(Manifest, folder, MANIFEST)
    return None


def load_live(
    live: types.Artifact, beam_args: Sequence[str], scratch: str, label_map: dict[str, str | None]
) -> EvaluatedModel[Manifest] | None:
    manifest = read_live_manifest(folder := model_folder(live))
    return load_model(manifest, folder, beam_args, scratch, label_map) if manifest else None


def load_model[M: CandidateManifest](
    manifest: M, folder: str, beam_args: Sequence[str], scratch: str, label_map: dict[str, str | None]
) -> EvaluatedModel[M]:
    """Returns the model in `folder`, which predicts on Beam."""

    def call_signature(texts: Rows, signature: str) -> Predictions:
        predict = functools.partial(predictor.predict, folder, signature=signature)
        return concatenate_predictions(score_on_beam(predict, texts, beam_args, scratch))

    return EvaluatedModel.load(manifest, folder, call_signature, LabelMap(label_map))
