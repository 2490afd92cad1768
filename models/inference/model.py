"""A version in its fastest runtime. TensorFlow is imported only when the SavedModel is needed."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from common.storage import read_file
from models import cuda
from models.inference.chunks import TextColumns
from models.inference.decoders import DECODERS, Decoder, Predictions
from registry.records import CandidateManifest, Manifest
from registry.versions import MANIFEST, MODEL_FILES, ONNX_FOLDER

DEFAULT_SIGNATURE = "serving_default"
# A model that has early exits also has this signature, which takes none of them.
ALL_LAYERS_SIGNATURE = "all_layers"
# The files that either runtime loads.
RUNTIME_FILES = (*MODEL_FILES, ONNX_FOLDER)


def all_layers_signature(manifest: CandidateManifest) -> str:
    return ALL_LAYERS_SIGNATURE if manifest.training.early_exit else DEFAULT_SIGNATURE


def decoder_for(manifest: CandidateManifest) -> Decoder:
    if manifest.task in DECODERS:
        return DECODERS[manifest.task](manifest.labels, manifest.task_options)
    from models.tasks import task_for

    return task_for(manifest).head


class LoadedModel:
    def __init__(self, folder: str, manifest: Manifest, runtime: str = "auto") -> None:
        """`runtime` is "auto" or "saved-model"."""
        self.folder, self.manifest = folder, manifest
        self.decoder = decoder_for(manifest)
        # Returns the outputs of the default signature for one chunk of texts.
        self.predict: Callable[[TextColumns], Predictions]
        has_gpu = cuda.has_visible_device() and cuda.wheel_folder()
        if manifest.onnx and runtime == "auto" and not has_gpu:
            from models.inference.onnx_model import OnnxModel

            self.predict = OnnxModel(f"{folder}/{ONNX_FOLDER}", manifest).predict
            self.runtime = f"ONNX Runtime, {manifest.onnx.precision}"
        else:
            self.runtime = "TensorFlow"
            self.predict = functools.partial(self.saved_model.predict, signature=DEFAULT_SIGNATURE)

    def call(self, texts: TextColumns, signature: str) -> Predictions:
        is_default = signature == DEFAULT_SIGNATURE
        return self.predict(texts) if is_default else self.saved_model.predict(texts, signature)

    def inputs(self, signature: str) -> Sequence[str] | None:
        """Returns the names of a signature's inputs, or None if there is no such signature."""
        return self.manifest.inputs if signature == DEFAULT_SIGNATURE else self.saved_model.inputs(signature)

    @functools.cached_property
    def signature_definitions(self) -> Mapping[str, Any]:
        """The SavedModel's SignatureDefs, as JSON."""
        from models.inference.predictor import signature_definitions

        return signature_definitions(self.folder)

    @functools.cached_property
    def saved_model(self) -> Any:
        from models.inference.predictor import SavedModel

        return SavedModel(self.folder)


@functools.lru_cache(maxsize=1)
def load_once(folder: str, runtime: str) -> LoadedModel:
    """Returns the version in `folder`, which each process loads only once."""
    return LoadedModel(folder, Manifest.model_validate_json(read_file(f"{folder}/{MANIFEST}")), runtime)


def predict_with(folder: str, runtime: str, texts: TextColumns) -> Predictions:
    return load_once(folder, runtime).predict(texts)
