"""Builds the fastest ONNX model whose predictions on the test rows match the candidate's."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from common.progress import log
from models.encoders.checkpoint import ExportedCheckpoint
from models.export.onnx_graph import write_onnx
from models.export.onnx_operations import MAX_INLINE_BYTES
from models.export.portable import PortableModel
from models.export.quantization import QuantizedGraph, input_ranges
from models.export.tokenizer_files import write_tokenizer
from models.inference import predictor
from models.inference.chunks import concatenate_predictions, split_into_chunks
from models.inference.decoders import DECODERS, Predictions
from models.inference.onnx_model import OnnxModel
from models.tasks.base import Task
from preprocessing.batching.packing import PackedBatch, TokenRows
from preprocessing.labels.base import Rows, take_rows
from registry.records import CandidateManifest, OnnxRuntimeMatch
from registry.versions import ONNX_MODEL

CALIBRATION_ROWS = 256
_CALIBRATION_TOKENS, _CALIBRATION_BATCH_TOKENS = 8192, 2048
_MAX_ROWS = 4000
# On fewer test rows than this, int8 could not be shown to lose less than `_MAX_SCORE_DROP`.
_MIN_INT8_ROWS = 400
_MAX_SCORE_DROP, _MAX_MEAN_CHANGE = 0.003, 0.02
# In float32 the outputs must agree. A row may differ at an exit's threshold, or in a rare token.
_TOLERANCE, _MAX_DIFFERING_SHARE = 1e-3, 0.005


def has_onnx_model(manifest: CandidateManifest, task: Task) -> bool:
    reads_one_sequence = not task.uses_windows and task.options.get("pairs") != "apart"
    return manifest.task in DECODERS and reads_one_sequence


def write_matching_model(
    candidate: Path,
    manifest: CandidateManifest,
    calibration_texts: Rows,
    test_rows: Rows,
    expected: Predictions,
    folder: Path,
) -> OnnxRuntimeMatch | None:
    """Writes the model in int8 or else in float32, and says which. None means that neither matches."""
    source = ExportedCheckpoint(str(candidate), candidate)
    model = PortableModel.of(source, manifest, manifest.training.pooling or "mean")
    metrics, count = model.task.metrics, len(test_rows["text"])
    if manifest.task != "embedding" and count > _MAX_ROWS:
        sample = np.random.default_rng(0).permutation(count)[:_MAX_ROWS]
        test_rows, count = take_rows(test_rows, sample), _MAX_ROWS
        expected = {name: values[sample] for name, values in expected.items()}
    write_tokenizer(model, folder)

    def predict() -> tuple[Predictions, np.ndarray]:
        """Returns the written model's predictions, and how much they change each row's score."""
        onnx = OnnxModel(str(folder), manifest)
        predictions = metrics.predict(
            lambda texts, _: concatenate_predictions(
                onnx.predict(part) for part, _ in split_into_chunks(texts)
            ),
            test_rows,
        )
        return predictions, metrics.row_scores(predictions, test_rows) - metrics.row_scores(
            expected, test_rows
        )

    # Embeddings are stored, and compared with those of other servers, so they stay in float32.
    if count >= _MIN_INT8_ROWS and manifest.task != "embedding":
        ranges = input_ranges(source.architecture, model.weights, _batches(candidate, calibration_texts))
        write_onnx(
            model, folder / ONNX_MODEL, QuantizedGraph(source.architecture, model.weights, ranges), True
        )
        _, changes = predict()
        if changes.mean() >= -_MAX_SCORE_DROP and np.abs(changes).mean() <= _MAX_MEAN_CHANGE:
            return OnnxRuntimeMatch(precision="int8", rows=count, score_change=changes.mean())
        log.info("int8 changes the test score by %+.1f points, so it is not used", 100 * changes.mean())
    if sum(values.nbytes for values in model.weights.values()) > MAX_INLINE_BYTES:
        return None
    write_onnx(model, folder / ONNX_MODEL, with_exits=True)
    predictions, changes = predict()
    if _differing_share(expected, predictions) <= _MAX_DIFFERING_SHARE:
        return OnnxRuntimeMatch(precision="float32", rows=count, score_change=changes.mean())
    log.info("ONNX Runtime's predictions differ from the SavedModel's, so it is not used")
    return None


def _differing_share(expected: Predictions, actual: Predictions) -> float:
    is_close = [
        np.isclose(actual[name], values, _TOLERANCE, _TOLERANCE).reshape(len(values), -1).all(1)
        for name, values in expected.items()
        if values.dtype.kind in "fi"
    ]
    return float(1 - np.all(is_close, 0).mean())


def _batches(candidate: Path, texts: Rows) -> Iterator[PackedBatch]:
    tokens = predictor.predict(str(candidate), texts, "tokenize")
    is_real = tf.sequence_mask(tokens["length"]).numpy()
    rows = TokenRows.from_lengths(
        tokens["token_ids"][is_real], tokens["segment_ids"][is_real], tokens["length"]
    )
    starts = rows.row_splits[:-1]
    numbers = starts[starts < _CALIBRATION_TOKENS] // _CALIBRATION_BATCH_TOKENS
    for number in np.unique(numbers):
        yield rows.pack(np.flatnonzero(numbers == number))
