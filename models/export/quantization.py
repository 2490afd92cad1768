"""Static int8 quantization for ONNX Runtime.

Dynamic quantization takes its scale from each batch, so a text's answer would depend on the texts around it.
Here the scales are fixed, from the ranges that the layers' inputs take on a sample of validation rows.
"""

from collections.abc import Iterable, Mapping

import numpy as np
import tensorflow as tf
from onnx import TensorProto

from models.encoders.architecture import WORD_EMBEDDINGS, Architecture, layer_number
from models.encoders.checkpoint import Arrays
from models.encoders.forward import TensorFlowOperations, embeddings
from models.encoders.transformer import run_layers
from models.export.onnx_operations import Graph
from preprocessing.batching.packing import PackedBatch

# For each dense layer, the least and the greatest value of each input channel, as [2, channels].
type Ranges = Mapping[str, np.ndarray]

_RUNTIME_DOMAIN = "com.microsoft"
# Weights have seven bits, since eight overflow on processors without VNNI.
_MAX_WEIGHT = 63
_SMOOTHING = 0.75  # the share that is moved, on a logarithmic scale
_TINY = 1e-6


def input_ranges(architecture: Architecture, weights: Arrays, batches: Iterable[PackedBatch]) -> Ranges:
    ranges: dict[str, np.ndarray] = {}

    class Recording(TensorFlowOperations):
        def dense(self, name: str, inputs: tf.Tensor) -> tf.Tensor:
            seen = np.concatenate([inputs.numpy(), ranges.get(name, np.zeros_like(inputs[:1]))])
            ranges[name] = np.stack([seen.min(0), seen.max(0)])
            return super().dense(name, inputs)

    tensors = {name: tf.constant(values) for name, values in weights.items()}
    for batch in batches:
        hidden = embeddings(architecture, tensors, batch).hidden
        run_layers(Recording(architecture, tensors, batch, None, tf.float32), architecture, hidden)
    return ranges


class QuantizedGraph(Graph):
    """The layers' matrix products are in int8, and the table of word embeddings is stored in float16."""

    opsets = (*Graph.opsets, (_RUNTIME_DOMAIN, 1))

    def __init__(self, architecture: Architecture, weights: Arrays, ranges: Ranges) -> None:
        super().__init__(architecture, weights | {WORD_EMBEDDINGS: weights[WORD_EMBEDDINGS].astype("f2")})
        self._ranges = ranges

    def gather(self, values: str, indices: str) -> str:
        result = super().gather(values, indices)
        return self.op("Cast", result, to=TensorProto.FLOAT) if values == WORD_EMBEDDINGS else result

    def dense(self, name: str, inputs: str) -> str:
        if layer_number(f"{name}/kernel") is None:
            return super().dense(name, inputs)
        kernel, ranges = self.weights[f"{name}/kernel"], self._ranges[name]
        # A few channels are far larger than the rest. As in SmoothQuant (Xiao et al., 2023), part of their
        # size is moved into the weights, so that one scale suits all channels.
        input_sizes, weight_sizes = np.abs(ranges).max(0), np.abs(kernel).max(1)
        input_sizes = np.maximum(input_sizes, np.median(input_sizes) + _TINY)
        smoothing = input_sizes**_SMOOTHING / np.maximum(weight_sizes, _TINY) ** (1 - _SMOOTHING)
        kernel, ranges = kernel * smoothing[:, None], ranges / smoothing
        input_scale = max(np.ptp(ranges), _TINY) / 255
        kernel_scales = np.maximum(np.abs(kernel).max(0), _TINY) / _MAX_WEIGHT

        def constant(role: str, values: np.ndarray | float, dtype: str) -> str:
            return self.initializer(f"{name}/{role}", np.array(values, dtype))

        scale = constant("input_scale", input_scale, "float32")
        zero = constant("input_zero", np.round(-ranges.min() / input_scale), "uint8")
        smoothed = self.multiply(inputs, constant("smoothing", 1 / smoothing, "float32"))
        return self.op(
            "MatMulIntegerToFloat",
            self.op("QuantizeLinear", smoothed, scale, zero),
            constant("kernel", np.round(kernel / kernel_scales), "int8"),
            scale,
            constant("kernel_scales", kernel_scales, "float32"),
            zero,
            *(("", self.weight(f"{name}/bias")) if f"{name}/bias" in self.weights else ()),
            domain=_RUNTIME_DOMAIN,
        )
