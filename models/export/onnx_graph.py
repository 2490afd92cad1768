"""The model in standard ONNX operators. As in the SavedModel, dense layers see real tokens only."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from models.export.portable import PortableModel, head_layers

INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_OPSET, _IR_VERSION = 17, 8
# A protocol buffer holds 2 GB.
_MOST_INLINE_BYTES = 1_900_000_000


def write_onnx(model: PortableModel, path: Path) -> None:
    graph = _Graph(model)
    name, rank = ("logits" if model.task.transformers_class else "embedding"), 2 if model.pooling else 3
    graph.nodes.append(helper.make_node("Identity", [graph.outputs()], [name]))
    inputs = [helper.make_tensor_value_info(one, TensorProto.INT64, ["batch", "tokens"]) for one in INPUTS]
    output = helper.make_tensor_value_info(
        name, TensorProto.FLOAT, [*["batch", "tokens"][: rank - 1], graph.width]
    )
    built = helper.make_model(
        helper.make_graph(graph.nodes, "bertline", inputs, [output], value_info=graph.shapes),
        opset_imports=[helper.make_opsetid("", _OPSET)],
        ir_version=_IR_VERSION,
    )
    for key, value in graph.constants.items():
        built.graph.initializer.append(numpy_helper.from_array(value, key))
    large = sum(value.nbytes for value in graph.constants.values()) > _MOST_INLINE_BYTES
    onnx.save(built, str(path), save_as_external_data=large, location=f"{path.name}.data")


def quantize(source: Path, path: Path) -> None:
    from onnxruntime import quantization

    # Seven bits for the weights, since eight overflow on processors without VNNI.
    quantization.quantize_dynamic(source, path, ["MatMul"], per_channel=True, reduce_range=True)


class _Graph:
    def __init__(self, model: PortableModel) -> None:
        self.nodes: list[Any] = []
        self.shapes: list[Any] = []
        self.constants: dict[str, np.ndarray] = {}
        self._model, self._size = model, model.source.architecture
        last = model.weights.get("head/output/bias", model.weights.get("head/words/bias"))
        self.width = self._size.width if last is None else len(last)
        mask = self._op("Reshape", "attention_mask", [-1])
        # The real tokens' places in the padded batch, and for each place a real token.
        self._real = self._op("Reshape", self._op("NonZero", mask), [-1])
        counted = self._op("Max", self._op("Sub", self._op("CumSum", mask, 0), 1), 0)
        self._grid = self._op("Reshape", counted, self._op("Shape", "attention_mask"))
        self._mask = self._op("Cast", "attention_mask", to=TensorProto.FLOAT)
        self._penalty = self._op("Mul", self._op("Sub", self._mask, 1.0), 1e30)

    def outputs(self) -> str:
        hidden, size, weights = self._encoded(), self._size, self._model.weights
        if self._model.pooling:
            hidden = self._pooled(self._op("Gather", hidden, self._grid))
        if layers := head_layers(weights):
            for layer in layers[:-1]:
                hidden = self._activated("gelu", self._dense(layer, hidden))
            hidden = self._dense(layers[-1], hidden)
        elif "head/words/bias" in weights:
            hidden = self._norm(
                "head/norm", self._activated(size.activation, self._dense("head/transform", hidden))
            )
            # A copy of the table, since the quantizer would transpose the shared one in place.
            self.constants["head/words/kernel"] = weights["words"].T
            hidden = self._op(
                "Add", self._op("MatMul", hidden, "head/words/kernel"), self._weight("head/words/bias")
            )
        else:
            hidden = self._op("LpNormalization", hidden, axis=1)
        return hidden if self._model.pooling else self._op("Gather", hidden, self._grid)

    def _encoded(self) -> str:
        op, size = self._op, self._size
        ids, segments = (op("Gather", op("Reshape", name, [-1]), self._real) for name in INPUTS[::2])
        counted = op("Reshape", op("CumSum", "attention_mask", 1, exclusive=1), [-1])
        hidden = op("Gather", self._weight("words"), ids)
        hidden = op("Add", hidden, op("Gather", self._weight("positions"), op("Gather", counted, self._real)))
        if size.segments:
            hidden = op(
                "Add", hidden, op("Gather", self._weight("segments"), op("Min", segments, size.segments - 1))
            )
        hidden = self._norm("norm", hidden)
        hidden = self._dense("projection", hidden) if size.embedding_width else hidden
        hidden, attend = self._in_one_row(hidden), self._attention()
        for number in range(size.layers):
            layer = 0 if size.shared_layers else number
            update = self._dense(
                f"{layer}/attention_out", attend(self._dense(f"{layer}/attention_in", hidden))
            )
            hidden = self._norm(f"{layer}/attention_norm", op("Add", hidden, update))
            inner = self._activated(size.activation, self._dense(f"{layer}/inner", hidden))
            hidden = self._norm(
                f"{layer}/outer_norm", op("Add", hidden, self._dense(f"{layer}/outer", inner))
            )
        return op("Flatten", hidden, axis=2)

    def _in_one_row(self, values: str) -> str:
        """ONNX Runtime fuses the biases, sums and norms only of tensors with three stated dimensions."""
        row = self._op("Reshape", values, [1, -1, self._size.width])
        self.shapes.append(
            helper.make_tensor_value_info(row, TensorProto.FLOAT, [1, "real", self._size.width])
        )
        return row

    def _attention(self) -> Callable[[str], str]:
        """Layers share its indices. A gather of per-head vectors both pads the rows and moves the heads."""
        op, size = self._op, self._size
        width, heads = size.width // size.heads, np.arange(size.heads)
        penalty = op("Unsqueeze", self._penalty, [1, 2])
        first = op("Unsqueeze", op("Mul", self._grid, 3 * size.heads), [1])
        places = [op("Add", first, (part * size.heads + heads)[:, None]) for part in range(3)]
        tokens, real = op("Shape", "attention_mask", start=1), op("Unsqueeze", self._real, [1])
        lines = op("Add", op("Mul", op("Div", real, tokens), size.heads), heads)
        back = op("Add", op("Mul", lines, tokens), op("Mod", real, tokens))

        def attend(projected: str) -> str:
            parts = op("Reshape", projected, [-1, width])
            query, key, value = (op("Gather", parts, own) for own in places)
            scores = op(
                "Mul", op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2])), 1 / math.sqrt(width)
            )
            context = op("MatMul", op("Softmax", op("Add", scores, penalty), axis=-1), value)
            return self._in_one_row(op("Gather", op("Flatten", context, axis=3), back))

        return attend

    def _pooled(self, padded: str) -> str:
        op = self._op
        if self._model.pooling == "cls":
            return op("Gather", padded, 0, axis=1)
        if self._model.pooling == "max":
            return op(
                "ReduceMax", op("Add", padded, op("Unsqueeze", self._penalty, [2])), axes=[1], keepdims=0
            )
        shares = op("Unsqueeze", op("Div", self._mask, op("ReduceSum", self._mask, [1])), [1])
        return op("Squeeze", op("MatMul", shares, padded), [1])

    def _activated(self, kind: str, values: str) -> str:
        """Spelt as PyTorch exports it, which runtimes know and fuse."""
        op = self._op
        if kind == "relu":
            return op("Relu", values)
        if kind == "gelu":
            curve = op("Erf", op("Div", values, math.sqrt(2)))
        else:
            cubic = op("Add", values, op("Mul", op("Pow", values, 3.0), 0.044715))
            curve = op("Tanh", op("Mul", cubic, math.sqrt(2 / math.pi)))
        return op("Mul", op("Mul", values, op("Add", curve, 1.0)), 0.5)

    def _dense(self, name: str, values: str) -> str:
        return self._op(
            "Add", self._op("MatMul", values, self._weight(f"{name}/kernel")), self._weight(f"{name}/bias")
        )

    def _norm(self, name: str, values: str) -> str:
        scale, bias = self._weight(f"{name}/scale"), self._weight(f"{name}/bias")
        return self._op("LayerNormalization", values, scale, bias, epsilon=self._size.norm_epsilon)

    def _weight(self, name: str) -> str:
        self.constants[name] = self._model.weights[name]
        return name

    def _op(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """An input is another result's name, or else a constant."""
        result, names = f"{kind}_{len(self.nodes)}", []
        for place, value in enumerate(inputs):
            names.append(value if isinstance(value, str) else f"{result}_{place}")
            if not isinstance(value, str):
                self.constants[names[-1]] = np.array(
                    value, np.float32 if isinstance(value, float) else np.int64
                )
        self.nodes.append(helper.make_node(kind, names, [result], result, **attributes))
        return result
