"""The encoder's forward pass, written once for every family and every backend.

A family selects its blocks through `Architecture`. A backend supplies `Operations`: TensorFlow's are in
forward.py, and ONNX's are in models/export/onnx_graph.py.
"""

from collections.abc import Callable
from typing import Protocol

from models.encoders.families import WORD_EMBEDDINGS, Architecture


class Layers[Tensor](Protocol):
    """One backend's layers that work on each token separately. `name` identifies stored weights."""

    def dense(self, name: str, inputs: Tensor) -> Tensor: ...
    def layer_norm(self, name: str, inputs: Tensor) -> Tensor: ...
    def activation(self, kind: str, inputs: Tensor) -> Tensor: ...

    def tied_dense(self, name: str, inputs: Tensor) -> Tensor:
        """Returns the output of a dense layer whose kernel is the transposed table of word embeddings."""


class Operations[Tensor](Layers[Tensor], Protocol):
    """All the array operations of one backend, on a flat list of tokens."""

    def weight(self, name: str) -> Tensor: ...
    def gather(self, values: Tensor, indices: Tensor) -> Tensor: ...
    def add(self, first: Tensor, second: Tensor) -> Tensor: ...
    def minimum(self, values: Tensor, limit: int) -> Tensor: ...
    def embedding_dropout(self, inputs: Tensor) -> Tensor: ...
    def residual_dropout(self, inputs: Tensor) -> Tensor: ...

    def self_attention(self, layers: int) -> Callable[[Tensor], Tensor]:
        """Returns the attention of this many layers, from concatenated queries, keys and values."""

    def start_layers(self, hidden: Tensor, layers: int) -> Tensor:
        """Returns `hidden` in the form that layers take, and prepares for this many layers of its shape."""


def embed[Tensor](
    ops: Operations[Tensor],
    architecture: Architecture,
    token_ids: Tensor,
    positions: Tensor,
    segment_ids: Tensor,
) -> Tensor:
    """Returns the normalized sum of each token's word, position and segment embeddings."""
    words = ops.gather(ops.weight(WORD_EMBEDDINGS), token_ids)
    hidden = ops.add(words, ops.gather(ops.weight("positions"), positions))
    if architecture.segments:
        # RoBERTa has a single segment embedding, which both texts of a pair use.
        segment_ids = ops.minimum(segment_ids, architecture.segments - 1)
        hidden = ops.add(hidden, ops.gather(ops.weight("segments"), segment_ids))
    return ops.layer_norm("norm", hidden)


def run_layers[Tensor](
    ops: Operations[Tensor],
    architecture: Architecture,
    hidden: Tensor,
    first_layer: int = 0,
    output_positions: Tensor | None = None,
) -> Tensor:
    """Returns the last layer's output for each token, or only for the tokens at `output_positions`.

    `hidden` is the result of `embed`, or the output of the layer below `first_layer`.
    """

    def add_and_norm(name: str, residual: Tensor, update: Tensor) -> Tensor:
        return ops.layer_norm(name, ops.add(residual, ops.residual_dropout(update)))

    layers = range(first_layer, architecture.layers)
    attend = ops.self_attention(len(layers))
    hidden = ops.embedding_dropout(hidden)
    if architecture.embedding_width and first_layer == 0:
        hidden = ops.dense("projection", hidden)
    hidden = ops.start_layers(hidden, len(layers))
    for number in layers:
        layer = 0 if architecture.shared_layers else number
        context = attend(ops.dense(f"{layer}/attention_in", hidden))
        if output_positions is not None and number == layers[-1]:
            # After the last attention no token affects another, so the unread ones can be dropped.
            hidden, context = ops.gather(hidden, output_positions), ops.gather(context, output_positions)
            hidden = ops.start_layers(hidden, 1)
        hidden = add_and_norm(f"{layer}/attention_norm", hidden, ops.dense(f"{layer}/attention_out", context))
        inner = ops.activation(architecture.activation, ops.dense(f"{layer}/inner", hidden))
        hidden = add_and_norm(f"{layer}/outer_norm", hidden, ops.dense(f"{layer}/outer", inner))
    return hidden


def masked_lm_logits[Tensor](
    ops: Layers[Tensor], architecture: Architecture, hidden: Tensor, scope: str
) -> Tensor:
    """Returns a logit for each token of the vocabulary. The names of the weights start with `scope`."""
    hidden = ops.activation(architecture.activation, ops.dense(f"{scope}/transform", hidden))
    return ops.tied_dense(f"{scope}/words", ops.layer_norm(f"{scope}/norm", hidden))
