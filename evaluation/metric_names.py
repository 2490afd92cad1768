"""Formats metric names and values for messages and reports."""

from collections.abc import Mapping

from models.metric_specs import POSITIVE_CLASS_METRICS


def describe_metric(name: str, positive_class: str | None) -> str:
    return f"{name} for {positive_class!r}" if positive_class and name in POSITIVE_CLASS_METRICS else name


def describe_metrics(metrics: Mapping[str, float], positive_class: str | None) -> str:
    parts = (f"{describe_metric(name, positive_class)} {value:.3f}" for name, value in metrics.items())
    return ", ".join(parts)
