"""Runs an ONNX export through the task's decoding, so that it can be compared with the SavedModel."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tensorflow as tf
import tokenizers

from models.export.portable import PortableModel
from models.inference import predictor
from models.inference.chunks import TextColumns, predict_in_chunks
from models.inference.decoders import Predictions
from models.inference.onnx_model import INPUTS
from models.tasks.serving_graph import ServingGraph, to_dense, to_numpy
from models.training.backbones import EncoderBackbone
from preprocessing.batching.packing import padded
from preprocessing.labels.base import Rows
from preprocessing.tokenization.sequences import Layout, Sequences
from preprocessing.tokenization.tokenizer import Tokenizer


class OnnxServingGraph(ServingGraph):
    """A serving graph in which ONNX Runtime computes the encoder and the head."""

    def __init__(self, model: PortableModel, path: Path) -> None:
        task, source, tokenizer = model.task, model.source, Tokenizer(model.source.vocabulary)
        backbone = EncoderBackbone(source.architecture, task, model.pooling or "", model.max_length)
        layout = Layout(source.vocabulary, model.max_length)
        super().__init__(
            backbone, {}, model.validation, layout, lambda texts: task.tokenize(tokenizer, texts.values())
        )
        self._model = model
        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

    def predict(self, texts: Rows, signature: str) -> Predictions:
        head = self._model.task.head
        functions = {"serving_default": functools.partial(head.serve, self), **head.extra_signatures(self)}
        function = tf.function(functions[signature], autograph=False, reduce_retracing=True)

        def predict_chunk(chunk: TextColumns) -> Predictions:
            return to_numpy(to_dense(function({name: tf.constant(column) for name, column in chunk.items()})))

        return predict_in_chunks(predict_chunk, texts)

    def vectors(self, sequences: Sequences) -> tf.Tensor:
        token_ids = tf.cast(sequences.token_ids, tf.int64)
        segment_ids = token_ids.with_values(tf.cast(sequences.segment_ids, tf.int64))
        inputs = [ragged.to_tensor() for ragged in (token_ids, tf.ones_like(token_ids), segment_ids)]
        results = tf.numpy_function(self._run, inputs, tf.float32)
        results = tf.ensure_shape(results, [None, self._session.get_outputs()[0].shape[-1]])
        if sequences.output_positions is None:
            return results
        return tf.boolean_mask(results, sequences.output_positions)

    def outputs(self, sequences: Sequences) -> tf.Tensor:
        # This undoes the calibration that is folded into the export, since the task's decoding applies it.
        scale, shift = self._model.task.head.output_scaling(self.validation)
        return (self.vectors(sequences) - shift) / scale

    def _run(self, *arrays: np.ndarray) -> np.ndarray:
        inputs = dict(zip(INPUTS, arrays, strict=True))
        results: np.ndarray = self._session.run(None, inputs)[0]
        return results if self._model.pooling else results[inputs["attention_mask"] > 0]


def largest_difference(first: Predictions, second: Predictions) -> float:
    """Returns the largest difference between float outputs: relative for values over 1, else absolute."""
    largest = 0.0
    for name, values in first.items():
        # The two models may find different numbers of entities in a row. The missing ones count as zero.
        pairs = zip(values, second[name], strict=True) if values.dtype == object else [(values, second[name])]
        for pair in (pair for pair in pairs if np.asarray(pair[0]).dtype.kind == "f"):
            expected, actual = (padded(side, max(map(len, pair))) for side in pair)
            differences = np.abs(expected - actual) / np.maximum(np.abs(expected), 1)
            largest = np.max([largest, differences.max(initial=0)])  # unlike `max`, this keeps a NaN
    return float(largest)


def tokenizer_agreement(version: str, tokenizer_file: Path, texts: Rows, prompt: str) -> float:
    """Returns the fraction of rows for which the tokenizer file and the SavedModel give the same ids."""
    columns: list[Any] = [[prompt + text for text in column] for column in texts.values()]
    inputs = columns[0] if len(columns) == 1 else list(zip(*columns, strict=True))
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
    encodings = tokenizer.encode_batch(inputs, padding=None, encode_special_tokens=True)
    expected = predictor.predict(version, texts, "tokenize")
    rows = zip(encodings, expected["token_ids"], expected["length"], strict=True)
    return float(np.mean([encoding.ids == ids[:length].tolist() for encoding, ids, length in rows]))
