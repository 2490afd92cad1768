"""Checks a SavedModel as TF Serving would meet it.

Meant for a fresh process, which reads the folder's path from standard input as a JSON string.
"""

from __future__ import annotations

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
# Of TF.text's ops, those that Bertline has use for and that every stock server since 2.12.1 links.
TEXT_OPS = frozenset(
    {"FastWordpieceTokenizeWithOffsets", "SentencepieceOp", "SentencepieceTokenizeWithOffsetsOp"}
)
_PYTHON_OPS = frozenset({"PyFunc", "PyFuncStateless", "EagerPyFunc"})
# One kind of CPU wrote the expected answers, and another may be checking them.
_TOLERANCE = 1e-2
# bfloat16's errors are larger and grow with the outputs, so this is a share of the largest, or of 1.
_BFLOAT16_SHARE = 0.1


def operations(graph: Any) -> set[str]:
    """The ops of a GraphDef, including those inside its functions."""
    functions = graph.library.function
    nodes = [*graph.node, *(node for function in functions for node in function.node_def)]
    return {node.op for node in nodes} - {function.signature.name for function in functions}


def unserved(names: Collection[str]) -> list[str]:
    """Must run before tensorflow_text is imported, while only TensorFlow's own ops are registered."""
    return sorted(
        name for name in set(names) - TEXT_OPS if name in _PYTHON_OPS or not op_def_registry.get(name)
    )


def check(folder: str) -> str | None:
    """The first fault found, if any."""
    if missing := unserved(operations(saved_model_utils.get_meta_graph_def(folder, "serve").graph_def)):
        return f"stock TF Serving lacks the ops {', '.join(missing)}"
    import tensorflow_text  # noqa: F401 - registers the ops that a server has linked in

    records = [record.numpy() for record in tf.data.TFRecordDataset(os.path.join(folder, WARMUP_FILE))]
    stored = tf.train.load_checkpoint(
        os.path.join(folder, "variables", "variables")
    ).get_variable_to_dtype_map()
    rounded = tf.bfloat16 in stored.values()
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        signatures = tf.compat.v1.saved_model.load(session, ["serve"], folder).signature_def
        for record in records:
            entry = prediction_log_pb2.PredictionLog.FromString(record).predict_log
            signature = signatures[entry.request.model_spec.signature_name]
            results = session.run(
                {name: tensor.name for name, tensor in signature.outputs.items()},
                {
                    signature.inputs[name].name: tf.make_ndarray(value)
                    for name, value in entry.request.inputs.items()
                },
            )
            for name, proto in entry.response.outputs.items():
                if not _agree(results[name], tf.make_ndarray(proto), rounded):
                    return f"its output {name!r} differs from the trained model's"
    return None


def _agree(result: np.ndarray, expected: np.ndarray, rounded: bool) -> bool:
    if result.shape != expected.shape:
        return False
    if expected.dtype.kind != "f":
        return True
    tolerance = _BFLOAT16_SHARE * np.abs(expected).max(initial=1) if rounded else _TOLERANCE
    return np.allclose(result, expected, atol=tolerance)


if __name__ == "__main__":
    request = sys.stdin.read()
    fault = request and check(json.loads(request))
    print(fault or "", file=sys.stderr, flush=True)
    os._exit(int(bool(fault)))  # TensorFlow's shutdown takes most of a second
