"""Formats metric names and values for messages and reports."""

from collections.abc import Mapping

from preprocessing.label_names import label_key
from registry.versions import Manifest

_POSITIVE_CLASS_METRICS = ("f1", "positive_precision", "positive_recall")


def describe_metric(name: str, positive_class: str | None) -> str:
    return f"{name} for {positive_class!r}" if positive_class and name in _POSITIVE_CLASS_METRICS else name


def describe_metrics(metrics: Mapping[str, float], positive_class: str | None) -> str:
    parts = (f"{describe_metric(name, positive_class)} {value:.3f}" for name, value in metrics.items())
    return ", ".join(parts)


def stored_positive_class(manifest: Manifest) -> str | None:
    """Returns the class that a version's `f1` describes. Release 0.3 used the last in sorted order."""
    if "positive_class" in manifest:
        return manifest["positive_class"]
    is_binary = manifest["task"] == "classification" and len(manifest["labels"]) == 2
    return max(manifest["labels"], key=label_key) if is_binary else None
