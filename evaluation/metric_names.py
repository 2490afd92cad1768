"""Formats metric names and values for messages and reports."""

from collections.abc import Mapping

_POSITIVE_CLASS_METRICS = ("f1", "positive_precision", "positive_recall")


def describe_metric(name: str, positive_class: str | None) -> str:
    return f"{name} for {positive_class!r}" if positive_class and name in _POSITIVE_CLASS_METRICS else name


def describe_metrics(metrics: Mapping[str, float], positive_class: str | None) -> str:
    parts = (f"{describe_metric(name, positive_class)} {value:.3f}" for name, value in metrics.items())
    return ", ".join(parts)
