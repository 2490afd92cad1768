"""Builds the fastest ONNX model whose predictions on the test rows match the candidate's."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import tensorflow as tf

from common.progress import log
from evaluation.model_outputs import ModelOutputs
from models.encoders.checkpoint import ExportedCheckpoint
from models.export.onnx_graph import write_onnx
from models.export.onnx_operations import MAX_INLINE_BYTES
from models.export.portable import PortableModel
from models.export.quantization import QuantizedGraph, input_ranges
from models.export.tokenizer_files import write_tokenizer
from models.inference import predictor
from models.inference.chunks import predict_in_chunks
from models.inference.decoders import DECODERS, Predictions
from models.inference.onnx_model import OnnxModel
from models.tasks.base import Task
from models.tasks.calibration import count_informative_rows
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
    candidate: Path, manifest: CandidateManifest, calibration_texts: Rows, outputs: ModelOutputs, folder: Path
) -> OnnxRuntimeMatch | None:
    """Writes the model in int8 or else in float32, and says which. None means that neither matches."""
    source, path = ExportedCheckpoint(str(candidate), candidate), folder / ONNX_MODEL
    model = PortableModel.of(source, manifest, manifest.training.pooling or "mean")
    rows, expected = outputs.comparison.rows, outputs.comparison.predictions
    # Embeddings are ranked against all the other rows, so a sample would change their scores.
    is_embedding, count = manifest.task == "embedding", len(rows["text"])
    if count > _MAX_ROWS and not is_embedding:
        sample, count = np.random.default_rng(0).permutation(count)[:_MAX_ROWS], _MAX_ROWS
        rows, expected = take_rows(rows, sample), {name: values[sample] for name, values in expected.items()}
    answers = expected.get(model.task.head.answer_output)
    informative_rows = count if answers is None else count_informative_rows(answers)
    write_tokenizer(model, folder)

    # Embeddings are stored, and compared with those of other servers. Abstention needs exact probabilities.
    if informative_rows >= _MIN_INT8_ROWS and not is_embedding and "abstain" not in expected:
        ranges = input_ranges(source.architecture, model.weights, _batches(candidate, calibration_texts))
        write_onnx(model, path, QuantizedGraph(source.architecture, model.weights, ranges), with_exits=True)
        written = _WrittenModel(model, folder)
        changes = written.score_changes(rows, expected, written.predict(rows))
        drop, churn = -changes.sum() / informative_rows, np.abs(changes).sum() / informative_rows
        if drop <= _MAX_SCORE_DROP and churn <= _MAX_MEAN_CHANGE and written.passes(outputs.must_pass):
            return OnnxRuntimeMatch(precision="int8", rows=count, score_change=changes.mean())
        log.info("int8 changes too many answers, so it is not used")
    if sum(values.nbytes for values in model.weights.values()) > MAX_INLINE_BYTES:
        return None
    write_onnx(model, path, with_exits=True)
    written = _WrittenModel(model, folder)
    predictions = written.predict(rows)
    if _differing_share(expected, predictions) <= _MAX_DIFFERING_SHARE and written.passes(outputs.must_pass):
        change = written.score_changes(rows, expected, predictions).mean()
        return OnnxRuntimeMatch(precision="float32", rows=count, score_change=change)
    log.info("ONNX Runtime's predictions differ from the SavedModel's, so it is not used")
    return None


class _WrittenModel:
    def __init__(self, model: PortableModel, folder: Path) -> None:
        self._metrics, self._onnx = model.task.metrics, OnnxModel(str(folder), model.manifest)

    def predict(self, rows: Rows) -> Predictions:
        return self._metrics.predict(lambda texts, _: predict_in_chunks(self._onnx.predict, texts), rows)

    def score_changes(self, rows: Rows, expected: Predictions, actual: Predictions) -> np.ndarray:
        return np.asarray(self._metrics.row_scores(actual, rows) - self._metrics.row_scores(expected, rows))

    def passes(self, must_pass: tuple[Rows, Predictions] | None) -> bool:
        """Returns whether it passes each must-pass example that the SavedModel passes."""
        if not must_pass:
            return True
        rows, expected = must_pass
        before, after = (
            self._metrics.row_scores(predictions, rows) >= self._metrics.passing_score
            for predictions in (expected, self.predict(rows))
        )
        return bool(after[before].all())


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
