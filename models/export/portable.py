"""A version reduced to what every format needs: an encoder, a pooling and a plain head."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from models.encoders.checkpoint import Arrays, Version, exported_weights
from models.tasks import task_for
from models.tasks.base import Task
from models.tasks.head import is_trainable


@dataclass(frozen=True)
class PortableModel:
    """The head's standardization and calibration are folded into its layers."""

    source: Version
    manifest: dict[str, Any]
    task: Task
    weights: Arrays

    @classmethod
    def of(cls, version: Path) -> PortableModel:
        source = Version(str(version), version)
        manifest = source.manifest
        task, stored = task_for(manifest), exported_weights(str(version))
        weights = {name: value for name, value in stored.items() if is_trainable(name)}
        if layers := head_layers(weights):
            first, last = layers[0], layers[-1]
            weights[f"{first}/kernel"] = weights[f"{first}/kernel"] * stored["head/gain"]
            weights[f"{first}/bias"] = (
                weights[f"{first}/bias"] - stored["head/centre"] @ weights[f"{first}/kernel"]
            )
            scale, shift = map(np.float32, task.scaling(manifest["training"]["validation"]))
            weights[f"{last}/kernel"] = weights[f"{last}/kernel"] * scale
            weights[f"{last}/bias"] = weights[f"{last}/bias"] * scale + shift
        return cls(source, manifest, task, weights)

    @property
    def validation(self) -> dict[str, Any]:
        return self.manifest["training"]["validation"]

    @property
    def max_length(self) -> int:
        return self.manifest["tokens"]["max_length"]

    @property
    def pooling(self) -> str | None:
        """None if the head reads every token."""
        by_row = self.task.transformers_class in ("", "ForSequenceClassification")
        return self.manifest["settings"]["pooling"] if by_row else None


def head_layers(weights: Arrays) -> list[str]:
    """The plain head's dense layers in order, with GELU between them."""
    hidden = sum(name.split("/")[1].isdigit() for name in weights if name.startswith("head/")) // 2
    return [*(f"head/{layer}" for layer in range(hidden)), "head/output"] * ("head/output/kernel" in weights)
