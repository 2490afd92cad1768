"""A version reduced to what every export format needs: an encoder, a pooling and a head."""

import itertools
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from models.encoders.checkpoint import Arrays, ExportedCheckpoint, VersionCheckpoint, exported_weights
from models.tasks import task_for
from models.tasks.base import Task
from models.tasks.head import is_trainable
from registry.records import CandidateManifest


class ExportedHead(NamedTuple):
    kind: Literal["dense", "masked_lm", "l2_normalize"]
    is_pooled: bool  # whether it reads one vector for each sequence, not one for each token
    output_name: str = "logits"


# The keys are the values of `ServingHead.transformers_class`.
_HEADS = {
    "ForSequenceClassification": ExportedHead("dense", is_pooled=True),
    "ForTokenClassification": ExportedHead("dense", is_pooled=False),
    "ForQuestionAnswering": ExportedHead("dense", is_pooled=False),
    "ForMaskedLM": ExportedHead("masked_lm", is_pooled=False),
    "": ExportedHead("l2_normalize", is_pooled=True, output_name="embedding"),
}


@dataclass(frozen=True)
class PortableModel:
    """A model whose feature standardization and calibration are folded into the head's dense layers."""

    source: ExportedCheckpoint
    manifest: CandidateManifest
    task: Task
    weights: Arrays
    trained_pooling: str

    @classmethod
    def from_version(cls, version: Path) -> Self:
        source = VersionCheckpoint(str(version), version)
        pooling = task_for(source.manifest).pooling(source.manifest.settings["pooling"], source)
        return cls.of(source, source.manifest, pooling)

    @classmethod
    def of(cls, source: ExportedCheckpoint, manifest: CandidateManifest, pooling: str) -> Self:
        task, stored = task_for(manifest), exported_weights(str(source.path))
        weights = {name: value for name, value in stored.items() if is_trainable(name)}
        model = cls(source, manifest, task, weights, pooling)
        if layers := model.dense_layers:
            first, last = layers[0], layers[-1]
            weights[f"{first}/kernel"] = kernel = weights[f"{first}/kernel"] * stored["head/gain"]
            weights[f"{first}/bias"] = weights[f"{first}/bias"] - stored["head/centre"] @ kernel
            scale, shift = map(np.float32, task.head.output_scaling(model.validation))
            weights[f"{last}/kernel"] = weights[f"{last}/kernel"] * scale
            weights[f"{last}/bias"] = weights[f"{last}/bias"] * scale + shift
        return model

    @property
    def validation(self) -> dict[str, Any]:
        return self.manifest.training.validation

    @property
    def max_length(self) -> int:
        return self.manifest.tokens.max_length

    @property
    def head(self) -> ExportedHead:
        return _HEADS[self.task.head.transformers_class]

    @property
    def pooling(self) -> str | None:
        """The kind of pooling, or None if the head reads every token."""
        return self.trained_pooling if self.head.is_pooled else None

    @property
    def output_width(self) -> int:
        if self.head.kind == "dense":
            return len(self.weights["head/output/bias"])
        if self.head.kind == "masked_lm":
            return self.source.architecture.vocabulary_size
        return self.task.objective.embedding_width(self.source.architecture)

    @property
    def dense_layers(self) -> list[str]:
        """The names of a dense head's layers in order. Other heads have none."""
        names = (f"head/{number}" for number in itertools.count())
        hidden_layers = itertools.takewhile(lambda name: f"{name}/kernel" in self.weights, names)
        return [*hidden_layers, "head/output"] if self.head.kind == "dense" else []
