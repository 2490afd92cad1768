"""Finds a pretrained checkpoint and reads it. All knowledge of Hugging Face's format is here."""

from __future__ import annotations

import functools
import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16, in which some checkpoints are saved
import numpy as np
import safetensors
import safetensors.numpy

from preprocessing import vocabulary
from preprocessing.errors import InputError
from preprocessing.progress import log

_WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors")
_SMALL_FILES = ("config.json", *vocabulary.FILES)
ACTIVATIONS = ("gelu", "gelu_new", "gelu_pytorch_tanh", "relu")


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


@dataclass(frozen=True)
class Family:
    """How one kind of checkpoint names what the encoder needs."""

    prefix: str
    settings: dict[str, str]  # Architecture field: key in config.json
    supported: dict[str, tuple[Any, ...]]  # key in config.json: the values that the encoder computes
    embeddings: dict[str, str]
    layer: dict[str, tuple[str, ...]]  # several modules are joined into one


FAMILIES = {
    "bert": Family(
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
        embeddings={
            "words": "embeddings.word_embeddings.weight",
            "positions": "embeddings.position_embeddings.weight",
            "segments": "embeddings.token_type_embeddings.weight",
            "norm/scale": "embeddings.LayerNorm.weight",
            "norm/bias": "embeddings.LayerNorm.bias",
        },
        layer={
            "attention_in": tuple(
                f"encoder.layer.{{}}.attention.self.{part}" for part in ("query", "key", "value")
            ),
            "attention_out": ("encoder.layer.{}.attention.output.dense",),
            "attention_norm": ("encoder.layer.{}.attention.output.LayerNorm",),
            "inner": ("encoder.layer.{}.intermediate.dense",),
            "outer": ("encoder.layer.{}.output.dense",),
            "outer_norm": ("encoder.layer.{}.output.LayerNorm",),
        },
    ),
}


class Checkpoint:
    def __init__(self, name: str) -> None:
        self.name = name
        # The weights are fetched only when needed, so that an unsupported model is refused at once.
        self.folder = _locate(name, _SMALL_FILES)
        config = self._read_config()
        self.family = FAMILIES[config["model_type"]]
        self.architecture = self._read_architecture(config)
        self.vocabulary = vocabulary.read_vocabulary(self.folder)
        if len(self.vocabulary.tokens) > self.architecture.vocabulary_size:
            raise InputError(
                f"The encoder {name} has {len(self.vocabulary.tokens):,} tokens in its vocabulary "
                f"but embeds only {self.architecture.vocabulary_size:,}."
            )

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in (*self._files(_SMALL_FILES), *self._weight_files()):
            with path.open("rb") as file:
                for block in iter(functools.partial(file.read, 1 << 20), b""):
                    digest.update(block)
        return digest.hexdigest()

    def weights(self) -> dict[str, np.ndarray]:
        """The encoder's weights in float32, under its own names, with kernels as [in, out]."""
        stored: dict[str, np.ndarray] = {}
        for path in self._weight_files():
            try:
                stored |= safetensors.numpy.load_file(path)
            except safetensors.SafetensorError as error:
                raise InputError(f"{path} is damaged: {error}") from error
        stored = {self._plain_name(name): value for name, value in stored.items()}

        weights = {}
        for name, sources, shape in self.layout():
            if missing := [source for source in sources if source not in stored]:
                raise InputError(f"The encoder {self.name} lacks the weight {missing[0]}.")
            value = np.concatenate([stored.pop(source) for source in sources])
            weights[name] = np.ascontiguousarray(value.T if name.endswith("kernel") else value, np.float32)
            if weights[name].shape != shape:
                raise InputError(
                    f"In the encoder {self.name}, the shape of {sources[0]} does not fit config.json."
                )
        # Heads and the pooler are expected to be left over; a part of the encoder itself is not.
        if unused := [name for name in stored if re.match(r"(encoder|embeddings)\..*\.(weight|bias)$", name)]:
            raise InputError(f"The encoder {self.name} has a weight that BERT does not use: {unused[0]}.")
        return weights

    def layout(self) -> Iterator[tuple[str, list[str], tuple[int, ...]]]:
        """Each weight's own name, the checkpoint's names for its parts, and its shape."""
        size = self.architecture
        width, inner = size.width, size.inner_width
        table_rows = {"words": size.vocabulary_size, "positions": size.positions, "segments": size.segments}
        for name, source in self.family.embeddings.items():
            yield name, [source], (table_rows[name], width) if name in table_rows else (width,)
        kernels = {
            "attention_in": (width, 3 * width),
            "attention_out": (width, width),
            "inner": (width, inner),
            "outer": (inner, width),
        }
        for layer in range(size.layers):
            for name, patterns in self.family.layer.items():
                modules = [pattern.format(layer) for pattern in patterns]
                shape = kernels.get(name, (width,))
                kind = "kernel" if name in kernels else "scale"
                yield f"{layer}/{name}/{kind}", [f"{module}.weight" for module in modules], shape
                yield f"{layer}/{name}/bias", [f"{module}.bias" for module in modules], shape[-1:]

    def _plain_name(self, name: str) -> str:
        return name.removeprefix(self.family.prefix).replace(".gamma", ".weight").replace(".beta", ".bias")

    def _files(self, patterns: tuple[str, ...]) -> list[Path]:
        folder = _locate(self.name, patterns)
        return sorted(path for pattern in patterns for path in folder.glob(pattern))

    def _weight_files(self) -> list[Path]:
        if not any(self.folder.glob("*.safetensors")) and not Path(self.name).is_dir():
            log.info("Fetching the weights of %s", self.name)
        if files := self._files(_WEIGHT_FILES):
            return files
        raise InputError(
            f"The encoder {self.name} has no model.safetensors. Pickled PyTorch weights are not read: "
            "load the model with transformers, call save_pretrained, and give that folder."
        )

    def _read_config(self) -> dict[str, Any]:
        try:
            # Checkpoints older than the model_type key are all BERT.
            config = {"model_type": "bert"} | json.loads((self.folder / "config.json").read_bytes())
        except (OSError, ValueError) as error:
            raise InputError(f"The encoder {self.name} has no readable config.json: {error}") from error
        if config["model_type"] not in FAMILIES:
            raise InputError(
                f"The encoder {self.name} is a {config['model_type']} model. "
                f"The supported families are: {', '.join(FAMILIES)}."
            )
        return config

    def _read_architecture(self, config: dict[str, Any]) -> Architecture:
        for key, values in self.family.supported.items():
            if config.get(key) is not None and config[key] not in values:
                raise InputError(
                    f"The encoder {self.name} sets {key} to {config[key]!r}, which is not supported."
                )
        settings = self.family.settings
        # Only a field with a default is an attribute of the class.
        if missing := [
            key for field, key in settings.items() if key not in config and not hasattr(Architecture, field)
        ]:
            raise InputError(f"The config.json of the encoder {self.name} lacks {', '.join(missing)}.")
        return Architecture(**{field: config[key] for field, key in settings.items() if key in config})


@functools.cache
def _locate(name: str, patterns: tuple[str, ...]) -> Path:
    if Path(name).is_dir():
        return Path(name)
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=list(patterns)))
    # The hub's client raises its own errors, its HTTP library's and ValueError, with no common base.
    except Exception as error:
        raise InputError(
            f"The encoder {name} is not a folder, and could not be fetched from Hugging Face: "
            f"{str(error).strip().partition(chr(10))[0]}"
        ) from error
