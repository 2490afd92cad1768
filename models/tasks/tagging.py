"""Entities in a text. The first piece of each word gets a tag: O, or B or I and a type."""

from __future__ import annotations

import bisect
import collections
import re
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import tensorflow as tf

from models.split import Split
from models.tasks.base import (
    Metrics,
    PredictionRecord,
    Predictions,
    Rows,
    Task,
    balance_empty_rows,
    f1,
    numbered,
    rounded,
)
from models.tasks.calibration import calibrate
from models.tasks.serving_graph import Results, ServingGraph, Texts
from preprocessing.batching.packing import TokenRows
from preprocessing.features import LABEL
from preprocessing.label_names import label_key
from preprocessing.labels.base import Rename
from preprocessing.labels.by_task import label_reader_for
from preprocessing.labels.spans import Span, is_in_words, spans_in
from preprocessing.tokenization.sequences import Layout, Pieces, Sequences, of_pieces
from preprocessing.tokenization.words import excerpts

_FIELDS = {"text": "entities", "type": "types", "start": "starts", "end": "ends"}


class _Entities(NamedTuple):
    first_words: tf.Tensor
    last_words: tf.Tensor
    types: tf.Tensor
    scores: tf.Tensor


class Tagging(Task):
    """Tag 0 is O, and type t has the tags 2t + 1 and 2t + 2. A target is a tag and whether a text begins."""

    label_reader = label_reader_for("tagging")
    primary_metric = "row_f1"
    trivial_model = "finding nothing"
    settings: ClassVar = ("hidden_layers",)
    transformers_class = "ForTokenClassification"
    reads_whole_texts = True

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.labels)

    def examples(self, layout: Layout, parts: Sequence[Pieces], labels: Sequence[str]) -> Split:
        rows, starts, ends = (values.numpy() for values in _words(parts[0]))
        splits, types = (
            np.searchsorted(rows, np.arange(len(labels) + 1)),
            {n: t for t, n in enumerate(self.labels)},
        )
        tags = np.zeros(len(rows), np.int32)
        for label, begin, stop in zip(labels, splits[:-1], splits[1:], strict=True):
            for start, end, kind in spans_in(label):
                first = begin + np.searchsorted(ends[begin:stop], start, "right")
                after = begin + np.searchsorted(starts[begin:stop], end)
                if kind in types and first < after:
                    tags[first], tags[first + 1 : after] = 2 * types[kind] + 1, 2 * types[kind] + 2
        targets = np.stack([tags, np.diff(rows, prepend=-1) > 0], axis=1).astype(np.int32)
        return Split(TokenRows.of(_sequences(layout, parts)), targets)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(targets[:, 0], outputs)

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        figures, firsts = calibrate(outputs, targets[:, 0]), targets[:, 1] > 0
        found = [
            set(zip(*(field.numpy().tolist() for field in _entities(chances, firsts)[:3]), strict=True))
            for chances in (
                tf.nn.softmax(outputs / figures["temperature"]),
                tf.one_hot(targets[:, 0], self.width),
            )
        ]
        return figures | {"f1": float(f1(len(found[0] & found[1]), *map(len, found)))}

    def describe(self, figures: Metrics) -> str:
        return f"entity F1 {figures['f1']:.1%}"

    def serve(self, model: ServingGraph, texts: Texts) -> Results:
        def chunk(own: Texts) -> Results:
            parts = model.pieces(own)
            outputs = model.window_outputs(_sequences(model.layout, parts))
            rows, starts, ends = _words(parts[0])
            firsts = tf.not_equal(rows, _before(rows, -1))
            found = _entities(tf.nn.softmax(outputs / model.validation["temperature"]), firsts)
            rows, starts = tf.gather(rows, found.first_words), tf.gather(starts, found.first_words)
            ends = tf.gather(ends, found.last_words)
            fields = {"types": found.types, "starts": starts, "ends": ends, "scores": found.scores}
            count = tf.size(own["text"], tf.int64)
            return {
                name: tf.RaggedTensor.from_value_rowids(tf.reshape(values, [-1]), rows, count, validate=False)
                for name, values in fields.items()
            }

        results = model.in_chunks(chunk, texts)
        starts, ends = results["starts"], results["ends"]
        entities = excerpts(texts["text"], starts.value_rowids(), starts.values, ends.values)
        return results | {
            "entities": starts.with_values(entities),
            "types": starts.with_values(tf.gather(self.labels, results["types"].values)),
            "count": starts.row_lengths(),
        }

    def transformers_config(self, validation: Metrics) -> dict[str, Any]:
        return numbered(["O", *(f"{place}-{kind}" for kind in self.labels for place in "BI")])

    def answers(self, predictions: Predictions) -> list[dict[str, Any]]:
        answers = []
        for row, count in enumerate(predictions["count"]):
            fields = {key: predictions[name][row][:count].tolist() for key, name in _FIELDS.items()}
            fields["score"] = rounded(predictions["scores"][row][:count])
            entities = [
                dict(zip(fields, values, strict=True)) for values in zip(*fields.values(), strict=True)
            ]
            answers.append({"entities": entities})
        return answers

    def with_classes(self, predictions: Predictions, rename: Rename) -> Predictions:
        columns = {
            name: np.empty(len(predictions["count"]), object) for name in (*_FIELDS.values(), "scores")
        }
        for row, count in enumerate(predictions["count"]):
            types = np.array([rename(kind) or "" for kind in predictions["types"][row][:count]], object)
            for name, column in columns.items():
                column[row] = (types if name == "types" else predictions[name][row][:count])[types != ""]
        return columns | {"count": np.array([len(types) for types in columns["types"]])}

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return np.array(
            [f1(len(found & true), len(found), len(true)) for found, true in _both(predictions, rows)]
        )

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return np.array([not spans_in(label) for label in rows[LABEL]], float)

    def row_weights(self, rows: Rows) -> np.ndarray:
        return balance_empty_rows(self.trivial_scores({}, rows) > 0)

    def metric_names(self) -> list[str]:
        return ["f1", "precision", "recall", "macro_f1", "row_f1"]

    def metrics(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        counts: Mapping[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(3))
        for found, true in _both(predictions, rows):
            for place, spans in enumerate((found & true, found, true)):
                for _, _, kind in spans:
                    counts[kind][place] += 1
        hits, predicted, output_positions = np.reshape(list(counts.values()), (-1, 3)).T
        return {
            "f1": float(f1(hits.sum(), predicted.sum(), output_positions.sum())),
            "precision": float(hits.sum() / max(predicted.sum(), 1)),
            "recall": float(hits.sum() / max(output_positions.sum(), 1)),
            "macro_f1": float(f1(hits, predicted, output_positions).mean()) if counts else 1.0,
            "row_f1": float(self.row_scores(predictions, rows).mean()),
        }

    def format_prediction(self, predictions: Predictions, rows: Rows) -> list[str]:
        return [_listed(text, _spans(predictions, row)) for row, text in enumerate(rows["text"])]

    def format_label(self, rows: Rows) -> list[str]:
        return [_listed(text, spans_in(label)) for text, label in zip(rows["text"], rows[LABEL], strict=True)]

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        """That of the surest entity that is wrong, or none if entities were only missed."""
        calls = (self._calls(predictions, rows, row) for row in range(len(rows[LABEL])))
        return np.array(
            [max((one.probability for one in own if one.true != one.predicted), default=0) for own in calls]
        )

    def prediction_records(self, predictions: Predictions, rows: Rows) -> list[PredictionRecord]:
        return [call for row in range(len(rows[LABEL])) for call in self._calls(predictions, rows, row)]

    def _calls(self, predictions: Predictions, rows: Rows, row: int) -> list[PredictionRecord]:
        text, label, calls = rows["text"][row], rows[LABEL][row], []
        true = {(start, end): kind for start, end, kind in spans_in(label)}
        for span, score in zip(_spans(predictions, row), predictions["scores"][row].tolist(), strict=False):
            for start, end, kind in _on_words(text, [span]) if is_in_words(label) else [span]:
                calls.append(PredictionRecord(true.pop((start, end), None), kind, score))
        return calls + [PredictionRecord(kind, None) for kind in true.values()]


def _listed(text: str, spans: Sequence[Span]) -> str:
    return "; ".join(f"{text[start:end]} ({kind})" for start, end, kind in spans)


def _spans(predictions: Predictions, row: int) -> list[Span]:
    fields = (
        predictions[name][row][: predictions["count"][row]].tolist() for name in ("starts", "ends", "types")
    )
    return list(zip(*fields, strict=True))


def _sequences(layout: Layout, parts: Sequence[Pieces]) -> Sequences:
    """Each word is wanted in just one window, so the units are a text's words in order."""
    sequences = layout.windows(parts)
    return sequences._replace(
        output_positions=sequences.central & of_pieces(parts[0].opens, sequences.pieces)
    )


def _words(pieces: Pieces) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Each word's row, start and end."""
    firsts = tf.where(pieces.opens)[:, 0]
    lasts = tf.concat([firsts, [tf.size(pieces.opens, tf.int64)]], 0)[1:] - 1
    return (
        tf.gather(pieces.ids.value_rowids(), firsts),
        tf.gather(pieces.starts, firsts),
        tf.gather(pieces.ends, lasts),
    )


def _before(values: tf.Tensor, first: Any) -> tf.Tensor:
    return tf.concat([tf.constant([first], values.dtype), values], 0)[:-1]


def _entities(chances: tf.Tensor, firsts: tf.Tensor) -> _Entities:
    """A word's type is decided by its B and I together. As in conlleval, an I may open an entity."""
    begins, continues = chances[:, 1::2], chances[:, 2::2]
    by_type = tf.concat([chances[:, :1], begins + continues], 1)
    types = tf.argmax(by_type, 1, tf.int32) - 1
    own = tf.one_hot(types, begins.shape[1])
    fresh = tf.reduce_sum(own * (begins - continues), 1) > 0
    inside = types >= 0
    opens = inside & (fresh | firsts | tf.not_equal(types, _before(types, -1)))
    words = tf.where(inside)[:, 0]
    entity = tf.gather(tf.cumsum(tf.cast(opens, tf.int32)) - 1, words)
    first_words = tf.where(opens)[:, 0]
    return _Entities(
        first_words,
        tf.math.segment_max(words, entity),
        tf.gather(types, first_words),
        tf.math.segment_mean(tf.gather(tf.reduce_max(by_type, 1), words), entity),
    )


def _both(predictions: Predictions, rows: Rows) -> list[tuple[set[Span], set[Span]]]:
    """Each row's predicted and true entities."""
    pairs = []
    for row, (text, label) in enumerate(zip(rows["text"], rows[LABEL], strict=True)):
        found = _spans(predictions, row)
        both = (_on_words(text, found) if is_in_words(label) else found, spans_in(label))
        predicted, true = ({(start, end, label_key(kind)) for start, end, kind in spans} for spans in both)
        pairs.append((predicted, true))
    return pairs


def _on_words(text: str, spans: Sequence[Span]) -> list[Span]:
    """Where the data gives the words, each has the tag of its first piece, and its other pieces have none."""
    words = [match.span() for match in re.finditer("[^ ]+", text)]
    starts = [start for start, _ in words]
    covered = (
        (bisect.bisect_left(starts, start), bisect.bisect_left(starts, end), kind)
        for start, end, kind in spans
    )
    return [(words[first][0], words[after - 1][1], kind) for first, after, kind in covered if first < after]
