"""Finds and reads a pretrained checkpoint: a Hugging Face model, an original BERT, or a Bertline version."""

from __future__ import annotations

import abc
import functools
import hashlib
import json
import re
from collections.abc import Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np

from common.errors import InputError
from common.progress import log
from common.storage import BucketPath, local_folder
from models.encoders import hub, weight_files
from models.encoders.architecture import Architecture, is_kernel
from models.encoders.families import FAMILIES
from models.encoders.layout import CLASSIFIER_HEADS, WeightSpec
from models.encoders.sentence_modules import (
    MODULE_FILE_PATTERNS,
    MODULES_FILE,
    PROJECTION_HEAD,
    SentenceModules,
    read_modules,
    stored_projections,
)
from models.encoders.weight_files import NamedArrays, StoredTensor
from preprocessing.tokenization import vocabulary
from preprocessing.tokenization.vocabulary import Vocabulary
from registry.versions import MANIFEST, find_version, read_verified, version_at

# Each version keeps its config and tokenizer here in Hugging Face's format, so that it can be an encoder.
ENCODER_FOLDER = "assets.extra/encoder"
_WEIGHT_FILES = ("model.safetensors", "model-*-of-*.safetensors")
_SMALL_FILES = ("config.json", *vocabulary.TOKENIZER_FILES)
_MAX_SMALL_FILE_BYTES = 20 * 2**20
_ENCODER_WEIGHT = re.compile(r"(encoder|transformer|embeddings|layers).*\.(weight|bias)$")

type Arrays = dict[str, np.ndarray]


def open_checkpoint(name: str, *, check_weights: bool = True) -> Checkpoint:
    """Returns the checkpoint that `name` refers to: a Hugging Face id, a path or a bucket address.

    It raises InputError for any checkpoint that training could not load. A caller that needs only the
    tokenizer can leave out that check of the weights, and so their download.
    """
    path = Path(name)
    checkpoint: Checkpoint
    if "://" in name:
        checkpoint = VersionCheckpoint(name, _fetch_version(name))
    elif path.is_dir() and isinstance(version := version_at(path), Path) and _is_version(version):
        checkpoint = VersionCheckpoint(name, version)
    elif Path(f"{name}.index").exists():
        checkpoint = _Google(name, Path(f"{name}.index"))
    elif (index_files := list(path.glob("*.index"))) and not any(path.glob("*.safetensors")):
        checkpoint = _Google(name, max(index_files, key=_training_step))
    else:
        checkpoint = _HuggingFace(name)
    tokens, rows = len(checkpoint.vocabulary.tokens), checkpoint.architecture.vocabulary_size
    if tokens > rows:
        raise InputError(
            f"The encoder {name} has {tokens:,} tokens in its vocabulary but embeds only {rows:,}."
        )
    if check_weights:
        checkpoint.check_weights()
    return checkpoint


def _is_version(folder: Path) -> bool:
    """Returns whether Bertline wrote this SavedModel. A Hugging Face folder may also contain one."""
    return (folder / MANIFEST).exists() or (folder / ENCODER_FOLDER).exists()


def _training_step(index_file: Path) -> list[int]:
    """Returns a sort key: the last number in a name such as model.ckpt-9000.index, if there is one."""
    return [int(digits) for digits in re.findall(r"\d+", index_file.name)[-1:]]


def open_teacher(name: str) -> VersionCheckpoint:
    version = open_checkpoint(name) if "://" in name or Path(name).is_dir() else None
    if not isinstance(version, VersionCheckpoint):
        raise InputError(f"--teacher {name}: give the output folder of a run, or one of its versions.")
    return version


def exported_weights(folder: str) -> Arrays:
    """Returns all weights of a SavedModel that Bertline exported, including the head's."""
    return dict(_read_exported(folder))


def _read_exported(folder: str) -> NamedArrays:
    pattern = r"weights/([^/]+)/\.ATTRIBUTES/VARIABLE_VALUE"
    for name, value in weight_files.read_tensorflow(f"{folder}/variables/variables", pattern):
        # TensorFlow's object-based checkpoints escape "/" as ".S".
        yield name.replace(".S", "/"), value


class Checkpoint(abc.ABC):
    """A pretrained encoder. Its weights are read on demand, so an unsupported model is refused at once."""

    vocabulary: Vocabulary
    embeds_texts = False  # whether it was trained to produce sentence embeddings
    sentence_modules = SentenceModules()
    revision: str | None = None  # its commit, if it is from the Hugging Face Hub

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
        self.config = config
        self._skipped_positions = self.family.skipped_positions(config)

    @abc.abstractmethod
    def files(self) -> list[Path]:
        """Returns the files that determine the encoder's outputs."""

    @abc.abstractmethod
    def check_weights(self) -> None:
        """Raises InputError if `weights` would. It holds at most one tensor in memory."""

    @abc.abstractmethod
    def weights(self, head: str | None = None) -> Arrays:
        """Returns the weights in float32 under our names, with kernels as [inputs, outputs].

        With `head`, the result includes whichever weights of that kind of head the checkpoint has.
        """

    def head_labels(self, kind: str) -> list[str]:
        """Returns the name of each output of its trained head, if it has a usable one of CLASSIFIER_HEADS."""
        return []

    def digest(self) -> str:
        digest = hashlib.sha256()
        for path in self.files():
            with path.open("rb") as file:
                for block in iter(functools.partial(file.read, 1 << 20), b""):
                    digest.update(block)
        return digest.hexdigest()

    def tokenizer_files(self) -> dict[str, bytes]:
        paths = (self.folder / name for name in vocabulary.TOKENIZER_FILES)
        return {path.name: path.read_bytes() for path in paths if path.exists()}

    def weight_specs(self) -> Iterator[WeightSpec]:
        return self.family.layout(self.architecture)

    def from_huggingface(self, spec: WeightSpec, stored: Mapping[str, np.ndarray]) -> np.ndarray:
        """Returns one of our weights, assembled from its sources in `stored`."""
        value = np.concatenate([stored[source] for source in spec.sources])
        value = value[self._skipped_positions :] if spec.name == "positions" else value
        return np.ascontiguousarray(value.T if is_kernel(spec.name) else value, np.float32)

    def to_huggingface(self, specs: Iterable[WeightSpec], weights: Arrays) -> Arrays:
        """Returns the weights in `specs` under Hugging Face's names. The inverse of `from_huggingface`."""
        stored: Arrays = {}
        for name, sources, _ in specs:
            value = weights[name].T if is_kernel(name) else weights[name]
            value = np.pad(value, [(self._skipped_positions, 0), (0, 0)]) if name == "positions" else value
            stored.update(zip(sources, map(np.ascontiguousarray, np.split(value, len(sources))), strict=True))
        return stored

    def _check_config(self, config: dict[str, Any]) -> None:
        if setting := self.family.unsupported_setting(config):
            raise InputError(f"The encoder {self.name} sets {setting}, which is not supported.")
        # Only a dataclass field with a default is an attribute of the class.
        required = [key for name, key in self.family.config_keys.items() if not hasattr(Architecture, name)]
        if missing := [key for key in required if key not in config]:
            raise InputError(f"The config of the encoder {self.name} lacks {', '.join(missing)}.")


class _Pretrained(Checkpoint):
    """A checkpoint whose weights have Hugging Face's names and layout."""

    @abc.abstractmethod
    def _describe(self) -> dict[str, StoredTensor]:
        """Returns a description of each stored tensor. A damaged file raises InputError."""

    @abc.abstractmethod
    def _read(self, names: Container[str]) -> NamedArrays:
        """Yields the stored tensors that have these names."""

    def check_weights(self) -> None:
        specs = list(self.weight_specs())
        if fault := self._first_fault(specs):
            raise InputError(fault)
        # Heads and the pooler may be left over. A leftover encoder weight means that outputs would be wrong.
        used = {source for spec in specs for source in spec.sources}.union(self.family.ignored_weights)
        if unused := sorted(filter(_ENCODER_WEIGHT.match, self._tensors.keys() - used)):
            raise InputError(
                f"The encoder {self.name} has a weight that its family does not use: {unused[0]}."
            )

    def weights(self, head: str | None = None) -> Arrays:
        self.check_weights()
        head_specs = self._head_specs(head) if head else []
        head_specs = [spec for spec in head_specs if spec.sources[0] in self._tensors]
        if fault := self._first_fault(head_specs):
            log.warning("%s Its head is not used.", fault)
            head_specs = []
        specs = [*self.weight_specs(), *head_specs]
        names = {self._tensors[source][0]: source for spec in specs for source in spec.sources}
        stored = {names[name]: value for name, value in self._read(names)}
        # Each source is released once it is converted, so that memory holds one copy of the model.
        return {
            spec.name: self.from_huggingface(spec, {source: stored.pop(source) for source in spec.sources})
            for spec in specs
        }

    def head_labels(self, kind: str) -> list[str]:
        names = self.config.get("id2label") or {}
        is_of_kind = any(name.endswith(kind) for name in self.config.get("architectures") or ())
        if not is_of_kind or not (specs := self._head_specs(kind)) or self._first_fault(specs):
            return []
        return [str(names.get(str(index))) for index in range(len(names))]

    def _head_specs(self, kind: str) -> list[WeightSpec]:
        if kind not in CLASSIFIER_HEADS:
            return list(self.family.head_specs(kind, self.architecture))
        return self.family.classifier_specs(
            kind, self.architecture.width, len(self.config.get("id2label") or ())
        )

    @functools.cached_property
    def _tensors(self) -> dict[str, tuple[str, StoredTensor]]:
        """Each tensor's name in the file and its description, by the name that the family uses for it."""
        tensors = {}
        for name, tensor in self._describe().items():
            source = name.removeprefix(self.family.prefix)
            tensors[source.replace(".gamma", ".weight").replace(".beta", ".bias")] = name, tensor
        return tensors

    def _first_fault(self, specs: Iterable[WeightSpec]) -> str | None:
        """Returns a sentence on the first of these weights that cannot be read, if there is one."""
        for name, sources, shape in specs:
            rows, *columns = shape[::-1] if is_kernel(name) else shape
            expected = (rows // len(sources) + self._skipped_positions * (name == "positions"), *columns)
            for source in sources:
                if source not in self._tensors:
                    return f"The encoder {self.name} lacks the weight {source}."
                _, tensor = self._tensors[source]
                if tensor.shape != expected:
                    return (
                        f"In the encoder {self.name}, the shape of {source} is {list(tensor.shape)}, "
                        f"but its config needs {list(expected)}."
                    )
                if tensor.unsupported_type:
                    return (
                        f"The encoder {self.name} stores {source} as {tensor.unsupported_type}. "
                        "Only floats of 16, 32 or 64 bits are read."
                    )
        return None


class _HuggingFace(_Pretrained):
    def __init__(self, name: str) -> None:
        try:
            folder = hub.locate(name, (*_SMALL_FILES, MODULES_FILE, *MODULE_FILE_PATTERNS))
        except InputError:
            # Offline, the cache may hold the encoder without the files that only embeddings need.
            folder = hub.locate(name, (*_SMALL_FILES, MODULES_FILE))
        super().__init__(name, folder / "config.json")
        # The Hub's client names each snapshot's folder after its commit.
        self.revision = None if Path(name).is_dir() else folder.name
        self.vocabulary = vocabulary.read_vocabulary(self.folder)
        self.embeds_texts = (self.folder / MODULES_FILE).exists()
        if self.embeds_texts:
            self.sentence_modules = read_modules(self.folder, self.architecture.width)

    def files(self) -> list[Path]:
        small_files = sorted(path for name in _SMALL_FILES for path in self.folder.glob(name))
        # Modules that amount to the defaults leave the digest as it would be without them.
        patterns = MODULE_FILE_PATTERNS if self.sentence_modules != SentenceModules() else ()
        module_files = sorted(path for pattern in patterns for path in self.folder.glob(pattern))
        return [*small_files, *module_files, *self._weight_files()]

    def weights(self, head: str | None = None) -> Arrays:
        if head == PROJECTION_HEAD:
            return super().weights() | dict(self.sentence_modules.projection_weights())
        return super().weights(head)

    def _describe(self) -> dict[str, StoredTensor]:
        return weight_files.describe_safetensors(self._weight_files())

    def _read(self, names: Container[str]) -> NamedArrays:
        return weight_files.read_safetensors(self._weight_files(), names)

    def _weight_files(self) -> list[Path]:
        if not any(self.folder.glob("*.safetensors")) and self.revision:
            log.info("Fetching the weights of %s", self.name)
        folder = hub.locate(hub.at_revision(self.name, self.revision), _WEIGHT_FILES)
        if files := sorted(path for pattern in _WEIGHT_FILES for path in folder.glob(pattern)):
            return files
        raise InputError(
            f"The encoder {self.name} has no model.safetensors. Pickled PyTorch weights are not read: "
            "load the model with transformers, call save_pretrained, and give that folder."
        )


class _Google(_Pretrained):
    """BERT's original TensorFlow checkpoint. The config and vocabulary are found by content, not by name."""

    def __init__(self, name: str, index_file: Path) -> None:
        self.name, self._index_file = name, index_file
        self._config_file = self._find_file("config JSON", rb'(?s)\A\s*\{.*"hidden_size"')
        self._vocabulary_file = self._find_file("vocabulary", rb"(?m)^\[CLS\]\r?$")
        super().__init__(name, self._config_file)
        self.vocabulary = vocabulary.read_vocabulary(self.folder, self._vocabulary_file)

    def files(self) -> list[Path]:
        shard_prefix = f"{self._index_file.stem}.data-"
        shards = sorted(path for path in self.folder.iterdir() if path.name.startswith(shard_prefix))
        tokenizer_config = self.folder.glob("tokenizer_config.json")
        return [self._config_file, self._vocabulary_file, *tokenizer_config, self._index_file, *shards]

    def tokenizer_files(self) -> dict[str, bytes]:
        return super().tokenizer_files() | {"vocab.txt": self._vocabulary_file.read_bytes()}

    def _describe(self) -> dict[str, StoredTensor]:
        # The index has the shapes too, but only reading a tensor shows that its data is intact.
        return {name: StoredTensor(value.shape) for name, value in self._read_all()}

    def _read(self, names: Container[str]) -> NamedArrays:
        return ((name, value) for name, value in self._read_all() if name in names)

    def _read_all(self) -> NamedArrays:
        pattern = r"((?:bert|cls)/.*(?:kernel|bias|gamma|beta|_embeddings|_weights))"
        for name, value in weight_files.read_tensorflow(str(self._index_file.with_suffix("")), pattern):
            renamed = re.sub(r"layer_(?=\d)", "layer.", name).replace("/", ".").replace("output_bias", "bias")
            renamed = re.sub(r"(kernel|output_weights)$", "weight", renamed)
            renamed = renamed.replace("_embeddings", "_embeddings.weight")
            yield renamed, value.T if name.endswith("kernel") else value

    def _find_file(self, description: str, pattern: bytes) -> Path:
        """Returns the only small file in the checkpoint's folder whose content matches `pattern`."""
        found = [
            path
            for path in sorted(self._index_file.parent.iterdir())
            if path.is_file()
            and path.stat().st_size < _MAX_SMALL_FILE_BYTES
            and re.search(pattern, path.read_bytes())
        ]
        if len(found) != 1:
            names = f"several: {', '.join(path.name for path in found)}" if found else "none"
            raise InputError(
                f"The encoder {self.name} needs one {description} beside {self._index_file.name}, "
                f"and has {names}."
            )
        return found[0]


class ExportedCheckpoint(Checkpoint):
    """The encoder in a SavedModel that Trainer exported."""

    def __init__(self, name: str, path: Path) -> None:
        super().__init__(name, path / ENCODER_FOLDER / "config.json")
        self.path, self.vocabulary = path, vocabulary.read_vocabulary(self.folder)

    def files(self) -> list[Path]:
        return sorted([*self.folder.iterdir(), *(self.path / "variables").iterdir()])

    def check_weights(self) -> None:
        for _ in _read_exported(str(self.path)):
            pass

    def weights(self, head: str | None = None) -> Arrays:
        keep_head = head is not None and head == self.config["bertline"]["head"]
        stored = _read_exported(str(self.path))
        return {name: value for name, value in stored if keep_head or not name.startswith("head/")}


class VersionCheckpoint(ExportedCheckpoint):
    """A model that Bertline pushed, used as an encoder, a teacher or the source of an export."""

    def __init__(self, name: str, path: Path) -> None:
        self.manifest = read_verified(path)
        super().__init__(name, path)
        self.embeds_texts = self.config["bertline"]["embeds_texts"]
        options, inherited = self.manifest.task_options, self.config["bertline"].get("pooling", "mean")
        self.sentence_modules = SentenceModules(
            # A bi-encoder's vectors are meant for the pooling that it was trained with.
            pooling=(self.embeds_texts and self.manifest.settings.get("pooling")) or inherited,
            prompt=options.get("prompt", ""),
            projections=stored_projections(options),
        )

    def check_weights(self) -> None:
        # Where the manifest has checksums, `read_verified` has already compared the files with them.
        if not self.manifest.files:
            super().check_weights()


def encoder_files(source: Checkpoint, layers: int, head: str | None, embeds_texts: bool) -> dict[str, bytes]:
    """Returns the files of ENCODER_FOLDER for a model that was trained from `source`."""
    config = source.family.with_layers(source.config, layers)
    config["bertline"] = {
        "head": head,
        "embeds_texts": embeds_texts,
        "pooling": source.sentence_modules.pooling,
    }
    return source.tokenizer_files() | {"config.json": json.dumps(config, indent=2).encode()}


@functools.cache
def _fetch_version(address: str) -> Path:
    """Returns a local copy of a version in a bucket, cached under a hash of its file listing."""
    version = find_version(address)
    assert isinstance(version, BucketPath)
    listing = [str(version), *((blob.name, blob.generation) for blob in version.objects())]
    name = hashlib.sha256(json.dumps(listing).encode()).hexdigest()[:16]
    copy: Path = huggingface_hub.cached_assets_path("bertline", "versions") / name
    if not copy.exists():
        log.info("Fetching %s", version)
        with local_folder(version, copy.parent) as fetched:
            # Another run may have fetched it in the meantime.
            if not copy.exists():
                fetched.rename(copy)
    return copy
