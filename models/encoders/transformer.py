"""The encoder's forward pass, written once for every family and every backend.

A family selects its blocks through `Architecture`, and a backend supplies `Operations`.
"""

from dataclasses import dataclass

import numpy as np

from models.encoders.architecture import FINAL_NORM, WORD_EMBEDDINGS, Architecture
from models.encoders.attention import Attend, self_attention
from models.encoders.operations import Layers, Operations


def embed[Tensor](
    ops: Layers[Tensor],
    architecture: Architecture,
    token_ids: Tensor,
    positions: Tensor,
    segment_ids: Tensor,
) -> Tensor:
    """Returns the normalized sum of each token's word, position and segment embeddings."""
    hidden = ops.gather(ops.weight(WORD_EMBEDDINGS), token_ids)
    if architecture.trigram_embeddings:
        hidden = ops.dense("projection", _with_neighbours(ops, hidden, positions))
    if architecture.embeds_positions:
        hidden = ops.add(hidden, ops.gather(ops.weight("positions"), positions))
    if architecture.segments:
        # RoBERTa has a single segment embedding, which both texts of a pair use.
        segment_ids = ops.minimum(segment_ids, architecture.segments - 1)
        hidden = ops.add(hidden, ops.gather(ops.weight("segments"), segment_ids))
    return _norm(ops, architecture, "norm", hidden)


def _with_neighbours[Tensor](ops: Layers[Tensor], words: Tensor, positions: Tensor) -> Tensor:
    """Returns each token's vector between the next token's and the previous one's, or zeros at the ends."""
    # A token at position 0 begins a sequence, so it and the token before it are not neighbours.
    has_previous = ops.gather(ops.constant(np.array([[0.0], [1.0]])), ops.minimum(positions, 1))
    following = ops.roll(ops.multiply(words, has_previous), -1)
    return ops.concatenate([following, words, ops.multiply(ops.roll(words, 1), has_previous)])


def _norm[Tensor](ops: Layers[Tensor], architecture: Architecture, name: str, inputs: Tensor) -> Tensor:
    return ops.affine(name, inputs) if architecture.affine_norms else ops.layer_norm(name, inputs)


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
    layers = range(first_layer, architecture.layers)
    attend = self_attention(ops, architecture, len(layers))
    # The embeddings are float32, and everything from here on is in the compute dtype.
    hidden = ops.dropout(ops.to_compute_dtype(hidden))
    if architecture.embedding_width and not architecture.trigram_embeddings and first_layer == 0:
        hidden = ops.dense("projection", hidden)
    hidden = ops.start_layers(hidden, len(layers))
    for number in layers:
        kept = output_positions if number == layers[-1] else None
        layer = _Layer(ops, architecture, attend, 0 if architecture.shared_layers else number, kept)
        hidden = _LAYER_KINDS[architecture.layer_kind](layer, hidden)
    return ops.layer_norm(FINAL_NORM, hidden) if architecture.final_norm else hidden


@dataclass(frozen=True)
class _Layer[Tensor]:
    """The blocks of one layer, from which each kind of layer is assembled."""

    ops: Operations[Tensor]
    architecture: Architecture
    attention: Attend[Tensor]
    number: int
    output_positions: Tensor | None

    def dense(self, name: str, inputs: Tensor) -> Tensor:
        return self.ops.dense(f"{self.number}/{name}", inputs)

    def norm(self, name: str, inputs: Tensor) -> Tensor:
        return _norm(self.ops, self.architecture, f"{self.number}/{name}", inputs)

    def add(self, residual: Tensor, update: Tensor) -> Tensor:
        return self.ops.add(residual, self.ops.residual_dropout(update))

    def attend(self, hidden: Tensor, qkv: Tensor) -> tuple[Tensor, Tensor]:
        """Returns `hidden` and the attention's output, for the tokens that are still needed."""
        ops, context = self.ops, self.attention(self.number, qkv)
        if (kept := self.output_positions) is not None:
            # After the last attention no token affects another, so the unread ones can be dropped.
            hidden, context = ops.gather(hidden, kept), ops.gather(context, kept)
            hidden = ops.start_layers(hidden, 1)
        return hidden, self.dense("attention_out", context)

    def feed_forward(self, inputs: Tensor, prefix: str = "") -> Tensor:
        ops, architecture, inner = self.ops, self.architecture, self.dense(f"{prefix}inner", inputs)
        if not architecture.gated:
            return self.dense(f"{prefix}outer", ops.activation(architecture.activation, inner))
        inner, gate = ops.split(inner, [architecture.inner_width] * 2)
        return self.dense(
            f"{prefix}outer", ops.multiply(ops.activation(architecture.activation, inner), gate)
        )


def _post_norm_layer[Tensor](layer: _Layer[Tensor], hidden: Tensor) -> Tensor:
    """BERT: each residual sum is normalized."""
    hidden, update = layer.attend(hidden, layer.dense("attention_in", hidden))
    hidden = layer.norm("attention_norm", layer.add(hidden, update))
    return layer.norm("outer_norm", layer.add(hidden, layer.feed_forward(hidden)))


def _pre_norm_layer[Tensor](layer: _Layer[Tensor], hidden: Tensor) -> Tensor:
    """ModernBERT: the input of each branch is normalized, and the residual sums are not."""
    inputs = layer.norm("attention_norm", hidden) if layer.number else hidden
    hidden = layer.add(*layer.attend(hidden, layer.dense("attention_in", inputs)))
    return layer.add(hidden, layer.feed_forward(layer.norm("outer_norm", hidden)))


def _bottleneck_layer[Tensor](layer: _Layer[Tensor], hidden: Tensor) -> Tensor:
    """MobileBERT: attention and several feed-forward blocks work at a fraction of the hidden size."""
    ops = layer.ops
    query_key = layer.dense(
        "query_key", layer.norm("attention_down_norm", layer.dense("attention_down", hidden))
    )
    hidden, update = layer.attend(hidden, ops.concatenate([query_key, layer.dense("value", hidden)]))
    narrow = layer.norm("down_norm", layer.dense("down", hidden))
    narrow = layer.norm("attention_norm", ops.add(narrow, update))
    for prefix in layer.architecture.feed_forward_prefixes():
        narrow = layer.norm(f"{prefix}outer_norm", ops.add(narrow, layer.feed_forward(narrow, prefix)))
    return layer.norm("up_norm", layer.add(hidden, layer.dense("up", narrow)))


_LAYER_KINDS = {"post_norm": _post_norm_layer, "pre_norm": _pre_norm_layer, "bottleneck": _bottleneck_layer}


def masked_lm_logits[Tensor](
    ops: Layers[Tensor], architecture: Architecture, hidden: Tensor, scope: str
) -> Tensor:
    """Returns a logit for each token of the vocabulary. The names of the weights start with `scope`."""
    activation = architecture.head_activation or architecture.activation
    hidden = ops.activation(activation, ops.dense(f"{scope}/transform", hidden))
    hidden = ops.layer_norm(f"{scope}/norm", hidden)
    if not (untied_width := architecture.untied_width):
        return ops.tied_dense(f"{scope}/words", hidden)
    tied, untied = ops.split(hidden, [architecture.width - untied_width, untied_width])
    return ops.add(
        ops.tied_dense(f"{scope}/words", tied), ops.matmul(untied, ops.weight(f"{scope}/untied/table"))
    )
