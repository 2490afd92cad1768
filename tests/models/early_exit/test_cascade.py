"""Early exit in TensorFlow and in ONNX, against each row run alone without it."""

import functools

import numpy as np
import onnxruntime
import pytest
import scipy.special
import tensorflow as tf

from models.early_exit.cascade import logits_with_exits
from models.early_exit.tensorflow_stage import TensorFlowStage
from models.encoders.forward import embeddings, encode
from models.encoders.pooling import pool
from models.export.onnx_graph import write_onnx
from models.export.quantization import QuantizedGraph, input_ranges
from models.inference.onnx_model import INPUTS
from preprocessing.batching.packing import TokenRows, pack_in_graph
from registry.records import EarlyExit, Exit
from tests.models.encoders.references import CHECKPOINTS, load_reference
from tests.models.export.toy_classifiers import LABELS, portable_model

ROWS = 24


class Cascade:
    """A toy checkpoint with random heads, and a threshold at which rows leave at each of them."""

    def __init__(self, name, task="classification"):
        checkpoint, _ = load_reference(name)
        self.architecture, rng, weights = (
            checkpoint.architecture,
            np.random.default_rng(0),
            checkpoint.weights(),
        )
        lengths = rng.integers(2, 12, ROWS)
        token_ids = rng.integers(5, self.architecture.vocabulary_size, lengths.sum())
        self.rows = TokenRows.from_lengths(token_ids, np.zeros_like(token_ids), lengths)
        logits = []
        for layer, depth in (("exit_0", 0), ("exit_1", 1), ("output", None)):
            vectors = np.array([self._mean_alone(weights, row, depth) for row in range(ROWS)])
            kernel = (rng.normal(size=(vectors.shape[1], len(LABELS))) / vectors.std(0).sum() * 8).astype("f")
            weights |= {f"head/{layer}/kernel": kernel, f"head/{layer}/bias": -vectors.mean(0) @ kernel}
            logits.append((vectors - vectors.mean(0)) @ kernel)
        self.model = portable_model(checkpoint, task, weights)
        self.model.validation["thresholds"] = [0.5, 0.3, 0.6]
        if task == "classification":
            confidence = scipy.special.softmax(logits[:2], 2).max(2)
        else:
            confidence = np.square(logits[:2] - scipy.special.logit([0.5, 0.3, 0.6])).min(2)
        threshold = np.sort(confidence.ravel())[ROWS + 6 : ROWS + 8].mean()
        exits = [Exit(layers=layers, share=0.3) for layers in (0, 1)]
        self.early_exit = EarlyExit(threshold=threshold, exits=exits, rows=ROWS, mean_layers=1, changed=0)
        self.model.manifest.training.early_exit = self.early_exit
        self.exit_of_row = np.vstack([confidence >= threshold, np.ones(ROWS)]).argmax(0)
        assert set(self.exit_of_row) == {0, 1, 2}
        self.expected, self.full = np.array(logits)[self.exit_of_row, np.arange(ROWS)], logits[2]

    def _mean_alone(self, weights, row, depth):
        batch, architecture = self.rows.pack(np.array([row])), self.architecture
        if depth == 0:
            hidden = embeddings(architecture, weights, batch).hidden
        else:
            hidden = encode(architecture.lowest_layers(depth) if depth else architecture, weights, batch)
        return hidden.numpy()[batch.rows == 0].mean(0)

    def in_tensorflow(self, indices):
        rows, weights = self.rows.take(indices), self.model.weights
        token_ids = tf.RaggedTensor.from_row_splits(rows.token_ids, rows.row_splits)
        batch = pack_in_graph(token_ids, rows.segment_ids)

        def head(batch, encode_tokens):
            return (
                pool("mean", batch, encode_tokens) @ weights["head/output/kernel"]
                + weights["head/output/bias"]
            )

        stage = TensorFlowStage(self.architecture, weights, batch, head)
        confidence = functools.partial(self.model.task.head.exit_confidence, validation=self.model.validation)
        return logits_with_exits(stage, self.early_exit, "head", confidence).numpy()

    def in_onnx(self, path, **options):
        write_onnx(self.model, path, **options)
        session = onnxruntime.InferenceSession(path)

        def run(indices):
            rows = self.rows.take(indices)
            ids = tf.RaggedTensor.from_row_splits(rows.token_ids, rows.row_splits).to_tensor().numpy()
            arrays = (ids, (ids > 0).astype(np.int64), np.zeros_like(ids))
            return session.run(None, dict(zip(INPUTS, arrays, strict=True)))[0]

        return run


@pytest.mark.parametrize(
    ("name", "task"), [*((name, "classification") for name in CHECKPOINTS), ("bert", "multilabel")]
)
def test_each_row_gets_the_logits_of_its_first_confident_exit_in_any_batch(name, task, tmp_path):
    cascade = Cascade(name, task)
    batches = [np.arange(ROWS), *(np.flatnonzero(cascade.exit_of_row == stage) for stage in range(3))]
    for run in (cascade.in_tensorflow, cascade.in_onnx(tmp_path / "model.onnx", with_exits=True)):
        for rows in batches:
            np.testing.assert_allclose(run(rows), cascade.expected[rows], atol=2e-3)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_int8_is_near_float32_and_does_not_depend_on_the_batch(name, tmp_path):
    cascade, rows = Cascade(name), np.arange(ROWS)
    architecture, weights = cascade.architecture, cascade.model.weights
    graph = QuantizedGraph(
        architecture, weights, input_ranges(architecture, weights, [cascade.rows.pack(rows)])
    )
    run = cascade.in_onnx(tmp_path / "model.onnx", graph=graph)
    together, alone = run(rows), np.concatenate([run(rows[[row]]) for row in rows])
    assert np.abs(together - cascade.full).mean() < 0.1 * cascade.full.std()
    np.testing.assert_allclose(alone, together, atol=1e-3)
