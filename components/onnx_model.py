"""Passes the candidate's ONNX model from Predict, which builds and checks it, to Pusher."""

import tempfile
import traceback
from pathlib import Path

from common.progress import log
from common.storage import copy_folder, is_remote
from components import artifacts
from evaluation.model_outputs import ModelOutputs
from evaluation.onnx_match import CALIBRATION_ROWS, has_onnx_model, write_matching_model
from preprocessing.datasets.sampling import sample_rows
from registry.records import CandidateManifest, OnnxRuntimeMatch
from registry.versions import ONNX_FOLDER, ONNX_MODEL, ONNX_TOKENIZER

_MATCH = "match.json"
_FILES = (ONNX_MODEL, ONNX_TOKENIZER)


def write_onnx_model(
    uri: str, candidate: str, manifest: CandidateManifest, examples: str, outputs: ModelOutputs
) -> None:
    artifacts.write_json(uri, _MATCH, None)
    if not has_onnx_model(manifest, outputs.comparison.task):
        return
    sample = sample_rows(manifest.data.rows["validation"], CALIBRATION_ROWS)
    texts = artifacts.read_strings(examples, "validation", manifest.inputs, sample)
    with tempfile.TemporaryDirectory() as scratch:
        if is_remote(candidate):
            copy_folder(candidate, candidate := f"{scratch}/candidate")
        try:
            match = write_matching_model(Path(candidate), manifest, texts, outputs, Path(scratch))
        # The SavedModel is complete without it, so this must not keep a good model from being pushed.
        except Exception as error:
            traceback.print_exception(error)
            log.warning("There will be no ONNX model (%s); the log says why.", type(error).__name__)
            return
        if match:
            for name in _FILES:
                artifacts.write(uri, name, Path(scratch, name).read_bytes())
            artifacts.write_json(uri, _MATCH, match.to_json())


def read_onnx_match(uri: str) -> OnnxRuntimeMatch | None:
    match = artifacts.read_json(uri, _MATCH)
    return OnnxRuntimeMatch(**match) if match else None


def read_onnx_files(uri: str) -> dict[str, bytes]:
    """Returns the files to add to the version."""
    return {f"{ONNX_FOLDER}/{name}": artifacts.read(uri, name) for name in _FILES}
