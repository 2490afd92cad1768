"""Runs the ONNX model that is stored with a version, from raw text. Nothing here imports TensorFlow."""

import os

import numpy as np
import onnxruntime
import tokenizers

from common.storage import read_file
from models.inference.chunks import TextColumns
from models.inference.decoders import DECODERS, NumPyOps, Predictions
from preprocessing.features import MAX_TOKENIZED_BYTES
from registry.records import CandidateManifest
from registry.versions import ONNX_MODEL, ONNX_TOKENIZER

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
# Attention works on padded rows, so texts run in groups of similar length, with about this many positions.
_GROUP_POSITIONS = 1024


class OnnxModel:
    def __init__(self, folder: str, manifest: CandidateManifest) -> None:
        options = onnxruntime.SessionOptions()
        # Otherwise idle threads spin after each call, and take a core from the tokenizer and the server.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        # Its default counts the machine's cores, even in a process that may use only some of them.
        options.intra_op_num_threads = os.process_cpu_count() or 1
        options.log_severity_level = 3
        self._session = onnxruntime.InferenceSession(
            read_file(f"{folder}/{ONNX_MODEL}"), options, ["CPUExecutionProvider"]
        )
        self._tokenizer = tokenizers.Tokenizer.from_str(
            read_file(f"{folder}/{ONNX_TOKENIZER}").decode()
        ).compile()
        self._inputs, self._validation = manifest.inputs, manifest.training.validation
        self._prompt: str = manifest.task_options.get("prompt", "")
        self._decoder = DECODERS[manifest.task](manifest.labels, manifest.task_options)

    def predict(self, texts: TextColumns) -> Predictions:
        columns = [[self._prompt + _readable_part(text) for text in texts[name]] for name in self._inputs]
        rows = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
        encodings = self._tokenizer.encode_batch(rows, padding=None, encode_special_tokens=True)
        token_ids = [encoding.ids for encoding in encodings]
        logits = np.empty((len(rows), self._session.get_outputs()[0].shape[1]), np.float32)
        for group in _groups([len(ids) for ids in token_ids]):
            arrays = np.zeros((len(INPUTS), len(group), len(token_ids[group[-1]])), np.int64)
            for place, row in enumerate(group):
                length = len(token_ids[row])
                arrays[0, place, :length], arrays[1, place, :length] = token_ids[row], 1
                if len(columns) > 1:
                    arrays[2, place, :length] = encodings[row].type_ids
            [logits[group]] = self._session.run(None, dict(zip(INPUTS, arrays, strict=True)))
        # This undoes the calibration that is folded into the model, since decoding applies it.
        scale, shift = self._decoder.output_scaling(self._validation)
        return self._decoder.decode(NumPyOps(), (logits - shift) / scale, self._validation)


def _readable_part(text: str | bytes) -> str:
    content = text.encode(errors="replace") if isinstance(text, str) else text
    return content[:MAX_TOKENIZED_BYTES].decode(errors="replace")


def _groups(lengths: list[int]) -> list[list[int]]:
    """Returns the rows in groups, from the shortest to the longest."""
    groups: list[list[int]] = []
    for row in sorted(range(len(lengths)), key=lengths.__getitem__):
        if not groups or (len(groups[-1]) + 1) * lengths[row] > _GROUP_POSITIONS:
            groups.append([])
        groups[-1].append(row)
    return groups
