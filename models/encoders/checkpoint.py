"""Finds a pretrained checkpoint and reads it: Hugging Face's, Google's original, or a version of our own."""

from __future__ import annotations

import abc
import functools
import hashlib
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
import ml_dtypes  # noqa: F401 - teaches NumPy bfloat16, in which some checkpoints are saved
import numpy as np
import safetensors
import safetensors.numpy

from common.errors import InputError
from common.progress import log
from common.storage import BucketPath, on_disk
from models.encoders.families import FAMILIES, Architecture, Entry
from preprocessing.tokenization import vocabulary
from preprocessing.tokenization.vocabulary import Vocabulary
from registry.versions import MANIFEST, find_version, read_verified, version_at

# In each version: its config and tokenizer in Hugging Face's format, so that it can be another run's encoder.
ENCODER_FOLDER = "assets.extra/encoder"
_WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors")
_SMALL_FILES = ("config.json", *vocabulary.FILES)
# sentence-transformers writes this beside an encoder that was trained to embed whole texts.
_MODULES_FILE = "modules.json"
_MOST_SMALL_FILE_BYTES = 20 * 2**20

type Arrays = dict[str, np.ndarray]


def open_checkpoint(name: str) -> Checkpoint:
    path = Path(name)
    checkpoint: Checkpoint
    if "://" in name:
        checkpoint = Version(name, _fetch_version(name))
    elif path.is_dir() and isinstance(version := version_at(path), Path) and _is_ours(version):
        checkpoint = Version(name, version)
    elif Path(f"{name}.index").exists():
        checkpoint = _Google(name, Path(f"{name}.index"))
    elif (saved := list(path.glob("*.index"))) and not any(path.glob("*.safetensors")):
        checkpoint = _Google(name, max(saved, key=lambda one: [*map(int, re.findall(r"\d+", one.name))][-1:]))
    else:
        checkpoint = _HuggingFace(name)
    tokens, rows = len(checkpoint.vocabulary.tokens), checkpoint.architecture.vocabulary_size
    if tokens > rows:
        raise InputError(
            f"The encoder {name} has {tokens:,} tokens in its vocabulary but embeds only {rows:,}."
        )
    return checkpoint


def _is_ours(version: Path) -> bool:
    """A Hugging Face folder may hold a SavedModel too."""
    return (version / MANIFEST).exists() or (version / ENCODER_FOLDER).exists()


def open_teacher(name: str) -> Version:
    version = open_checkpoint(name) if "://" in name or Path(name).is_dir() else None
    if not isinstance(version, Version):
        raise InputError(f"--teacher {name}: give the output folder of a run, or one of its versions.")
    return version


def exported_weights(folder: str) -> Arrays:
    """All the weights of a SavedModel of ours, its head's included."""
    stored = _read_tensorflow(f"{folder}/variables/variables", r"weights/([^/]+)/\.ATTRIBUTES/VARIABLE_VALUE")
    return {name.replace(".S", "/"): np.asarray(value) for name, value in stored.items()}


class Checkpoint(abc.ABC):
    """The weights are read only when asked for, so that an unsupported model is refused at once."""

    vocabulary: Vocabulary
    embeds_texts = False

    def __init__(self, name: str, config_file: Path) -> None:
        self.name, self.folder = name, config_file.parent
        try:
            # Checkpoints older than the model_type key are all BERT.
            config = {"model_type": "bert"} | json.loads(config_file.read_bytes())
        except (OSError, ValueError, TypeError) as error:
            raise InputError(f"The encoder {name} has no readable {config_file.name}: {error}") from error
        if config["model_type"] not in FAMILIES:
            raise InputError(
                f"The encoder {name} is a {config['model_type']} model. "
                f"The supported families are: {', '.join(FAMILIES)}."
            )
        self.family = FAMILIES[config["model_type"]]
        self._check_config(config)
        self.architecture = self.family.architecture(config)
        self.config, self.skipped_positions = (
            config,
            config.get("max_position_embeddings", 512) - self.architecture.positions,
        )

    @abc.abstractmethod
    def files(self) -> list[Path]:
        """All that decides what it computes."""

    @abc.abstractmethod
    def _stored(self) -> Arrays:
        """The weights, under Hugging Face's names."""

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in self.files():
            with path.open("rb") as file:
                for block in iter(functools.partial(file.read, 1 << 20), b""):
                    digest.update(block)
        return digest.hexdigest()

    def tokenizer_files(self) -> dict[str, bytes]:
        return {
            name: (self.folder / name).read_bytes()
            for name in vocabulary.FILES
            if (self.folder / name).exists()
        }

    def layout(self) -> Iterator[Entry]:
        return self.family.layout(self.architecture)

    def weights(self, head: str | None = None) -> Arrays:
        """In float32, under the encoder's own names, with kernels as [in, out].

        With `head`, as much of a trained head of that kind as the checkpoint has.
        """
        stored = {
            name.removeprefix(self.family.prefix)
            .replace(".gamma", ".weight")
            .replace(".beta", ".bias"): value
            for name, value in self._stored().items()
        }
        optional = self.family.head_layout(head, self.architecture) if head else ()
        weights = {}
        for name, sources, shape in (*self.layout(), *(one for one in optional if one[1][0] in stored)):
            if missing := [source for source in sources if source not in stored]:
                raise InputError(f"The encoder {self.name} lacks the weight {missing[0]}.")
            value = np.concatenate([stored.pop(source) for source in sources])
            value = value[self.skipped_positions :] if name == "positions" else value
            weights[name] = np.ascontiguousarray(value.T if name.endswith("kernel") else value, np.float32)
            if weights[name].shape != shape:
                raise InputError(
                    f"In the encoder {self.name}, the shape of {sources[0]} does not fit its config."
                )
        # Heads and the pooler are expected to be left over; a part of the encoder itself is not.
        if unused := [
            name for name in stored if re.match(r"(encoder|transformer|embeddings).*\.(weight|bias)$", name)
        ]:
            raise InputError(
                f"The encoder {self.name} has a weight that its family does not use: {unused[0]}."
            )
        return weights

    def _check_config(self, config: dict[str, Any]) -> None:
        for key, values in self.family.supported.items():
            if config.get(key) is not None and config[key] not in values:
                raise InputError(
                    f"The encoder {self.name} sets {key} to {config[key]!r}, which is not supported."
                )
        # Only a field with a default is an attribute of the class.
        settings = self.family.settings.items()
        if missing := [
            key for field, key in settings if key not in config and not hasattr(Architecture, field)
        ]:
            raise InputError(f"The config of the encoder {self.name} lacks {', '.join(missing)}.")


class _HuggingFace(Checkpoint):
    def __init__(self, name: str) -> None:
        super().__init__(name, _locate(name, (*_SMALL_FILES, _MODULES_FILE)) / "config.json")
        self.vocabulary = vocabulary.read_vocabulary(self.folder)
        self.embeds_texts = (self.folder / _MODULES_FILE).exists()

    def files(self) -> list[Path]:
        return [
            *sorted(path for name in _SMALL_FILES for path in self.folder.glob(name)),
            *self._weight_files(),
        ]

    def _stored(self) -> Arrays:
        stored: Arrays = {}
        for path in self._weight_files():
            try:
                stored |= safetensors.numpy.load_file(path)
            except safetensors.SafetensorError as error:
                raise InputError(f"{path} is damaged: {error}") from error
        return stored

    def _weight_files(self) -> list[Path]:
        if not any(self.folder.glob("*.safetensors")) and not Path(self.name).is_dir():
            log.info("Fetching the weights of %s", self.name)
        folder = _locate(self.name, _WEIGHT_FILES)
        if files := sorted(path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)):
            return files
        raise InputError(
            f"The encoder {self.name} has no model.safetensors. Pickled PyTorch weights are not read: "
            "load the model with transformers, call save_pretrained, and give that folder."
        )


class _Google(Checkpoint):
    """A TensorFlow checkpoint of BERT, beside a config and a vocabulary that are known by their content."""

    def __init__(self, name: str, index: Path) -> None:
        self.name, self._index = name, index
        self._config = self._only("config JSON", rb'(?s)\A\s*\{.*"hidden_size"')
        self._listing = self._only("vocabulary", rb"(?m)^\[CLS\]\r?$")
        super().__init__(name, self._config)
        self.vocabulary = vocabulary.read_vocabulary(self.folder, self._listing)

    def files(self) -> list[Path]:
        shards = [path for path in self.folder.iterdir() if path.name.startswith(f"{self._index.stem}.data-")]
        stated = self.folder.glob("tokenizer_config.json")
        return [self._config, self._listing, *stated, self._index, *sorted(shards)]

    def tokenizer_files(self) -> dict[str, bytes]:
        return super().tokenizer_files() | {"vocab.txt": self._listing.read_bytes()}

    def _stored(self) -> Arrays:
        stored = {}
        weights = r"((?:bert|cls)/.*(?:kernel|bias|gamma|beta|_embeddings|_weights))"
        for name, value in _read_tensorflow(str(self._index.with_suffix("")), weights).items():
            plain = re.sub(r"layer_(?=\d)", "layer.", name).replace("/", ".").replace("output_bias", "bias")
            plain = re.sub(r"(kernel|output_weights)$", "weight", plain).replace(
                "_embeddings", "_embeddings.weight"
            )
            stored[plain] = value.T if name.endswith("kernel") else value
        return stored

    def _only(self, what: str, pattern: bytes) -> Path:
        found = [
            path
            for path in sorted(self._index.parent.iterdir())
            if path.is_file()
            and path.stat().st_size < _MOST_SMALL_FILE_BYTES
            and re.search(pattern, path.read_bytes())
        ]
        if len(found) != 1:
            names = f"several: {', '.join(path.name for path in found)}" if found else "none"
            raise InputError(
                f"The encoder {self.name} needs one {what} beside {self._index.name}, and has {names}."
            )
        return found[0]


class Version(Checkpoint):
    def __init__(self, name: str, path: Path) -> None:
        self.manifest = read_verified(path)
        super().__init__(name, path / ENCODER_FOLDER / "config.json")
        self.path, self.vocabulary = path, vocabulary.read_vocabulary(self.folder)
        self.embeds_texts = self.config["bertline"]["embeds_texts"]

    def files(self) -> list[Path]:
        return sorted([*self.folder.iterdir(), *(self.path / "variables").iterdir()])

    def weights(self, head: str | None = None) -> Arrays:
        kept = head is not None and head == self.config["bertline"]["head"]
        return {name: value for name, value in self._stored().items() if kept or not name.startswith("head/")}

    def _stored(self) -> Arrays:
        """These have our own names already."""
        return exported_weights(str(self.path))


def encoder_files(source: Checkpoint, layers: int, head: str | None, embeds_texts: bool) -> dict[str, bytes]:
    """The content of ENCODER_FOLDER for a model that was trained from `source`."""
    own = {source.family.settings["layers"]: layers, "bertline": {"head": head, "embeds_texts": embeds_texts}}
    return source.tokenizer_files() | {"config.json": json.dumps(source.config | own, indent=2).encode()}


def _read_tensorflow(prefix: str, pattern: str) -> Arrays:
    """The variables whose names match, each under the pattern's group."""
    import tensorflow as tf

    try:
        reader = tf.train.load_checkpoint(prefix)
        found = filter(
            None, (re.fullmatch(pattern, name) for name in sorted(reader.get_variable_to_shape_map()))
        )
        return {match[1]: reader.get_tensor(match[0]) for match in found}
    except (tf.errors.OpError, ValueError, IndexError) as error:
        raise InputError(f"The checkpoint {prefix} is damaged or incomplete: {error}") from error


@functools.cache
def _fetch_version(address: str) -> Path:
    """A copy of a version in a bucket, kept beside the hub's downloads under a digest of its listing."""
    version = find_version(address)
    assert isinstance(version, BucketPath)
    listing = [str(version), *((blob.name, blob.generation) for blob in version.objects())]
    name = hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]
    copy = huggingface_hub.cached_assets_path("bertline", "versions") / name
    if not copy.exists():
        log.info("Fetching %s", version)
        with on_disk(version, copy.parent) as fetched:
            # Another run may have been quicker.
            if not copy.exists():
                fetched.rename(copy)
    return copy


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
