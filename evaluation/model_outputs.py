"""The predictions that the Predict step stores, from which the Evaluator step derives everything else."""

import base64
import json
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from common.errors import InputError
from evaluation.comparison import Comparison, OtherModel
from evaluation.evaluated_model import EvaluatedModel, PushedModel
from models.inference.decoders import Predictions
from models.tasks.base import Task
from preprocessing.labels.base import Rows

_COMPARISON_FIELDS = ("rows", "predictions", "other", "rows_seen_in_training", "duplicate_rows")


@dataclass
class ModelOutputs:
    comparison: Comparison  # of the candidate and the live model
    live_saw_every_row: bool
    # These two predict the comparison's rows.
    teacher: Predictions | None = None
    baseline: Predictions | None = None
    must_pass: tuple[Rows, Predictions] | None = None
    latency_ms: float | None = None

    @classmethod
    def of(
        cls, candidate: EvaluatedModel, live: PushedModel | None, test_rows: Rows, positive_class: str | None
    ) -> Self:
        """Runs the candidate and the live model on the test rows. The caller sets the optional fields."""
        # A live model with another task or inputs cannot be compared. Only a forced run gets here with one.
        live = live if live and live.has_same_task_and_inputs(candidate.manifest) else None
        comparison = Comparison.of(candidate, live, test_rows, positive_class)
        comparison = comparison or Comparison.of(candidate, None, test_rows, positive_class)
        if not comparison:
            raise InputError(
                "Training started from a model that was already trained on every test row, so the result "
                "cannot be evaluated. Give test rows that it has not seen, or leave out --warm-start or "
                "change --encoder."
            )
        return cls(comparison, live_saw_every_row=bool(live and not comparison.other))

    def to_bytes(self) -> bytes:
        comparison = {name: getattr(self.comparison, name) for name in _COMPARISON_FIELDS}
        return json.dumps(vars(self) | {"comparison": comparison}, default=_encode_array).encode()

    @classmethod
    def from_bytes(cls, content: bytes, task: Task) -> Self:
        stored = json.loads(content, object_hook=_decode_array)
        fields = stored.pop("comparison")
        other = fields.pop("other")
        return cls(Comparison(task, other=other and OtherModel(*other), **fields), **stored)


def _encode_array(array: np.ndarray) -> dict[str, Any]:
    """Returns a JSON object that keeps every bit. An array of objects holds strings or further arrays."""
    if not array.dtype.hasobject:
        values: Any = base64.b64encode(array.tobytes()).decode()
    else:
        # The class names repeat in every row, so they are stored once. `np.resize` repeats them again.
        values = list((array[:1] if array.ndim == 2 and (array == array[:1]).all() else array).flat)
    return {"dtype": array.dtype.str, "shape": array.shape, "values": values}


def _decode_array(stored: dict[str, Any]) -> Any:
    if "dtype" not in stored:
        return stored
    if np.dtype(stored["dtype"]).hasobject:
        return np.resize(np.fromiter(stored["values"], object), stored["shape"])
    return np.frombuffer(base64.b64decode(stored["values"]), stored["dtype"]).reshape(stored["shape"]).copy()
