"""The encoder's operations in standard ONNX. As in the SavedModel, dense layers skip the padding."""

from __future__ import annotations

import copy
import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from models.encoders.architecture import WORD_EMBEDDINGS, Architecture
from models.encoders.checkpoint import Arrays
from models.encoders.transformer import embed, run_layers
from models.inference.onnx_model import INPUTS

_IR_VERSION = 8
_END = 2**62  # a slice that stops here runs to the end of its axis
# A protocol buffer is limited to 2 GB, so larger weights go in a separate file.
MAX_INLINE_BYTES = 1_900_000_000


class Graph:
    """An ONNX graph under construction. It implements `operations.Operations`, with names as tensors."""

    opsets: Sequence[tuple[str, int]] = (("", 17),)

    def __init__(self, architecture: Architecture, weights: Arrays) -> None:
        self._architecture, self.weights = architecture, dict(weights)
        self._begin("")
        self.use_mask("attention_mask")

    def _begin(self, prefix: str) -> None:
        self._prefix = prefix  # keeps a subgraph's names apart from those around it
        self._nodes: list[Any] = []
        self._declared_shapes: list[Any] = []
        self._constants: Arrays = {}

    def subgraph(self) -> Self:
        """Returns an empty graph that can read this one's tensors, for a branch of an If."""
        graph = copy.copy(self)
        graph._begin(f"{self._prefix}{len(self._nodes)}.")
        # Each subgraph takes a node's number for itself.
        self.op("Identity", 0)
        return graph

    def use_mask(self, mask: str) -> None:
        """Makes the layers that follow work on the rows of this attention mask."""
        self.mask, op = mask, self.op
        flat_mask = op("Reshape", mask, [-1])
        # For the mask [[1, 1, 0], [1, 0, 0]], `_real_indices` is [0, 1, 3]: where the real tokens are in the
        # flattened batch. `grid` is [[0, 1, 1], [2, 2, 2]]: which real token to put in each padded position.
        self._real_indices = op("Reshape", op("NonZero", flat_mask), [-1])
        token_numbers = op("Max", op("Sub", op("CumSum", flat_mask, 0), 1), 0)
        self.grid = op("Reshape", token_numbers, op("Shape", mask))
        self._float_mask = op("Cast", mask, to=TensorProto.FLOAT)
        self._padding_bias = op("Mul", op("Sub", self._float_mask, 1.0), 1e30)

    def op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Adds a node and returns its output's name. Each input is a tensor's name or a constant."""
        output, names = f"{self._prefix}{kind}_{len(self._nodes)}", []
        for index, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{output}_{index}")
            if not isinstance(value, str):
                dtype = np.float32 if np.asarray(value).dtype.kind == "f" else np.int64
                self._constants[names[-1]] = np.array(value, dtype)
        self._nodes.append(helper.make_node(kind, names, [output], output, **attributes))
        return output

    def to_proto(self, inputs: Sequence[Any], result: str, name: str, shape: list[str | int] | None) -> Any:
        """Returns the GraphProto, whose one output has this name and shape."""
        nodes = [*self._nodes, helper.make_node("Identity", [result], [self._prefix + name])]
        outputs = [helper.make_tensor_value_info(self._prefix + name, TensorProto.FLOAT, shape)]
        proto = helper.make_graph(nodes, "bertline", inputs, outputs, value_info=self._declared_shapes)
        proto.initializer.extend(
            numpy_helper.from_array(value, key) for key, value in self._constants.items()
        )
        return proto

    def save(self, path: Path, result: str, output_name: str, shape: list[str | int]) -> None:
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "tokens"]) for name in INPUTS
        ]
        proto = helper.make_model(
            self.to_proto(inputs, result, output_name, shape),
            opset_imports=[helper.make_opsetid(*opset) for opset in self.opsets],
            ir_version=_IR_VERSION,
        )
        is_large = sum(value.nbytes for value in self._constants.values()) > MAX_INLINE_BYTES
        onnx.save(proto, str(path), save_as_external_data=is_large, location=f"{path.name}.data")

    def embed(self) -> str:
        """Returns the embeddings of the real tokens, as [real tokens, width]."""
        positions = self.op("CumSum", self.mask, 1, exclusive=1)
        return embed(self, self._architecture, *map(self.unpad, ("input_ids", positions, "token_type_ids")))

    def run_layers(self, hidden: str, first_layer: int = 0, layers: int | None = None) -> str:
        """Returns the real tokens' vectors after `layers` layers in all, or after the whole encoder."""
        architecture = self._architecture if layers is None else self._architecture.lowest_layers(layers)
        return self.op("Flatten", run_layers(self, architecture, hidden, first_layer), axis=2)

    def pad(self, values: str) -> str:
        """Returns the real tokens' vectors as [batch, tokens, width]."""
        return self.gather(values, self.grid)

    def pool(self, kind: str, padded: str) -> str:
        op = self.op
        if kind == "cls":
            return op("Gather", padded, 0, axis=1)
        if kind == "max":
            masked = op("Add", padded, op("Unsqueeze", self._padding_bias, [2]))
            return self.row_max(masked)
        token_weights = op(
            "Unsqueeze", op("Div", self._float_mask, op("ReduceSum", self._float_mask, [1])), [1]
        )
        return op("Squeeze", op("MatMul", token_weights, padded), [1])

    def weight(self, name: str) -> str:
        return self.initializer(name, self.weights[name])

    def initializer(self, name: str, values: np.ndarray) -> str:
        """Returns a constant that keeps its dtype, and is stored once however often it is asked for."""
        self._constants[self._prefix + name] = values
        return self._prefix + name

    def constant(self, values: np.ndarray) -> str:
        return self.op("Identity", values)

    def gather(self, values: str, indices: str) -> str:
        return self.op("Gather", values, indices)

    def add(self, first: str, second: str | int) -> str:
        return self.op("Add", first, second)

    def multiply(self, first: str, second: str | float) -> str:
        return self.op("Mul", first, second)

    def minimum(self, values: str, limit: int) -> str:
        return self.op("Min", values, limit)

    def maximum(self, values: str, limit: int) -> str:
        return self.op("Max", values, limit)

    def reshape(self, values: str, shape: list[int]) -> str:
        return self.op("Reshape", values, shape)

    def reverse(self, values: str, axis: int) -> str:
        return self.op("Slice", values, [-1], [-_END], [axis], [-1])

    def matmul(self, first: str, second: str) -> str:
        return self.op("MatMul", first, second)

    def roll(self, values: str, shift: int) -> str:
        end, start = (
            self.op("Slice", values, [-shift], [_END], [0]),
            self.op("Slice", values, [0], [-shift], [0]),
        )
        return self.op("Concat", end, start, axis=0)

    def concatenate(self, parts: Sequence[str]) -> str:
        return self.op("Concat", *parts, axis=-1)

    def split(self, values: str, sizes: list[int]) -> list[str]:
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self.op("Slice", values, [start], [end], [-1]) for start, end in bounds]

    def softmax(self, logits: str) -> str:
        return self.op("Softmax", logits, axis=-1)

    def row_max(self, values: str) -> str:
        return self.op("ReduceMax", values, axes=[1], keepdims=0)

    def cos(self, values: str) -> str:
        return self.op("Cos", values)

    def sin(self, values: str) -> str:
        return self.op("Sin", values)

    def transpose(self, values: str, order: list[int]) -> str:
        return self.op("Transpose", values, perm=order)

    def dense(self, name: str, inputs: str) -> str:
        product = self.matmul(inputs, self.weight(f"{name}/kernel"))
        return self.add(product, self.weight(f"{name}/bias")) if f"{name}/bias" in self.weights else product

    def tied_dense(self, name: str, inputs: str) -> str:
        # This is a copy of the embedding table, since the quantizer would transpose a shared one in place.
        self.weights[f"{name}/kernel"] = self.weights[WORD_EMBEDDINGS].T
        return self.dense(name, inputs)

    def layer_norm(self, name: str, inputs: str) -> str:
        weights = map(self.weight, filter(self.weights.__contains__, (f"{name}/scale", f"{name}/bias")))
        return self.op("LayerNormalization", inputs, *weights, epsilon=self._architecture.norm_epsilon)

    def affine(self, name: str, inputs: str) -> str:
        return self.add(self.multiply(inputs, self.weight(f"{name}/scale")), self.weight(f"{name}/bias"))

    def activation(self, kind: str, inputs: str) -> str:
        # GELU uses the same operators as PyTorch's exporter, a pattern that runtimes recognize and fuse.
        op = self.op
        if kind in ("relu", "tanh", "identity"):
            return op(kind.capitalize(), inputs)
        if kind == "silu":
            return op("Mul", inputs, op("Sigmoid", inputs))
        if kind == "gelu":
            erf = op("Erf", op("Div", inputs, math.sqrt(2)))
        else:
            cubic = op("Add", inputs, op("Mul", op("Pow", inputs, 3.0), 0.044715))
            erf = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        return op("Mul", op("Mul", inputs, op("Add", erf, 1.0)), 0.5)

    def dropout(self, inputs: str) -> str:
        return inputs  # an export is for inference only, and in float32

    residual_dropout = to_compute_dtype = dropout

    def attention_grid(self, layers: int) -> _PaddedAttention:
        return _PaddedAttention(self, self._architecture, self.grid, self._real_indices, self._padding_bias)

    def start_layers(self, hidden: str, layers: int) -> str:
        return self.as_one_sequence(hidden, self._architecture.width)

    def unpad(self, padded: str) -> str:
        return self.gather(self.op("Reshape", padded, [-1]), self._real_indices)

    def as_one_sequence(self, values: str, width: int) -> str:
        """Returns [1, real tokens, width]. ONNX Runtime fuses bias, sum and norm only at a known rank 3."""
        result = self.op("Reshape", values, [1, -1, width])
        shape = helper.make_tensor_value_info(result, TensorProto.FLOAT, [1, f"{self._prefix}real", width])
        self._declared_shapes.append(shape)
        return result


class _PaddedAttention:
    """Implements `operations.AttentionGrid`, with one padded sequence in each row."""

    def __init__(
        self, graph: Graph, architecture: Architecture, grid: str, real_indices: str, padding_bias: str
    ) -> None:
        self._graph, self._architecture, op = graph, architecture, graph.op
        self._attention_bias = op("Unsqueeze", padding_bias, [1, 2])
        # One gather of per-head vectors both pads the sequences and moves the heads to the front.
        heads, head = architecture.heads, np.arange(architecture.heads)
        token_starts = op("Unsqueeze", op("Mul", grid, 3 * heads), [1])
        self._qkv_indices = [op("Add", token_starts, (part * heads + head)[:, None]) for part in range(3)]
        self._length = length = op("Shape", graph.mask, start=1)
        real = op("Unsqueeze", real_indices, [1])
        sequence_heads = op("Add", op("Mul", op("Div", real, length), heads), head)
        self._unpad_indices = op("Add", op("Mul", sequence_heads, length), op("Mod", real, length))

    def split_heads(self, qkv: str) -> Sequence[str]:
        vectors = self._graph.op("Reshape", qkv, [-1, self._architecture.head_width])
        return [self._graph.gather(vectors, indices) for indices in self._qkv_indices]

    def attend(self, qkv: Sequence[str], position_scores: str | None = None) -> str:
        return self._attend(qkv, self._attention_bias, position_scores)

    def attend_locally(self, qkv: Sequence[str]) -> str:
        return self._attend(qkv, self._local_bias)

    def positions(self) -> str:
        return self._graph.op("Cast", self._graph.op("Unsqueeze", self._columns, [1]), to=TensorProto.FLOAT)

    def swap_halves(self, vectors: str) -> str:
        halves = self._graph.split(vectors, [self._architecture.head_width // 2] * 2)
        return self._graph.concatenate(halves[::-1])

    def distance_matrix(self) -> str:
        return self._graph.op("Sub", self._columns, self._graph.op("Unsqueeze", self._columns, [1]))

    def distances(self) -> str:
        op = self._graph.op
        length = op("Squeeze", self._length)
        return op("Range", op("Neg", length), op("Add", length, 1), 1)

    def skew(self, scores: str) -> str:
        # A zero in a shape keeps that axis as it is.
        op, length = self._graph.op, self._length
        lines = op("Slice", op("Reshape", scores, [0, 0, -1]), length, [_END], [2])
        return op("Slice", op("Reshape", lines, op("Concat", [0, 0], length, [-1], axis=0)), [0], length, [3])

    @functools.cached_property
    def _columns(self) -> str:
        return self._graph.op("Range", 0, self._graph.op("Squeeze", self._length), 1)

    @functools.cached_property
    def _local_bias(self) -> str:
        op = self._graph.op
        is_near = op("LessOrEqual", op("Abs", self.distance_matrix()), self._architecture.window)
        return op("Where", is_near, self._attention_bias, -1e30)

    def _attend(self, qkv: Sequence[str], attention_bias: str, position_scores: str | None = None) -> str:
        (query, key, value), architecture, op = qkv, self._architecture, self._graph.op
        scores = op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2]))
        if position_scores:
            scores = op("Add", scores, position_scores)
        scores = op("Add", op("Mul", scores, architecture.attention_scale), attention_bias)
        context = op("MatMul", self._graph.softmax(scores), value)
        context = op("Gather", op("Flatten", context, axis=3), self._unpad_indices)
        return self._graph.as_one_sequence(context, architecture.attention_width)
