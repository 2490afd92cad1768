"""The metrics that each task reports. Settings are checked against them, so this avoids TensorFlow."""

import math
from typing import NamedTuple


class MetricSpec(NamedTuple):
    higher_is_better: bool = True  # if so, the metric takes a floor, and otherwise a ceiling
    bounds: tuple[float, float] = (0.0, 1.0)
    option: str | None = None  # the task's option without which the metric is not reported
    hint: str = ""  # tells the user how to get the metric, whose name replaces {}


_SCORE, _CORRELATION = MetricSpec(), MetricSpec(bounds=(-1.0, 1.0))
_ERROR = MetricSpec(higher_is_better=False, bounds=(0.0, math.inf))
_OF_ANSWERED_ROWS = MetricSpec(option="target_precision", hint=" {} needs target_precision.")
_OF_ONE_CLASS = MetricSpec(
    option="positive_class", hint=" With more than two classes, {} needs positive_class."
)
POSITIVE_CLASS_METRICS = ("f1", "positive_precision", "positive_recall")

METRIC_SPECS: dict[str, dict[str, MetricSpec]] = {
    "classification": {"accuracy": _SCORE, "macro_f1": _SCORE, "ece": MetricSpec(higher_is_better=False)}
    | dict.fromkeys(POSITIVE_CLASS_METRICS, _OF_ONE_CLASS)
    | dict.fromkeys(("coverage", "precision"), _OF_ANSWERED_ROWS),
    "multilabel": dict.fromkeys(("macro_f1", "micro_f1", "row_f1"), _SCORE),
    "regression": dict.fromkeys(("pearson", "spearman"), _CORRELATION)
    | {"mae": _ERROR, "rmse": _ERROR, "closeness": _SCORE},
    "tagging": dict.fromkeys(("f1", "precision", "recall", "macro_f1", "row_f1"), _SCORE),
    "qa": dict.fromkeys(("exact_match", "f1"), _SCORE),
    "embedding": dict.fromkeys(("recall", "recall_at_10", "mrr"), _SCORE),
    "mlm": {"perplexity": MetricSpec(higher_is_better=False, bounds=(1.0, math.inf)), "accuracy": _SCORE},
}
