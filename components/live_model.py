"""LiveModel: the version that is really being served, which may not be the last one blessed."""

import io
import os
from typing import Any

import numpy as np
from tfx import types
from tfx.dsl.component.experimental.annotations import OutputArtifact, Parameter
from tfx.dsl.component.experimental.decorators import component
from tfx.dsl.io import fileio
from tfx.types.standard_artifacts import Model
from tfx.utils import io_utils, path_utils

from components import artifacts
from components.serving_folder import TRAINED_ROWS, ServingFolder
from models.versions import MANIFEST
from preprocessing.places import on_disk


@component
def LiveModel(model: OutputArtifact[Model], out: Parameter[str], digest: Parameter[str]) -> None:
    """`digest` stands for the serving folder's state, which TFX's cache cannot see."""
    serving = ServingFolder(out)
    live = serving.live()
    # Kubeflow keeps files only, so even "no model" must be one.
    artifacts.write_json(model.uri, "live.json", {"version": live})
    if live is not None:
        serving.manifest(live)  # refuses a folder that is not ours
        with on_disk(serving.folder(live)) as folder:
            io_utils.copy_dir(str(folder), model_folder(model))


def model_folder(model: types.Artifact) -> str:
    return path_utils.serving_model_dir(model.uri)


def manifest_in(folder: str | None) -> dict[str, Any] | None:
    """None for the folder of an empty LiveModel."""
    return (
        artifacts.read_json(folder, MANIFEST)
        if folder and fileio.exists(os.path.join(folder, MANIFEST))
        else None
    )


def trained_rows(folder: str) -> np.ndarray:
    return np.load(io.BytesIO(io_utils.read_bytes_file(os.path.join(folder, TRAINED_ROWS))))
