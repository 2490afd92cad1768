"""Turns a head's outputs into predictions, and those into JSON rows.

Nothing here imports TensorFlow. The tasks with one prediction for each text decode here, through `ArrayOps`,
so the SavedModel's graph and ONNX Runtime share one decoder. The other tasks decode in their `ServingHead`.
"""

import abc
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from common.errors import InputError

# The outputs of a SavedModel signature as arrays, with strings decoded. The first dimension is the batch.
type Predictions = Mapping[str, np.ndarray]


class ArrayOps(Protocol):
    """What decoding needs besides arithmetic. Each reduction is over the columns of a matrix."""

    def softmax(self, logits: Any) -> Any: ...
    def sigmoid(self, logits: Any) -> Any: ...
    def row_max(self, values: Any) -> Any: ...

    def name_of_max(self, names: Sequence[str], values: Any) -> Any:
        """Returns the name of each row's largest column."""

    def in_each_row(self, constants: Sequence[Any], like: Any) -> Any:
        """Returns the strings or floats as a row, repeated for each row of `like`."""


class NumPyOps:
    """Implements `ArrayOps`."""

    def softmax(self, logits: np.ndarray) -> Any:
        powers = np.exp(logits - logits.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True)

    def sigmoid(self, logits: np.ndarray) -> Any:
        return np.exp(-np.logaddexp(0, -logits))

    def row_max(self, values: np.ndarray) -> Any:
        return values.max(1)

    def name_of_max(self, names: Sequence[str], values: np.ndarray) -> Any:
        return np.array(names, object)[values.argmax(1)]

    def in_each_row(self, constants: Sequence[Any], like: np.ndarray) -> Any:
        return np.array([constants], object if isinstance(constants[0], str) else "f").repeat(len(like), 0)


class Decoder(abc.ABC):
    def __init__(self, labels: list[str], options: Mapping[str, Any]) -> None:
        self.labels, self.options = labels, options

    def decode(self, ops: ArrayOps, outputs: Any, validation: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the outputs of `serving_default`, given the head's outputs for each text."""
        raise NotImplementedError

    def output_scaling(self, validation: Mapping[str, Any]) -> tuple[float, float]:
        """Returns the scale and shift that turn head outputs into calibrated logits or the label's units."""
        return 1 / validation.get("temperature", 1.0), 0.0

    @abc.abstractmethod
    def to_json_rows(self, predictions: Predictions) -> list[dict[str, Any]]:
        """Returns each row's prediction as the JSON object that `bertline predict` prints."""

    def to_columns(self, predictions: Predictions) -> dict[str, list[Any]]:
        """Returns the columns that bulk prediction adds to a table."""
        rows = self.to_json_rows(predictions)
        return {f"predicted_{key}": [row[key] for row in rows] for key in rows[0] if key != "probabilities"}

    def explanation_score(self, predictions: Predictions) -> np.ndarray:
        """Returns how strongly each row supports the first row's prediction, for `--explain`."""
        raise InputError("--explain works for classification, multilabel and regression.")

    def importance(self, weight: float) -> float:
        """Returns the key that ranks a word, given how much `explanation_score` falls without it."""
        return weight


class ClassificationDecoder(Decoder):
    def decode(self, ops: ArrayOps, outputs: Any, validation: Mapping[str, Any]) -> dict[str, Any]:
        probabilities = ops.softmax(outputs / validation["temperature"])
        score = ops.row_max(probabilities)
        return {
            "label": ops.name_of_max(self.labels, probabilities),
            "score": score,
            "labels": ops.in_each_row(self.labels, outputs),
            "probabilities": probabilities,
            **({"abstain": score < validation["abstain_below"]} if "abstain_below" in validation else {}),
        }

    def to_json_rows(self, predictions: Predictions) -> list[dict[str, Any]]:
        by_class = [dict(zip(self.labels, row, strict=True)) for row in rounded(predictions["probabilities"])]
        return as_records(self._fields(predictions) | {"probabilities": by_class})

    def to_columns(self, predictions: Predictions) -> dict[str, list[Any]]:
        return {f"predicted_{name}": values for name, values in self._fields(predictions).items()}

    def explanation_score(self, predictions: Predictions) -> np.ndarray:
        """Returns the log odds of the first row's class, since a probability near 1 hardly moves."""
        probabilities = np.maximum(predictions["probabilities"].astype(float), 1e-30)
        predicted = probabilities[0].argmax()
        return np.asarray(np.log(probabilities[:, predicted] / np.delete(probabilities, predicted, 1).sum(1)))

    def _fields(self, predictions: Predictions) -> dict[str, list[Any]]:
        fields = {"label": predictions["label"].tolist(), "score": rounded(predictions["score"])}
        return fields | ({"abstain": predictions["abstain"].tolist()} if "abstain" in predictions else {})


class MultilabelDecoder(Decoder):
    def decode(self, ops: ArrayOps, outputs: Any, validation: Mapping[str, Any]) -> dict[str, Any]:
        probabilities = ops.sigmoid(outputs * self.output_scaling(validation)[0])
        thresholds = ops.in_each_row(validation["thresholds"], outputs)
        return {
            "labels": ops.in_each_row(self.labels, outputs),
            "probabilities": probabilities,
            "thresholds": thresholds,
            "selected": probabilities >= thresholds,
        }

    def to_json_rows(self, predictions: Predictions) -> list[dict[str, Any]]:
        by_label = [dict(zip(self.labels, row, strict=True)) for row in rounded(predictions["probabilities"])]
        rows = zip(selected_labels(predictions), by_label, strict=True)
        return [{"labels": labels, "probabilities": probabilities} for labels, probabilities in rows]

    def explanation_score(self, predictions: Predictions) -> np.ndarray:
        """Returns the summed log odds of the first row's labels, or of its likeliest if none is selected."""
        probabilities, selected = predictions["probabilities"].astype(float), predictions["selected"][0]
        columns = selected if selected.any() else [probabilities[0].argmax()]
        clipped = np.clip(probabilities[:, columns], 1e-30, 1 - 1e-7)
        return np.asarray(np.log(clipped / (1 - clipped)).sum(1))


class RegressionDecoder(Decoder):
    def decode(self, ops: ArrayOps, outputs: Any, validation: Mapping[str, Any]) -> dict[str, Any]:
        scale, shift = self.output_scaling(validation)
        return {"value": outputs[:, 0] * scale + shift}

    def output_scaling(self, validation: Mapping[str, Any]) -> tuple[float, float]:
        return self.options["spread"], self.options["mean"]

    def to_json_rows(self, predictions: Predictions) -> list[dict[str, Any]]:
        return [{"value": float(f"{value:.7g}")} for value in predictions["value"]]

    def explanation_score(self, predictions: Predictions) -> np.ndarray:
        return predictions["value"].astype(float)

    def importance(self, weight: float) -> float:
        return abs(weight)


class EmbeddingDecoder(Decoder):
    def decode(self, ops: ArrayOps, outputs: Any, validation: Mapping[str, Any]) -> dict[str, Any]:
        return {"embedding": outputs}

    def to_json_rows(self, predictions: Predictions) -> list[dict[str, Any]]:
        return [{"embedding": vector} for vector in rounded(predictions["embedding"])]


DECODERS: Mapping[str, type[Decoder]] = {
    "classification": ClassificationDecoder,
    "multilabel": MultilabelDecoder,
    "regression": RegressionDecoder,
    "embedding": EmbeddingDecoder,
}


def selected_labels(predictions: Predictions) -> list[list[str]]:
    """Returns each row's selected labels, the likeliest first."""
    rows = zip(*(predictions[name] for name in ("labels", "selected", "probabilities")), strict=True)
    return [labels[selected][np.argsort(-scores[selected])].tolist() for labels, selected, scores in rows]


def rounded(values: np.ndarray) -> Any:
    return values.astype(np.float64).round(6).tolist()


def as_records(fields: Mapping[str, Iterable[Any]]) -> list[dict[str, Any]]:
    """Returns a dict for each row, given the values of each field."""
    return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]
