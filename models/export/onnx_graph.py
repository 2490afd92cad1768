"""Writes the model as an ONNX graph: the encoder, the pooling and the head."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from models.early_exit.cascade import logits_with_exits
from models.encoders.transformer import masked_lm_logits
from models.export.onnx_operations import Graph
from models.export.portable import PortableModel


def write_onnx(
    model: PortableModel, path: Path, graph: Graph | None = None, with_exits: bool = False
) -> None:
    """Writes the model in float32, or with the operations of another kind of `graph`."""
    graph = graph or Graph(model.source.architecture, model.weights)
    stage, head = _Stage(graph, model, graph.embed()), model.task.head
    if with_exits and (early_exit := model.manifest.training.early_exit):
        confidence = functools.partial(head.exit_confidence, validation=model.validation)
        result = logits_with_exits(stage, early_exit, head.objective.scope, confidence)
    else:
        result = stage.final_logits()
    result, axes = (result, ["batch"]) if model.pooling else (graph.pad(result), ["batch", "tokens"])
    graph.save(path, result, model.head.output_name, [*axes, model.output_width])


@dataclass(frozen=True)
class _Stage:
    """Implements `cascade.Stage`."""

    ops: Graph
    model: PortableModel
    hidden: str  # [real tokens, width]
    layers: int = 0

    def after(self, layers: int) -> Self:
        hidden = self.ops.run_layers(self.hidden, self.layers, layers) if layers else self.hidden
        return replace(self, hidden=hidden, layers=layers)

    def mean(self) -> str:
        return self.ops.pool("mean", self.ops.pad(self.hidden))

    def final_logits(self) -> str:
        graph, pooling = self.ops, self.model.pooling
        hidden = graph.run_layers(self.hidden, self.layers)
        features = graph.pool(pooling, graph.pad(hidden)) if pooling else hidden
        return _HEADS[self.model.head.kind](graph, self.model, features)

    def where_below(self, confidence: str, threshold: float, logits: str, rest: Callable[[Self], str]) -> str:
        graph, op = self.ops, self.ops.op
        rows = op("Reshape", op("NonZero", op("Not", op("GreaterOrEqual", confidence, threshold))), [-1])
        going_on, finished = graph.subgraph(), graph.subgraph()
        going_on.use_mask(going_on.gather(graph.mask, rows))
        hidden = going_on.gather(self.hidden, going_on.unpad(going_on.gather(graph.grid, rows)))
        later = rest(replace(self, ops=going_on, hidden=hidden))
        merged = going_on.op("ScatterND", logits, going_on.op("Unsqueeze", rows, [1]), later)
        return op(
            "If",
            op("Greater", op("Size", rows), 0),
            then_branch=going_on.to_proto([], merged, "logits", None),
            else_branch=finished.to_proto([], logits, "logits", None),
        )


def quantize(source: Path, path: Path) -> None:
    from onnxruntime import quantization

    # `reduce_range` gives the weights seven bits, since eight overflow on processors without VNNI.
    quantization.quantize_dynamic(source, path, ["MatMul"], per_channel=True, reduce_range=True)


def _dense_head(graph: Graph, model: PortableModel, hidden: str) -> str:
    *hidden_layers, output_layer = model.dense_layers
    for layer in hidden_layers:
        hidden = graph.activation(model.task.objective.head_activation, graph.dense(layer, hidden))
    return graph.dense(output_layer, hidden)


def _masked_lm_head(graph: Graph, model: PortableModel, hidden: str) -> str:
    return masked_lm_logits(graph, model.source.architecture, hidden, model.task.objective.scope)


def _l2_normalize_head(graph: Graph, model: PortableModel, hidden: str) -> str:
    return graph.op("LpNormalization", model.task.objective.project(graph, hidden), axis=1)


# For each `ExportedHead.kind`, a function that adds the head and returns its output.
_HEADS = {"dense": _dense_head, "masked_lm": _masked_lm_head, "l2_normalize": _l2_normalize_head}
