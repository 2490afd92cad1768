"""Writes the SavedModel, which takes raw text."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from common.storage import make_folder
from models.early_exit.graph import EarlyExitGraph
from models.encoders.architecture import is_kernel, layer_number
from models.export.serving_check import WARMUP_FILE
from models.inference.model import ALL_LAYERS_SIGNATURE
from models.tasks.base import Metrics
from models.tasks.serving_graph import Results, ServingGraph, Texts, on_cpu, to_dense
from models.training.backbones import EncoderBackbone
from models.training.loop import Candidate
from preprocessing.features import TEXT_COLUMNS
from preprocessing.tokenization.sequences import Layout, TokenizedTexts
from registry.records import EarlyExit

# These are invented, since the warm-up file ships with the model. They also exercise Unicode handling.
_WARMUP_TEXTS = ("ÉCOLE café, 東京 and a plain sentence.", "", "Can you [MASK] me with this, please? " * 8)


class TrainedTask(NamedTuple):
    backbone: EncoderBackbone
    validation: Metrics
    early_exit: EarlyExit | None = None


def write_saved_model(
    folder: str,
    backbone: EncoderBackbone,
    model: Candidate,
    layout: Layout,
    transform: Callable[[Texts], list[TokenizedTexts]],
    inputs: Sequence[str],
    dtype: tf.DType = tf.float32,
    early_exit: EarlyExit | None = None,
) -> None:
    """Writes a SavedModel for one task, whose encoder layers compute in `dtype`."""
    tasks = {backbone.task.name: TrainedTask(backbone, model.validation, early_exit)}
    write_tasks(folder, tasks, model.weights, layout, transform, inputs, dtype)


def write_tasks(
    folder: str,
    tasks: Mapping[str, TrainedTask],
    trained: Mapping[str, np.ndarray],
    layout: Layout,
    transform: Callable[[Texts], list[TokenizedTexts]],
    inputs: Sequence[str],
    dtype: tf.DType = tf.float32,
) -> None:
    """Writes a SavedModel that serves each task under its name. `trained` has the encoder and every head.

    The graph is rebuilt from the weights, so it keeps none of training's devices, strategy or precision.
    """
    with tf.device("CPU:0"):
        weights = {name: tf.Variable(value, trainable=False, name=name) for name, value in trained.items()}
        # These are copies, so that warm starts and other export formats still have the float32 weights.
        rounded = {
            name: tf.Variable(tf.cast(value, dtype), trainable=False, name=f"rounded/{name}")
            for name, value in trained.items()
            if dtype != tf.float32 and is_kernel(name) and layer_number(name) is not None
        }
    first = next(iter(tasks.values()))
    graph = ServingGraph(first.backbone, weights | rounded, first.validation, layout, transform, dtype)
    heads, extra_signatures = [], []
    for name, (backbone, validation, early_exit) in tasks.items():
        head, full = backbone.task.head, graph.for_task(backbone, validation)
        heads.append((name, head, EarlyExitGraph(full, head, early_exit) if early_exit else full))
        functions = head.extra_signatures(full)
        if early_exit:
            functions[ALL_LAYERS_SIGNATURE] = functools.partial(head.serve, full)
        extra_signatures.append((name, functions))
    specs = {name: tf.TensorSpec([None], tf.string, name) for name in inputs}

    @tf.function(input_signature=[specs], autograph=False)
    @on_cpu
    def predict(texts: Texts) -> dict[str, tf.Tensor]:
        counts = [tf.size(column) for column in texts.values()]
        check = tf.debugging.assert_equal(counts[0], counts[-1], "text and text_pair must have the same size")
        with tf.control_dependencies([check]):
            results: Results = {}
            for name, head, task_graph in heads:
                results |= _prefixed(name, head.serve(task_graph, texts))
            return to_dense(results)

    def serving_examples(examples: tf.Tensor) -> Any:
        features = dict.fromkeys(inputs, tf.io.FixedLenFeature([], tf.string))
        return predict(on_cpu(tf.io.parse_example)(examples, features))

    def tokenize(texts: Texts) -> dict[str, tf.Tensor]:
        sequences = layout.truncate(graph.tokenize(texts))
        token_ids = tf.cast(sequences.token_ids, tf.int64)
        return {
            "token_ids": token_ids.to_tensor(layout.vocabulary.padding_id),
            "segment_ids": token_ids.with_values(tf.cast(sequences.segment_ids, tf.int64)).to_tensor(0),
            "length": token_ids.row_lengths(),
        }

    def signature(function: Callable[[Texts], Results], names: Sequence[str], task_name: str = "") -> Any:
        traced = tf.function(
            lambda *columns: _prefixed(task_name, function(dict(zip(names, columns, strict=True)))),
            autograph=False,
        )
        return traced.get_concrete_function(*(specs[name] for name in names))

    signatures = {
        "serving_default": signature(predict, inputs),
        "serving_examples": tf.function(serving_examples, autograph=False).get_concrete_function(
            tf.TensorSpec([None], tf.string, "examples")
        ),
        "tokenize": signature(on_cpu(tokenize), inputs),
        "embed": signature(on_cpu(graph.embed), TEXT_COLUMNS[:1]),
    }
    for name, functions in extra_signatures:
        for key, function in _prefixed(name, functions).items():
            signatures[key] = signature(on_cpu(function), inputs, name)
    module = tf.Module()
    module.weights, module.rounded, module.transform = weights, rounded, transform
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, folder, signatures, options)
    # The pre-push check compares these responses on the CPU, and a GPU would round them differently.
    on_cpu(_write_warmup)(os.path.join(folder, WARMUP_FILE), predict, inputs)


def _prefixed[Value](task_name: str, values: dict[str, Value]) -> dict[str, Value]:
    return {f"{task_name}_{key}": value for key, value in values.items()} if task_name else values


def _write_warmup(path: str, predict: Callable[[Texts], Texts], inputs: Sequence[str]) -> None:
    """Writes requests for TF Serving to replay at start-up, and responses for serving_check.py to compare."""
    make_folder(os.path.dirname(path))
    with tf.io.TFRecordWriter(path) as writer:
        for texts in (_WARMUP_TEXTS[:1], _WARMUP_TEXTS):
            entry = prediction_log_pb2.PredictionLog()
            request, response = entry.predict_log.request, entry.predict_log.response
            request.model_spec.signature_name = "serving_default"
            for name in inputs:
                request.inputs[name].CopyFrom(tf.make_tensor_proto(texts, tf.string))
            for name, value in predict(dict.fromkeys(inputs, tf.constant(texts))).items():
                response.outputs[name].CopyFrom(tf.make_tensor_proto(value.numpy(), value.dtype))
            writer.write(entry.SerializeToString())
