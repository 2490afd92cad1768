"""Loads and calls a SavedModel the way TF Serving would.

Run this module in a fresh process. It reads the model's folder from standard input, as a JSON string.
"""

import json
import os
import sys
from collections.abc import Collection
from typing import Any

import numpy as np
import tensorflow as tf
from tensorflow.python.framework import op_def_registry
from tensorflow.python.tools import saved_model_utils
from tensorflow_serving.apis import prediction_log_pb2

WARMUP_FILE = "assets.extra/tf_serving_warmup_requests"
# The TF.text ops that Bertline uses. Every stock TF Serving since 2.12.1 includes them.
TEXT_OPS = frozenset(
    {
        "FastWordpieceTokenizeWithOffsets",
        "NormalizeUTF8",
        "SentencepieceOp",
        "SentencepieceTokenizeWithOffsetsOp",
    }
)
_PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
# The expected responses may have been computed on a different kind of CPU.
_TOLERANCE = 1e-2
# bfloat16's errors grow with the outputs, so this is a fraction of the largest output, or of 1 if larger.
_BFLOAT16_TOLERANCE = 0.1


def meta_graph(folder: str) -> Any:
    """Returns a SavedModel's MetaGraphDef without loading its ops. TensorFlow documents no API for it."""
    return saved_model_utils.get_meta_graph_def(folder, "serve")


def _op_names(graph: Any) -> set[str]:
    """Returns the ops of a GraphDef, including those inside its functions."""
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    return {node.op for node in nodes} - {function.signature.name for function in functions}


def _missing_ops(names: Collection[str]) -> list[str]:
    """Returns the ops that TF Serving lacks. Call it before importing tensorflow_text, which adds ops."""
    return sorted(
        name for name in set(names) - TEXT_OPS if name in _PYTHON_OPS or not op_def_registry.get(name)
    )


def check(folder: str) -> str | None:
    """Returns a description of the first problem found, or None."""
    if missing := _missing_ops(_op_names(meta_graph(folder).graph_def)):
        return f"stock TF Serving lacks the ops {', '.join(missing)}"
    import tensorflow_text  # noqa: F401 - registers the ops that a server has linked in

    records = [record.numpy() for record in tf.data.TFRecordDataset(os.path.join(folder, WARMUP_FILE))]
    variables = tf.train.load_checkpoint(os.path.join(folder, "variables", "variables"))
    is_bfloat16 = tf.bfloat16 in variables.get_variable_to_dtype_map().values()
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], folder).signature_def
        for record in records:
            entry = prediction_log_pb2.PredictionLog.FromString(record).predict_log
            signature = signatures[entry.request.model_spec.signature_name]
            inputs, outputs = signature.inputs, signature.outputs
            feeds = {inputs[key].name: tf.make_ndarray(value) for key, value in entry.request.inputs.items()}
            results = session.run({key: tensor.name for key, tensor in outputs.items()}, feeds)
            for name, proto in entry.response.outputs.items():
                if not _is_close(results[name], tf.make_ndarray(proto), is_bfloat16):
                    return f"its output {name!r} differs from the trained model's"
    return None


def _is_close(result: np.ndarray, expected: np.ndarray, is_bfloat16: bool) -> bool:
    if result.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return True
    tolerance = _BFLOAT16_TOLERANCE * np.abs(expected).max(initial=1) if is_bfloat16 else _TOLERANCE
    return np.allclose(result, expected, atol=tolerance)


if __name__ == "__main__":
    request = sys.stdin.read()
    problem = request and check(json.loads(request))
    print(problem or "", file=sys.stderr, flush=True)
    os._exit(int(bool(problem)))  # skips TensorFlow's shutdown, which takes most of a second
