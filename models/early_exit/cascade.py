"""Runs the layers in stages, and drops the rows that an exit answers, in any backend."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from registry.records import EarlyExit


class ConfidenceOps(Protocol):
    """What an early exit's confidence needs. ONNX's tensors are names, so arithmetic is here too."""

    def softmax(self, logits: Any) -> Any: ...
    def row_max(self, values: Any) -> Any: ...
    def constant(self, values: np.ndarray) -> Any: ...
    def add(self, first: Any, second: Any) -> Any: ...
    def multiply(self, first: Any, second: Any) -> Any: ...


# Returns a confidence for each row, given calibrated logits.
type Confidence = Callable[[ConfidenceOps, Any], Any]


class Stage[Tensor](Protocol):
    """Some rows of a batch, with their tokens' vectors after some number of layers."""

    @property
    def ops(self) -> Any:
        """The backend's `operations.Layers` and `ConfidenceOps`."""

    def after(self, layers: int) -> Self:
        """Returns these rows after this many layers in all. Zero means the embeddings."""

    def mean(self) -> Tensor:
        """Returns the mean of each row's vectors."""

    def final_logits(self) -> Tensor:
        """Runs the remaining layers, and returns the calibrated logits of the model's own head."""

    def where_below(
        self, confidence: Tensor, threshold: float, logits: Tensor, rest: Callable[[Self], Tensor]
    ) -> Tensor:
        """Returns `logits`, with the rows below the threshold replaced by `rest` of only those rows."""


def exit_scope(scope: str, layers: int) -> str:
    """Returns the name of the dense layer that gives calibrated logits after this many layers."""
    return f"{scope}/exit_{layers}"


def logits_with_exits[Tensor](
    stage: Stage[Tensor], early_exit: EarlyExit, scope: str, confidence: Confidence
) -> Tensor:
    def run(stage: Stage[Tensor], depths: Sequence[int]) -> Tensor:
        if not depths:
            return stage.final_logits()
        stage = stage.after(depths[0])
        logits = stage.ops.dense(exit_scope(scope, depths[0]), stage.mean())
        return stage.where_below(
            confidence(stage.ops, logits), early_exit.threshold, logits, lambda rest: run(rest, depths[1:])
        )

    return run(stage, [point.layers for point in early_exit.exits])
