"""The kinds of checkpoint that the one encoder can compute, as a table."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu")

# A weight's own name, the checkpoint's names for its parts, and its shape.
type Entry = tuple[str, list[str], tuple[int, ...]]


@dataclass(frozen=True)
class Architecture:
    layers: int
    heads: int
    width: int
    inner_width: int
    vocabulary_size: int
    positions: int = 512
    segments: int = 2
    activation: str = "gelu"
    norm_epsilon: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1
    # Set if the embeddings are projected to `width`.
    embedding_width: int | None = None
    shared_layers: bool = False


@dataclass(frozen=True)
class Family:
    """How one kind of checkpoint names what the encoder needs."""

    name: str  # as in transformers' classes
    prefix: str
    settings: dict[str, str]  # Architecture field: key in config.json
    supported: dict[str, tuple[Any, ...]]  # key in config.json: the values that the encoder computes
    layer_prefix: str
    layer: dict[str, tuple[str, ...]]  # several modules are joined into one
    # The modules of the pretraining head, by our names for them.
    words_head: dict[str, str]
    constants: dict[str, Any] = field(default_factory=dict)  # Architecture fields that config.json lacks
    projection: str | None = None
    projects_always: bool = False
    # Positions are counted from after the padding token's id.
    skips_positions: bool = False

    def layout(self, size: Architecture) -> Iterator[Entry]:
        width, inner, narrow = size.width, size.inner_width, size.embedding_width or size.width
        tables = {
            "words": ("word", size.vocabulary_size),
            "positions": ("position", size.positions),
            "segments": ("token_type", size.segments),
        }
        for name, (source, rows) in tables.items():
            if rows:
                yield name, [f"embeddings.{source}_embeddings.weight"], (rows, narrow)
        yield from _module("norm", ["embeddings.LayerNorm"], (narrow,))
        if size.embedding_width:
            yield from _module("projection", [str(self.projection)], (narrow, width))
        kernels = {
            "attention_in": (width, 3 * width),
            "attention_out": (width, width),
            "inner": (width, inner),
            "outer": (inner, width),
        }
        for layer in range(1 if size.shared_layers else size.layers):
            for name, parts in self.layer.items():
                modules = [self.layer_prefix.format(layer) + part for part in parts]
                yield from _module(f"{layer}/{name}", modules, kernels.get(name, (width,)))

    def head_layout(self, kind: str, size: Architecture) -> Iterator[Entry]:
        """A head that the checkpoint may have: `spans` for answers, or `words` from pretraining."""
        width, narrow = size.width, size.embedding_width or size.width
        if kind == "spans":
            yield from _module("head/output", ["qa_outputs"], (width, 2))
            return
        shapes = {
            "transform": (width, narrow),
            "norm": (narrow,),
            "pooler": (width, width),
            "next": (width, 2),
        }
        for name, module in self.words_head.items():
            if name in shapes:
                yield from _module(f"head/{name}", [module], shapes[name])
        yield "head/words/bias", [f"{self.words_head['words']}.bias"], (size.vocabulary_size,)

    def architecture(self, config: Mapping[str, Any]) -> Architecture:
        values = self.constants | {name: config[key] for name, key in self.settings.items() if key in config}
        size = Architecture(**values)
        if size.embedding_width == size.width and not self.projects_always:
            size = replace(size, embedding_width=None)
        if self.skips_positions:
            size = replace(size, positions=size.positions - config.get("pad_token_id", 1) - 1)
        return size


def _module(name: str, modules: list[str], shape: tuple[int, ...]) -> Iterator[Entry]:
    yield f"{name}/{'kernel' if len(shape) == 2 else 'scale'}", [f"{one}.weight" for one in modules], shape
    yield f"{name}/bias", [f"{one}.bias" for one in modules], shape[-1:]


_BERT = Family(
    name="Bert",
    prefix="bert.",
    settings={
        "layers": "num_hidden_layers",
        "heads": "num_attention_heads",
        "width": "hidden_size",
        "inner_width": "intermediate_size",
        "vocabulary_size": "vocab_size",
        "positions": "max_position_embeddings",
        "segments": "type_vocab_size",
        "activation": "hidden_act",
        "norm_epsilon": "layer_norm_eps",
        "dropout": "hidden_dropout_prob",
        "attention_dropout": "attention_probs_dropout_prob",
    },
    supported={
        "hidden_act": ACTIVATIONS,
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
        "pruned_heads": ({},),
        "auto_map": (),
        "quantization_config": (),
    },
    layer_prefix="encoder.layer.{}.",
    layer={
        "attention_in": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention_out": ("attention.output.dense",),
        "attention_norm": ("attention.output.LayerNorm",),
        "inner": ("intermediate.dense",),
        "outer": ("output.dense",),
        "outer_norm": ("output.LayerNorm",),
    },
    words_head={
        "transform": "cls.predictions.transform.dense",
        "norm": "cls.predictions.transform.LayerNorm",
        "words": "cls.predictions",
        "pooler": "pooler.dense",
        "next": "cls.seq_relationship",
    },
)
_ROBERTA = replace(
    _BERT,
    name="Roberta",
    prefix="roberta.",
    words_head={"transform": "lm_head.dense", "norm": "lm_head.layer_norm", "words": "lm_head"},
    skips_positions=True,
)
_NARROW_EMBEDDINGS = _BERT.settings | {"embedding_width": "embedding_size"}

FAMILIES = {
    "bert": _BERT,
    "distilbert": Family(
        name="DistilBert",
        prefix="distilbert.",
        settings={
            "layers": "n_layers",
            "heads": "n_heads",
            "width": "dim",
            "inner_width": "hidden_dim",
            "vocabulary_size": "vocab_size",
            "positions": "max_position_embeddings",
            "activation": "activation",
            "dropout": "dropout",
            "attention_dropout": "attention_dropout",
        },
        supported=_BERT.supported | {"activation": ACTIVATIONS},
        layer_prefix="transformer.layer.{}.",
        layer={
            "attention_in": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
            "attention_out": ("attention.out_lin",),
            "attention_norm": ("sa_layer_norm",),
            "inner": ("ffn.lin1",),
            "outer": ("ffn.lin2",),
            "outer_norm": ("output_layer_norm",),
        },
        words_head={"transform": "vocab_transform", "norm": "vocab_layer_norm", "words": "vocab_projector"},
        constants={"segments": 0},
    ),
    "electra": replace(
        _BERT,
        name="Electra",
        prefix="electra.",
        settings=_NARROW_EMBEDDINGS,
        words_head={
            "transform": "generator_predictions.dense",
            "norm": "generator_predictions.LayerNorm",
            "words": "generator_lm_head",
        },
        constants={"embedding_width": 128},
        projection="embeddings_project",
    ),
    "albert": Family(
        name="Albert",
        prefix="albert.",
        settings=_NARROW_EMBEDDINGS,
        supported=_BERT.supported | {"num_hidden_groups": (1,), "inner_group_num": (1,)},
        layer_prefix="encoder.albert_layer_groups.{}.albert_layers.0.",
        layer={
            "attention_in": ("attention.query", "attention.key", "attention.value"),
            "attention_out": ("attention.dense",),
            "attention_norm": ("attention.LayerNorm",),
            "inner": ("ffn",),
            "outer": ("ffn_output",),
            "outer_norm": ("full_layer_layer_norm",),
        },
        words_head={
            "transform": "predictions.dense",
            "norm": "predictions.LayerNorm",
            "words": "predictions",
        },
        constants={"embedding_width": 128, "shared_layers": True, "activation": "gelu_new"},
        projection="encoder.embedding_hidden_mapping_in",
        projects_always=True,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, name="XLMRoberta"),
}
