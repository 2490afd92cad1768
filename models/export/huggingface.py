"""A folder that transformers loads."""

from __future__ import annotations

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from common.errors import InputError
from models.encoders.checkpoint import Arrays, open_checkpoint
from models.encoders.families import Entry
from models.export.portable import PortableModel, head_layers
from models.export.tokenizer_files import write_json

_WEIGHTS = "model.safetensors"
_KEPT_CONFIG = ("model_type", "pad_token_id", "bos_token_id", "eos_token_id")
# transformers' own classifiers read the first token through a tanh, and so cannot hold our head.
_CLASSIFIER = Path(__file__).with_name("classifier.py.txt")
# Without `trust_remote_code`, transformers would build its own classifier, give it a random head and only
# warn.
# It does refuse a weight of the wrong shape, so these are stored with one.
_STOCK_HEADS = ("classifier.weight", "classifier.out_proj.weight")
_POOLING_MODES = {"cls": "cls_token", "mean": "mean_tokens", "max": "max_tokens"}


def write_weights(model: PortableModel, folder: Path) -> None:
    """And a config that describes the encoder alone, which `complete` then adds to."""
    source = model.source
    stored: Arrays = {}
    prefix = source.family.prefix * bool(model.task.transformers_class)
    entries = [(name, [prefix + part for part in parts]) for name, parts, _ in source.layout()]
    for name, parts in [*entries, *(entry[:2] for entry in _head_entries(model))]:
        value = model.weights[name].T if name.endswith("kernel") else model.weights[name]
        value = np.pad(value, [(source.skipped_positions, 0), (0, 0)]) if name == "positions" else value
        stored |= dict(zip(parts, map(np.ascontiguousarray, np.split(value, len(parts))), strict=True))
    if model.task.transformers_class and model.pooling:
        stored |= dict.fromkeys(_STOCK_HEADS, np.zeros((1, 1), np.float32))
    safetensors.numpy.save_file(stored, folder / _WEIGHTS, {"format": "pt"})
    write_json(folder / "config.json", _encoder_config(model))


def read_back(model: PortableModel, folder: Path) -> PortableModel:
    stored, weights = safetensors.numpy.load_file(folder / _WEIGHTS), open_checkpoint(str(folder)).weights()
    head: Arrays = {name: stored[part].T for name, [part], _ in _head_entries(model)}
    return dataclasses.replace(model, weights=weights | head)


def complete(model: PortableModel, folder: Path) -> None:
    kind, family = model.task.transformers_class, model.source.family
    config = _encoder_config(model) | model.task.transformers_config(model.validation)
    config["architectures"] = [family.name + (kind or "Model")]
    if kind and model.pooling:
        widths = [len(model.weights[f"{layer}/bias"]) for layer in head_layers(model.weights)]
        config |= {
            "architectures": ["PooledClassifier"],
            "auto_map": {f"AutoModel{kind}": "classifier.PooledClassifier"},
            "pooling": model.pooling,
            "head_widths": widths,
        }
        (folder / "classifier.py").write_text(_CLASSIFIER.read_text().replace("FAMILY", family.name))
    elif model.pooling:
        _describe_for_sentence_transformers(model, folder)
    write_json(folder / "config.json", config)


def _encoder_config(model: PortableModel) -> dict[str, Any]:
    source = model.source
    values = {
        key: source.config[key]
        for key in (*_KEPT_CONFIG, *source.family.settings.values())
        if key in source.config
    }
    return values | {"pad_token_id": source.config.get("pad_token_id", source.vocabulary.padding_id)}


def _head_entries(model: PortableModel) -> list[Entry]:
    source, layers = model.source, head_layers(model.weights)
    if kind := model.task.pretrained_head:
        entries = source.family.head_layout(kind, source.architecture)
        return [entry for entry in entries if not entry[0].startswith(("head/pooler", "head/next"))]
    if not model.pooling and len(layers) > 1:
        raise InputError(
            "transformers tags words with one layer, and this model has hidden_layers. Export ONNX."
        )
    modules = [f"classifier.{number}" if model.pooling else "classifier" for number in range(len(layers))]
    return [
        (f"{layer}/{ours}", [f"{module}.{theirs}"], ())
        for layer, module in zip(layers, modules, strict=True)
        for ours, theirs in (("kernel", "weight"), ("bias", "bias"))
    ]


def _describe_for_sentence_transformers(model: PortableModel, folder: Path) -> None:
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(paths.items())
    ]
    write_json(folder / "modules.json", modules)
    modes = {f"pooling_mode_{mode}": kind == model.pooling for kind, mode in _POOLING_MODES.items()}
    (folder / "1_Pooling").mkdir()
    write_json(
        folder / "1_Pooling" / "config.json",
        modes | {"word_embedding_dimension": model.source.architecture.width},
    )
