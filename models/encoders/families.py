"""The supported encoder families: how each one's config and weights map to ours.

Our names for the encoder's weights are `words`, `positions`, `segments`, `norm/...`, `projection/...` and
`LAYER/MODULE/...`, as in `3/inner/kernel`. A task's weights start with `head/`.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu")
WORD_EMBEDDINGS = "words"


def layer_number(weight_name: str) -> int | None:
    """Returns the encoder layer that a weight belongs to, or None for the embeddings and the head."""
    prefix = weight_name.partition("/")[0]
    return int(prefix) if prefix.isdigit() else None


def is_kernel(weight_name: str) -> bool:
    return weight_name.endswith("/kernel")


class WeightSpec(NamedTuple):
    name: str
    sources: list[str]  # the Hugging Face weights that are concatenated into this one
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Architecture:
    """An encoder's sizes, and the choices that select its blocks in transformer.py."""

    layers: int
    heads: int
    width: int  # the hidden size
    inner_width: int  # the feed-forward size
    vocabulary_size: int
    positions: int = 512
    segments: int = 2  # 0 if there are no segment embeddings
    activation: str = "gelu"
    norm_epsilon: float = 1e-12
    dropout: float = 0.1
    attention_dropout: float = 0.1
    embedding_width: int | None = None  # set if the embeddings are projected to `width`
    shared_layers: bool = False  # whether every layer uses the weights of layer 0


@dataclass(frozen=True)
class Family:
    """How the checkpoints of one `model_type` name their settings and weights."""

    name: str  # as in transformers' class names
    prefix: str  # of the encoder's weights, in a checkpoint that also has a head
    config_keys: dict[str, str]  # Architecture field: its key in config.json
    supported_values: dict[str, tuple[Any, ...]]  # key in config.json: the values that we implement
    layer_prefix: str
    layer_modules: dict[str, tuple[str, ...]]  # our module: the checkpoint's modules, concatenated
    pretraining_head: dict[str, str]  # our module: the checkpoint's module
    defaults: dict[str, Any] = field(default_factory=dict)  # Architecture fields that config.json may lack
    projection: str | None = None  # the module that projects the embeddings to the hidden size
    always_projects: bool = False  # even if the two sizes are equal
    skips_positions: bool = False  # whether position ids start after the padding token's id

    def layout(self, architecture: Architecture) -> Iterator[WeightSpec]:
        """Yields the spec of each of the encoder's weights."""
        width, inner_width = architecture.width, architecture.inner_width
        embedding_width = architecture.embedding_width or width
        tables = {
            WORD_EMBEDDINGS: ("word", architecture.vocabulary_size),
            "positions": ("position", architecture.positions),
            "segments": ("token_type", architecture.segments),
        }
        for name, (source, rows) in tables.items():
            if rows:
                yield WeightSpec(name, [f"embeddings.{source}_embeddings.weight"], (rows, embedding_width))
        yield from module_specs("norm", ["embeddings.LayerNorm"], (embedding_width,))
        if architecture.embedding_width:
            yield from module_specs("projection", [str(self.projection)], (embedding_width, width))
        kernel_shapes = {
            "attention_in": (width, 3 * width),
            "attention_out": (width, width),
            "inner": (width, inner_width),
            "outer": (inner_width, width),
        }
        for layer in range(1 if architecture.shared_layers else architecture.layers):
            for name, modules in self.layer_modules.items():
                sources = [self.layer_prefix.format(layer) + module for module in modules]
                yield from module_specs(f"{layer}/{name}", sources, kernel_shapes.get(name, (width,)))

    def head_specs(
        self, kind: str, architecture: Architecture, next_sentence: bool = True
    ) -> Iterator[WeightSpec]:
        """Yields the specs of a head: "spans" for question answering, or "words" for pretraining."""
        width, embedding_width = architecture.width, architecture.embedding_width or architecture.width
        if kind == "spans":
            yield from module_specs("head/output", ["qa_outputs"], (width, 2))
            return
        shapes = {"transform": (width, embedding_width), "norm": (embedding_width,)}
        shapes |= {"pooler": (width, width), "next": (width, 2)} if next_sentence else {}
        for name, module in self.pretraining_head.items():
            if name in shapes:
                yield from module_specs(f"head/{name}", [module], shapes[name])
        bias = f"{self.pretraining_head['words']}.bias"
        yield WeightSpec("head/words/bias", [bias], (architecture.vocabulary_size,))

    def architecture(self, config: Mapping[str, Any]) -> Architecture:
        stated = {name: config[key] for name, key in self.config_keys.items() if key in config}
        result = Architecture(**self.defaults | stated)
        if result.embedding_width == result.width and not self.always_projects:
            result = replace(result, embedding_width=None)
        if self.skips_positions:
            result = replace(result, positions=result.positions - config.get("pad_token_id", 1) - 1)
        return result


def module_specs(name: str, sources: list[str], shape: tuple[int, ...]) -> Iterator[WeightSpec]:
    """Yields the two weights of a dense layer, or of a layer norm if `shape` has one dimension."""
    kind = "kernel" if len(shape) == 2 else "scale"
    yield WeightSpec(f"{name}/{kind}", [f"{source}.weight" for source in sources], shape)
    yield WeightSpec(f"{name}/bias", [f"{source}.bias" for source in sources], shape[-1:])


_BERT = Family(
    name="Bert",
    prefix="bert.",
    config_keys={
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
    supported_values={
        "hidden_act": ACTIVATIONS,
        "position_embedding_type": ("absolute",),
        "is_decoder": (False,),
        "add_cross_attention": (False,),
        "pruned_heads": ({},),
        "auto_map": (),
        "quantization_config": (),
    },
    layer_prefix="encoder.layer.{}.",
    layer_modules={
        "attention_in": ("attention.self.query", "attention.self.key", "attention.self.value"),
        "attention_out": ("attention.output.dense",),
        "attention_norm": ("attention.output.LayerNorm",),
        "inner": ("intermediate.dense",),
        "outer": ("output.dense",),
        "outer_norm": ("output.LayerNorm",),
    },
    pretraining_head={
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
    pretraining_head={"transform": "lm_head.dense", "norm": "lm_head.layer_norm", "words": "lm_head"},
    skips_positions=True,
)
_KEYS_WITH_EMBEDDING_SIZE = _BERT.config_keys | {"embedding_width": "embedding_size"}

FAMILIES = {
    "bert": _BERT,
    "distilbert": Family(
        name="DistilBert",
        prefix="distilbert.",
        config_keys={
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
        supported_values=_BERT.supported_values | {"activation": ACTIVATIONS},
        layer_prefix="transformer.layer.{}.",
        layer_modules={
            "attention_in": ("attention.q_lin", "attention.k_lin", "attention.v_lin"),
            "attention_out": ("attention.out_lin",),
            "attention_norm": ("sa_layer_norm",),
            "inner": ("ffn.lin1",),
            "outer": ("ffn.lin2",),
            "outer_norm": ("output_layer_norm",),
        },
        pretraining_head={
            "transform": "vocab_transform",
            "norm": "vocab_layer_norm",
            "words": "vocab_projector",
        },
        defaults={"segments": 0},
    ),
    "electra": replace(
        _BERT,
        name="Electra",
        prefix="electra.",
        config_keys=_KEYS_WITH_EMBEDDING_SIZE,
        pretraining_head={
            "transform": "generator_predictions.dense",
            "norm": "generator_predictions.LayerNorm",
            "words": "generator_lm_head",
        },
        defaults={"embedding_width": 128},
        projection="embeddings_project",
    ),
    "albert": Family(
        name="Albert",
        prefix="albert.",
        config_keys=_KEYS_WITH_EMBEDDING_SIZE,
        supported_values=_BERT.supported_values | {"num_hidden_groups": (1,), "inner_group_num": (1,)},
        layer_prefix="encoder.albert_layer_groups.{}.albert_layers.0.",
        layer_modules={
            "attention_in": ("attention.query", "attention.key", "attention.value"),
            "attention_out": ("attention.dense",),
            "attention_norm": ("attention.LayerNorm",),
            "inner": ("ffn",),
            "outer": ("ffn_output",),
            "outer_norm": ("full_layer_layer_norm",),
        },
        pretraining_head={
            "transform": "predictions.dense",
            "norm": "predictions.LayerNorm",
            "words": "predictions",
        },
        defaults={"embedding_width": 128, "shared_layers": True, "activation": "gelu_new"},
        projection="encoder.embedding_hidden_mapping_in",
        always_projects=True,
    ),
    "roberta": _ROBERTA,
    "xlm-roberta": replace(_ROBERTA, name="XLMRoberta"),
}
