"""Runs an exported model under the task's own decoding, to set its answers beside the SavedModel's."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tensorflow as tf
import tokenizers

from models.export.onnx_graph import INPUTS
from models.export.portable import PortableModel
from models.inference import predictor
from models.tasks.base import Predictions, Rows
from models.tasks.serving_graph import ServingGraph, decoded, to_dense
from models.training.backbones import EncoderBackbone
from preprocessing.batching.packing import padded
from preprocessing.tokenization.sequences import Layout, Sequences
from preprocessing.tokenization.tokenizer import Tokenizer


class OnnxModel(ServingGraph):
    def __init__(self, model: PortableModel, path: Path) -> None:
        self._model, tokenizer = model, Tokenizer(model.source.vocabulary)
        self._session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        backbone = EncoderBackbone(
            model.source.architecture, model.task, model.pooling or "", model.max_length
        )
        super().__init__(
            backbone,
            {},
            model.validation,
            Layout(model.source.vocabulary, model.max_length),
            lambda texts: model.task.pieces(tokenizer, texts.values()),
        )

    def ask(self, texts: Rows, signature: str) -> Predictions:
        task = self._model.task
        functions = {"serving_default": lambda own: task.serve(self, own), **task.more_signatures(self)}
        function = tf.function(functions[signature], autograph=False, reduce_retracing=True)
        return predictor.stacked(
            decoded(to_dense(function({name: tf.constant(column) for name, column in chunk.items()})))
            for chunk, _ in predictor.in_chunks(texts)
        )

    def vectors(self, sequences: Sequences) -> tf.Tensor:
        ids = tf.cast(sequences.token_ids, tf.int64)
        given = (ids, tf.ones_like(ids), ids.with_values(tf.cast(sequences.segment_ids, tf.int64)))
        results = tf.numpy_function(self._run, [one.to_tensor() for one in given], tf.float32)
        results = tf.ensure_shape(results, [None, self._session.get_outputs()[0].shape[-1]])
        return (
            results
            if sequences.output_positions is None
            else tf.boolean_mask(results, sequences.output_positions)
        )

    def outputs(self, sequences: Sequences) -> tf.Tensor:
        scale, shift = self._model.task.scaling(self.validation)
        return (self.vectors(sequences) - shift) / scale

    def _run(self, *arrays: np.ndarray) -> np.ndarray:
        [results] = self._session.run(None, dict(zip(INPUTS, arrays, strict=True)))
        return results if self._model.pooling else results[arrays[1] > 0]


def largest_difference(first: Predictions, second: Predictions) -> float:
    """Among the fractional outputs, relative to their size where that is over 1."""
    largest = 0.0
    for name, values in first.items():
        # A row of entities may have another length on the other side, and the missing ones count as zero.
        pairs = zip(values, second[name], strict=True) if values.dtype == object else [(values, second[name])]
        for pair in (pair for pair in pairs if np.asarray(pair[0]).dtype.kind == "f"):
            a, b = (padded(one, max(map(len, pair))) for one in pair)
            largest = np.max([largest, (np.abs(a - b) / np.maximum(np.abs(a), 1)).max(initial=0)])
    return float(largest)


def share_tokenized_alike(version: str, tokenizer: Path, texts: Rows) -> float:
    columns: list[Any] = list(texts.values())
    encodings = (
        tokenizers.Tokenizer.from_file(tokenizer)
        .compile()
        .encode_batch(
            columns[0] if len(columns) == 1 else list(zip(*columns, strict=True)),
            padding=None,
            encode_special_tokens=True,
        )
    )
    ours = predictor.predict(version, texts, "tokenize")
    rows = zip(encodings, ours["token_ids"], ours["length"], strict=True)
    return float(np.mean([one.ids == ids[:length].tolist() for one, ids, length in rows]))
