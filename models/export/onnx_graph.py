"""Writes the model in standard ONNX operators. As in the SavedModel, dense layers skip the padding."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from models.encoders.checkpoint import Arrays
from models.encoders.families import WORD_EMBEDDINGS, Architecture
from models.encoders.transformer import embed, masked_lm_logits, run_layers
from models.export.portable import PortableModel

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_OPSET, _IR_VERSION = 17, 8
# A protocol buffer is limited to 2 GB, so larger weights go in a separate file.
_MAX_INLINE_BYTES = 1_900_000_000


def write_onnx(model: PortableModel, path: Path) -> None:
    graph = _Graph(model.source.architecture, model.weights)
    hidden = graph.encode()
    if model.pooling:
        hidden = graph.pool(model.pooling, graph.pad(hidden))
    result, width = _HEADS[model.head.kind](graph, model, hidden)
    result, axes = (result, ["batch"]) if model.pooling else (graph.pad(result), ["batch", "tokens"])
    graph.save(path, result, model.head.output_name, [*axes, width])


def quantize(source: Path, path: Path) -> None:
    from onnxruntime import quantization

    # `reduce_range` gives the weights seven bits, since eight overflow on processors without VNNI.
    quantization.quantize_dynamic(source, path, ["MatMul"], per_channel=True, reduce_range=True)


def _dense_head(graph: _Graph, model: PortableModel, hidden: str) -> tuple[str, int]:
    *hidden_layers, output_layer = model.dense_layers
    for layer in hidden_layers:
        hidden = graph.activation("gelu", graph.dense(layer, hidden))
    return graph.dense(output_layer, hidden), len(model.weights[f"{output_layer}/bias"])


def _masked_lm_head(graph: _Graph, model: PortableModel, hidden: str) -> tuple[str, int]:
    architecture = model.source.architecture
    logits = masked_lm_logits(graph, architecture, hidden, model.task.objective.scope)
    return logits, architecture.vocabulary_size


def _l2_normalize_head(graph: _Graph, model: PortableModel, hidden: str) -> tuple[str, int]:
    return graph.op("LpNormalization", hidden, axis=1), model.source.architecture.width


# For each `ExportedHead.kind`, a function that adds the head and returns its output and that output's width.
_HEADS = {"dense": _dense_head, "masked_lm": _masked_lm_head, "l2_normalize": _l2_normalize_head}


class _Graph:
    """An ONNX graph under construction. It implements `transformer.Operations`, with names as tensors."""

    def __init__(self, architecture: Architecture, weights: Arrays) -> None:
        self._architecture, self.weights, op = architecture, dict(weights), self.op
        self._nodes: list[Any] = []
        self._declared_shapes: list[Any] = []
        self._constants: Arrays = {}
        flat_mask = op("Reshape", "attention_mask", [-1])
        # For the mask [[1, 1, 0], [1, 0, 0]], `_real_indices` is [0, 1, 3]: where the real tokens are in the
        # flattened batch. `_grid` is [[0, 1, 1], [2, 2, 2]]: which real token to put in each padded position.
        self._real_indices = op("Reshape", op("NonZero", flat_mask), [-1])
        token_numbers = op("Max", op("Sub", op("CumSum", flat_mask, 0), 1), 0)
        self._grid = op("Reshape", token_numbers, op("Shape", "attention_mask"))
        self._mask = op("Cast", "attention_mask", to=TensorProto.FLOAT)
        self._padding_bias = op("Mul", op("Sub", self._mask, 1.0), 1e30)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node and returns its output's name. Each input is a tensor's name or a constant."""
        output, names = f"{kind}_{len(self._nodes)}", []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{output}_{index}")
            if not isinstance(value, str):
                dtype = np.float32 if isinstance(value, float) else np.int64
                self._constants[names[-1]] = np.array(value, dtype)
        self._nodes.append(helper.make_node(kind, names, [output], output, **attributes))
        return output

    def save(self, path: Path, result: str, output_name: str, shape: list[str | int]) -> None:
        nodes = [*self._nodes, helper.make_node("Identity", [result], [output_name])]
        describe = helper.make_tensor_value_info
        inputs = [describe(name, TensorProto.INT64, ["batch", "tokens"]) for name in INPUTS]
        outputs = [describe(output_name, TensorProto.FLOAT, shape)]
        proto = helper.make_model(
            helper.make_graph(nodes, "bertline", inputs, outputs, value_info=self._declared_shapes),
            opset_imports=[helper.make_opsetid("", _OPSET)],
            ir_version=_IR_VERSION,
        )
        for name, value in self._constants.items():
            proto.graph.initializer.append(numpy_helper.from_array(value, name))
        is_large = sum(value.nbytes for value in self._constants.values()) > _MAX_INLINE_BYTES
        onnx.save(proto, str(path), save_as_external_data=is_large, location=f"{path.name}.data")

    def encode(self) -> str:
        """Returns the encoder's output for the real tokens, as [real tokens, width]."""
        positions = self.op("CumSum", "attention_mask", 1, exclusive=1)
        inputs = map(self._unpad, ("input_ids", positions, "token_type_ids"))
        hidden = run_layers(self, self._architecture, embed(self, self._architecture, *inputs))
        return self.op("Flatten", hidden, axis=2)

    def pad(self, values: str) -> str:
        """Returns the real tokens' vectors as [batch, tokens, width]."""
        return self.gather(values, self._grid)

    def pool(self, kind: str, padded: str) -> str:
        op = self.op
        if kind == "cls":
            return op("Gather", padded, 0, axis=1)
        if kind == "max":
            masked = op("Add", padded, op("Unsqueeze", self._padding_bias, [2]))
            return op("ReduceMax", masked, axes=[1], keepdims=0)
        token_weights = op("Unsqueeze", op("Div", self._mask, op("ReduceSum", self._mask, [1])), [1])
        return op("Squeeze", op("MatMul", token_weights, padded), [1])

    def weight(self, name: str) -> str:
        self._constants[name] = self.weights[name]
        return name

    def gather(self, values: str, indices: str) -> str:
        return self.op("Gather", values, indices)

    def add(self, first: str, second: str) -> str:
        return self.op("Add", first, second)

    def minimum(self, values: str, limit: int) -> str:
        return self.op("Min", values, limit)

    def dense(self, name: str, inputs: str) -> str:
        return self.add(self.op("MatMul", inputs, self.weight(f"{name}/kernel")), self.weight(f"{name}/bias"))

    def tied_dense(self, name: str, inputs: str) -> str:
        # This is a copy of the embedding table, since the quantizer would transpose a shared one in place.
        self.weights[f"{name}/kernel"] = self.weights[WORD_EMBEDDINGS].T
        return self.dense(name, inputs)

    def layer_norm(self, name: str, inputs: str) -> str:
        scale, bias = self.weight(f"{name}/scale"), self.weight(f"{name}/bias")
        return self.op("LayerNormalization", inputs, scale, bias, epsilon=self._architecture.norm_epsilon)

    def activation(self, kind: str, inputs: str) -> str:
        # GELU uses the same operators as PyTorch's exporter, a pattern that runtimes recognize and fuse.
        op = self.op
        if kind == "relu":
            return op("Relu", inputs)
        if kind == "gelu":
            erf = op("Erf", op("Div", inputs, math.sqrt(2)))
        else:
            cubic = op("Add", inputs, op("Mul", op("Pow", inputs, 3.0), 0.044715))
            erf = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        return op("Mul", op("Mul", inputs, op("Add", erf, 1.0)), 0.5)

    def embedding_dropout(self, inputs: str) -> str:
        return inputs  # an export is for inference only

    residual_dropout = embedding_dropout

    def self_attention(self, layers: int) -> Callable[[str], str]:
        # One gather of per-head vectors both pads the sequences and moves the heads to the front.
        op, heads = self.op, self._architecture.heads
        head_width, head = self._architecture.width // heads, np.arange(heads)
        attention_bias = op("Unsqueeze", self._padding_bias, [1, 2])
        token_starts = op("Unsqueeze", op("Mul", self._grid, 3 * heads), [1])
        qkv_indices = [op("Add", token_starts, (part * heads + head)[:, None]) for part in range(3)]
        length, real = op("Shape", "attention_mask", start=1), op("Unsqueeze", self._real_indices, [1])
        sequence_heads = op("Add", op("Mul", op("Div", real, length), heads), head)
        unpad_indices = op("Add", op("Mul", sequence_heads, length), op("Mod", real, length))

        def attend(qkv: str) -> str:
            vectors = op("Reshape", qkv, [-1, head_width])
            query, key, value = (self.gather(vectors, indices) for indices in qkv_indices)
            scores = op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2]))
            scores = op("Add", op("Mul", scores, 1 / math.sqrt(head_width)), attention_bias)
            context = op("MatMul", op("Softmax", scores, axis=-1), value)
            return self._as_one_sequence(self.gather(op("Flatten", context, axis=3), unpad_indices))

        return attend

    def start_layers(self, hidden: str, layers: int) -> str:
        return self._as_one_sequence(hidden)

    def _unpad(self, padded: str) -> str:
        return self.gather(self.op("Reshape", padded, [-1]), self._real_indices)

    def _as_one_sequence(self, values: str) -> str:
        """Returns [1, real tokens, width]. ONNX Runtime fuses bias, sum and norm only at a known rank 3."""
        width = self._architecture.width
        result = self.op("Reshape", values, [1, -1, width])
        shape = helper.make_tensor_value_info(result, TensorProto.FLOAT, [1, "real", width])
        self._declared_shapes.append(shape)
        return result
