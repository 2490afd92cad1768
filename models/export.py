"""The SavedModel that takes raw text."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf
from tensorflow_serving.apis import prediction_log_pb2

from models.bodies import EncoderBody
from models.head import head_outputs
from models.loop import Candidate
from preprocessing.features import SEGMENT_IDS, TOKEN_IDS
from preprocessing.packing import pack_in_graph

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
# Made up, since the file ships with the model. They also try the tokenizer's Unicode handling.
_WARMUP_TEXTS = ("ÉCOLE café, 東京 and a plain sentence.", "", "Can you help me with this, please? " * 8)
# Rows go through the encoder in chunks of at most this many tokens, so a call's size does not set its memory.
_CHUNK_TOKENS = 8192
_MOST_CHUNK_ROWS = 32

Texts = Mapping[str, tf.Tensor]


def export(
    folder: str,
    body: EncoderBody,
    model: Candidate,
    transform: Callable[[Texts], Mapping[str, tf.RaggedTensor]],
    inputs: Sequence[str],
    padding_id: int,
) -> None:
    """Builds a float32 model anew from the weights, so that no device, strategy or precision leaks in."""
    with tf.device("CPU:0"):
        weights = {
            name: tf.Variable(value, trainable=False, name=name) for name, value in model.weights.items()
        }
    specs = {name: tf.TensorSpec([None], tf.string, name) for name in inputs}
    chunk_rows = max(min(_CHUNK_TOKENS // body.max_length, _MOST_CHUNK_ROWS), 1)

    @tf.function(input_signature=[specs], autograph=False)
    def tokens(texts: Texts) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
        transformed = transform(texts)
        return transformed[TOKEN_IDS], transformed[SEGMENT_IDS]

    def outputs_of(texts: Texts) -> tf.Tensor:
        return head_outputs(weights, body.features(weights, pack_in_graph(*tokens(texts))))

    @tf.function(input_signature=[specs], autograph=False)
    def predict(texts: Texts) -> dict[str, tf.Tensor]:
        counts = [tf.size(column) for column in texts.values()]
        same = tf.debugging.assert_equal(counts[0], counts[-1], "text and text_pair must be equally many")
        with tf.control_dependencies([same]):
            outputs = _in_chunks(outputs_of, texts, chunk_rows, body.task.width)
        return body.task.decode(outputs, model.validation)

    def serving_default(*columns: tf.Tensor) -> dict[str, tf.Tensor]:
        return predict(dict(zip(inputs, columns, strict=True)))

    def serving_examples(examples: tf.Tensor) -> dict[str, tf.Tensor]:
        return predict(
            tf.io.parse_example(examples, dict.fromkeys(inputs, tf.io.FixedLenFeature([], tf.string)))
        )

    def tokenize(*columns: tf.Tensor) -> dict[str, tf.Tensor]:
        token_ids, segment_ids = tokens(dict(zip(inputs, columns, strict=True)))
        return {
            TOKEN_IDS: token_ids.to_tensor(padding_id),
            SEGMENT_IDS: segment_ids.to_tensor(0),
            "length": token_ids.row_lengths(),
        }

    def signature(function: Callable[..., Any], *arguments: tf.TensorSpec) -> Any:
        return tf.function(function, autograph=False).get_concrete_function(*arguments)

    signatures = {
        "serving_default": signature(serving_default, *specs.values()),
        "serving_examples": signature(serving_examples, tf.TensorSpec([None], tf.string, "examples")),
        "tokenize": signature(tokenize, *specs.values()),
    }
    module = tf.Module()
    module.weights, module.transform = weights, transform
    tf.saved_model.save(
        module, folder, signatures, tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    )
    _write_warmup(os.path.join(folder, WARMUP_FILE), predict, inputs)


def _in_chunks(function: Callable[[Texts], tf.Tensor], texts: Texts, size: int, width: int) -> tf.Tensor:
    """Applies `function` to one chunk of rows at a time, grouping texts of like length."""
    order = tf.argsort(tf.add_n([tf.strings.length(column) for column in texts.values()]))
    chunks = (tf.size(order) + size - 1) // size

    def step(index: tf.Tensor, results: tf.TensorArray) -> tuple[tf.Tensor, tf.TensorArray]:
        rows = order[index * size : (index + 1) * size]
        outputs = function({name: tf.gather(column, rows) for name, column in texts.items()})
        return index + 1, results.write(index, outputs)

    results = tf.TensorArray(tf.float32, chunks, element_shape=[None, width], infer_shape=False)
    _, results = tf.while_loop(lambda index, _: index < chunks, step, (0, results), parallel_iterations=1)
    return tf.gather(tf.reshape(results.concat(), [-1, width]), tf.math.invert_permutation(order))


def _write_warmup(path: str, predict: Callable[[Texts], Texts], inputs: Sequence[str]) -> None:
    """TF Serving replays the requests and ignores the responses, which the check before a push compares."""
    tf.io.gfile.makedirs(os.path.dirname(path))
    with tf.io.TFRecordWriter(path) as writer:
        for texts in (_WARMUP_TEXTS[:1], _WARMUP_TEXTS):
            entry = prediction_log_pb2.PredictionLog()
            entry.predict_log.request.model_spec.signature_name = "serving_default"
            for name in inputs:
                entry.predict_log.request.inputs[name].CopyFrom(tf.make_tensor_proto(texts, tf.string))
            for name, value in predict(dict.fromkeys(inputs, tf.constant(texts))).items():
                entry.predict_log.response.outputs[name].CopyFrom(
                    tf.make_tensor_proto(value.numpy(), value.dtype)
                )
            writer.write(entry.SerializeToString())
