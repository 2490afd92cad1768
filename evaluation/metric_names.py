"""How metrics are named to a reader."""

from __future__ import annotations

from collections.abc import Mapping

from preprocessing.label_names import label_key
from registry.versions import Manifest

_OF_POSITIVE_CLASS = ("f1", "positive_precision", "positive_recall")


def describe_metric(name: str, positive_class: str | None) -> str:
    return f"{name} for {positive_class!r}" if positive_class and name in _OF_POSITIVE_CLASS else name


def describe_metrics(metrics: Mapping[str, float], positive_class: str | None) -> str:
    return ", ".join(
        f"{describe_metric(name, positive_class)} {value:.3f}" for name, value in metrics.items()
    )


def stored_positive_class(manifest: Manifest) -> str | None:
    """Returns the class that a version's stored `f1` describes. Up to release 0.3, that sorted last."""
    if "positive_class" in manifest:
        return manifest["positive_class"]
    is_binary = manifest["task"] == "classification" and len(manifest["labels"]) == 2
    return max(manifest["labels"], key=label_key) if is_binary else None
