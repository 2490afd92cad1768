"""Scores a tagger's entities against the spans as they were given. Offsets and type must all match."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from models.inference.decoders import Predictions
from models.metric_specs import METRIC_SPECS
from models.tasks import base
from models.tasks.base import PredictionRecord, f1
from preprocessing.features import LABEL
from preprocessing.formats.tagged_words import Span
from preprocessing.label_names import label_key
from preprocessing.labels.base import Rename, Rows
from preprocessing.labels.spans import spans_in

# Maps the fields of a printed entity to the outputs of the signature.
ENTITY_FIELDS = {"text": "entities", "type": "types", "start": "starts", "end": "ends"}


class TaggingMetrics(base.TaskMetrics):
    specs = METRIC_SPECS["tagging"]
    primary_metric = "row_f1"
    trivial_model = "finding nothing"

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        pairs = _span_sets(predictions, rows)
        return np.array([f1(len(predicted & true), len(predicted), len(true)) for predicted, true in pairs])

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return np.array([not spans_in(label) for label in rows[LABEL]], float)

    def row_weights(self, rows: Rows) -> np.ndarray:
        return base.balance_empty_rows(self.trivial_scores({}, rows) > 0)

    def with_classes(self, predictions: Predictions, rename: Rename) -> Predictions:
        row_count = len(predictions["count"])
        columns = {name: np.empty(row_count, object) for name in (*ENTITY_FIELDS.values(), "scores")}
        for row, count in enumerate(predictions["count"]):
            types = np.array([rename(name) or "" for name in predictions["types"][row][:count]], object)
            for name, column in columns.items():
                column[row] = (types if name == "types" else predictions[name][row][:count])[types != ""]
        return columns | {"count": np.array([len(types) for types in columns["types"]])}

    def compute(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        counts: Mapping[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
        for predicted_spans, true_spans in _span_sets(predictions, rows):
            for column, spans in enumerate((predicted_spans & true_spans, predicted_spans, true_spans)):
                for _, _, entity_type in spans:
                    counts[entity_type][column] += 1
        hits, predicted, true = np.reshape(list(counts.values()), (-1, 3)).T
        return {
            "f1": float(f1(hits.sum(), predicted.sum(), true.sum())),
            "precision": float(hits.sum() / max(predicted.sum(), 1)),
            "recall": float(hits.sum() / max(true.sum(), 1)),
            "macro_f1": float(f1(hits, predicted, true).mean()) if counts else 1.0,
            "row_f1": float(self.row_scores(predictions, rows).mean()),
        }

    def format_prediction(self, predictions: Predictions, rows: Rows) -> list[str]:
        return [_format(text, _spans(predictions, row)) for row, text in enumerate(rows["text"])]

    def format_label(self, rows: Rows) -> list[str]:
        return [_format(text, spans_in(label)) for text, label in zip(rows["text"], rows[LABEL], strict=True)]

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        """Returns the probability of each row's most confident wrong entity, or 0 if it has only misses."""
        confidence = []
        for row in range(len(rows[LABEL])):
            wrong = (record for record in _records(predictions, rows, row) if record.true != record.predicted)
            confidence.append(max((record.probability for record in wrong), default=0))
        return np.array(confidence)

    def prediction_records(self, predictions: Predictions, rows: Rows) -> list[PredictionRecord]:
        return [record for row in range(len(rows[LABEL])) for record in _records(predictions, rows, row)]


def _records(predictions: Predictions, rows: Rows, row: int) -> list[PredictionRecord]:
    """Returns a row's records. A wrong entity is paired with a missed one that has the same offsets."""
    predicted = dict(zip(_spans(predictions, row), predictions["scores"][row].tolist(), strict=False))
    true, missed, records = set(spans_in(rows[LABEL][row])), collections.defaultdict(list), []
    for start, end, entity_type in sorted(true - predicted.keys()):
        missed[start, end].append(entity_type)
    for (start, end, entity_type), score in predicted.items():
        true_type: str | None = entity_type
        if (start, end, entity_type) not in true:
            true_type = missed[start, end].pop() if missed[start, end] else None
        records.append(PredictionRecord(true_type, entity_type, score))
    return records + [PredictionRecord(name, None) for names in missed.values() for name in names]


def _format(text: str, spans: Sequence[Span]) -> str:
    return "; ".join(f"{text[start:end]} ({entity_type})" for start, end, entity_type in spans)


def _spans(predictions: Predictions, row: int) -> list[Span]:
    count = predictions["count"][row]
    fields = (predictions[name][row][:count].tolist() for name in ("starts", "ends", "types"))
    return list(zip(*fields, strict=True))


def _span_sets(predictions: Predictions, rows: Rows) -> list[tuple[set[Span], set[Span]]]:
    """Returns each row's predicted and true entities, in a form that can be compared."""

    def comparable(spans: Sequence[Span]) -> set[Span]:
        return {(start, end, label_key(name)) for start, end, name in spans}

    labels = enumerate(rows[LABEL])
    return [(comparable(_spans(predictions, row)), comparable(spans_in(label))) for row, label in labels]
