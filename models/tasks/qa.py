"""The answer to a question, as a span of its context."""

from __future__ import annotations

import collections
import json
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from models.split import Split
from models.tasks.base import Metrics, Predictions, Rows, Task, f1, rounded
from models.tasks.calibration import binary_temperature, reliability
from models.tasks.serving_graph import Results, ServingGraph, Texts
from preprocessing.batching.packing import TokenRows
from preprocessing.features import LABEL
from preprocessing.labels.by_task import label_reader_for
from preprocessing.tokenization.sequences import Layout, Pieces, Sequences, of_pieces
from preprocessing.tokenization.words import excerpts

# The columns of a unit's target.
_IS_START, _IS_END, _IS_FIRST, _IS_REAL = range(4)
# In pieces. The limit is longer where the validation split's answers are.
_LONGEST_ANSWER = 30
_NEVER = -1e9
_PUNCTUATION = str.maketrans("", "", string.punctuation)


class QuestionAnswering(Task):
    """A window's units are its first token, which stands for "not here", and the pieces of its context."""

    label_reader = label_reader_for("qa")
    primary_metric = "f1"
    trivial_model = "never answering"
    pretrained_head = "spans"
    transformers_class = "ForQuestionAnswering"
    reads_whole_texts = True
    reads_pairs_together = True

    @property
    def width(self) -> int:
        return 2

    def examples(self, layout: Layout, parts: Sequence[Pieces], labels: Sequence[str]) -> Split:
        sequences, context = _sequences(layout, parts), parts[1]
        starts, ends, splits = context.starts.numpy(), context.ends.numpy(), context.ids.row_splits.numpy()
        answers = np.full((len(labels), 2), -2)
        for row, label in enumerate(labels):
            for start, text in json.loads(label)[:1]:
                own = slice(splits[row], splits[row + 1])
                inside = np.flatnonzero((ends[own] > start) & (starts[own] < start + len(text)))
                answers[row] = splits[row] + inside[[0, -1]] if len(inside) else -2

        pieces = sequences.pieces.numpy()[sequences.output_positions.numpy()]
        firsts = pieces < 0
        window = np.cumsum(firsts) - 1
        marked = pieces[:, None] == answers[sequences.example_index.numpy()[window]]
        whole = np.bincount(window, marked.sum(1))[window] == 2
        marked = np.where(whole[:, None], marked, firsts[:, None])
        targets = np.column_stack([marked, firsts, np.ones_like(firsts)])
        return Split(TokenRows.of(sequences), targets)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Each window's loss lies on its first unit."""
        targets = tf.cast(targets, tf.float32)
        window = tf.maximum(tf.cumsum(tf.cast(targets[:, _IS_FIRST], tf.int32)) - 1, 0)
        logs = _log_softmax(outputs + _NEVER * (1 - targets[:, _IS_REAL, None]), window)
        totals = tf.math.unsorted_segment_sum(
            tf.reduce_mean(logs * targets[:, :2], 1), window, tf.size(window)
        )
        return -tf.gather(totals, window)

    def weights(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, _IS_FIRST].astype(np.float32)

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        firsts = np.flatnonzero(targets[:, _IS_FIRST])
        marked = [np.flatnonzero(targets[:, side]) for side in (_IS_START, _IS_END)]
        right = [
            outputs[marked[side], side] >= np.maximum.reduceat(outputs[:, side], firsts) for side in (0, 1)
        ]
        return {
            "loss": float(self.losses(tf.constant(outputs), targets).numpy()[firsts].mean()),
            "exact_windows": float(np.mean(right[0] & right[1])),
            "longest_answer": max(int(np.quantile(marked[1] - marked[0], 0.99)) + 1, _LONGEST_ANSWER),
        }

    def fit_thresholds(self, outputs: np.ndarray, targets: np.ndarray, figures: Metrics) -> Metrics:
        """A power for the answer's score, which unlike a temperature on the logits changes no answer."""
        firsts = np.flatnonzero(targets[:, _IS_FIRST])
        logs = _log_softmax(tf.constant(outputs), np.cumsum(targets[:, _IS_FIRST]) - 1).numpy()
        best = np.maximum.reduceat(logs, firsts)
        true = np.column_stack([logs[targets[:, side] > 0, side] for side in (_IS_START, _IS_END)])
        scores = np.minimum(best.sum(1, dtype=float), -1e-9)
        temperature = binary_temperature(
            lambda temperature: (scores / temperature, np.log(-np.expm1(scores / temperature))),
            (true >= best).all(1),
        )
        return {"score_power": 1 / temperature}

    def describe(self, figures: Metrics) -> str:
        return f"windows answered exactly {figures['exact_windows']:.1%}"

    def serve(self, model: ServingGraph, texts: Texts) -> Results:
        def chunk(own: Texts) -> Results:
            parts = model.pieces(own)
            sequences = _sequences(model.layout, parts)
            outputs = model.window_outputs(sequences)
            pieces = tf.boolean_mask(sequences.pieces, sequences.output_positions)
            window = tf.cumsum(tf.cast(pieces < 0, tf.int32)) - 1
            logs, rows = _log_softmax(outputs, window), tf.gather(sequences.example_index, window)

            # For each unit as a start, the best end that follows closely in the same window.
            units = tf.range(tf.size(window))
            ends = tf.minimum(
                units[:, None] + tf.range(model.validation["longest_answer"]), tf.size(units) - 1
            )
            allowed = tf.equal(tf.gather(window, ends), window[:, None]) & (pieces[:, None] >= 0)
            scores = tf.where(allowed, logs[:, :1] + tf.gather(logs[:, 1], ends), _NEVER)
            ends, scores = tf.gather(ends, tf.argmax(scores, 1), batch_dims=1), tf.reduce_max(scores, 1)
            best = tf.math.segment_max(scores, rows)
            first = tf.math.segment_min(
                tf.where(scores >= tf.gather(best, rows), units, tf.size(units) - 1), rows
            )

            # There is no answer only if even the most hopeful window says so.
            nothing = tf.math.segment_min(tf.where(pieces < 0, tf.reduce_sum(logs, 1), 0.0), rows)
            answered = best > (nothing if self.options["may_abstain"] else _NEVER)
            start, end = (
                tf.where(answered, of_pieces(offsets, tf.gather(pieces, unit)), 0)
                for offsets, unit in ((parts[1].starts, first), (parts[1].ends, tf.gather(ends, first)))
            )
            results = {
                "start": start,
                "end": tf.maximum(start, end),
                "score": tf.exp(tf.where(answered, best, nothing) * model.validation.get("score_power", 1.0)),
            }
            return {name: tf.reshape(values, [-1]) for name, values in results.items()}

        found = model.in_chunks(chunk, texts)
        rows = tf.range(tf.size(found["start"], tf.int64))
        return found | {"answer": excerpts(texts["text_pair"], rows, found["start"], found["end"])}

    def answers(self, predictions: Predictions) -> list[dict[str, Any]]:
        fields = {name: predictions[name].tolist() for name in ("answer", "start", "end")}
        fields["score"] = rounded(predictions["score"])
        return [dict(zip(fields, row, strict=True)) for row in zip(*fields.values(), strict=True)]

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        def overlap(found: list[str], true: list[str]) -> float:
            return f1((collections.Counter(found) & collections.Counter(true)).total(), len(found), len(true))

        return np.array(
            [max(overlap(found, one) for one in true) for found, true in _both(predictions, rows)]
        )

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return self.row_scores({"answer": np.full(len(rows[LABEL]), "", object)}, rows)

    def metric_names(self) -> list[str]:
        return ["exact_match", "f1"]

    def metrics(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        return {
            "exact_match": float(np.mean([found in true for found, true in _both(predictions, rows)])),
            "f1": float(self.row_scores(predictions, rows).mean()),
        }

    def format_prediction(self, predictions: Predictions, rows: Rows) -> list[str]:
        return predictions["answer"].tolist()

    def format_label(self, rows: Rows) -> list[str]:
        return [" | ".join(dict.fromkeys(text for _, text in json.loads(label))) for label in rows[LABEL]]

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return predictions["score"]

    def report_charts(self, predictions: Predictions, rows: Rows) -> dict[str, Any]:
        right = np.array([found in true for found, true in _both(predictions, rows)], float)
        return {"calibration": rounded(reliability(predictions["score"], right))}


def _sequences(layout: Layout, parts: Sequence[Pieces]) -> Sequences:
    sequences = layout.windows(parts)
    token_ids = sequences.token_ids
    firsts = tf.equal(tf.ragged.range(token_ids.row_lengths()).values, 0)
    return sequences._replace(output_positions=firsts | (sequences.pieces >= 0))


def _log_softmax(outputs: tf.Tensor, window: tf.Tensor) -> tf.Tensor:
    """Over the units of each window."""
    most = tf.size(window)
    shifted = outputs - tf.gather(
        tf.math.unsorted_segment_max(tf.stop_gradient(outputs), window, most), window
    )
    return shifted - tf.math.log(
        tf.gather(tf.math.unsorted_segment_sum(tf.exp(shifted), window, most), window)
    )


def _both(predictions: Predictions, rows: Rows) -> list[tuple[list[str], list[list[str]]]]:
    """Each row's answer and its accepted ones, as the words that SQuAD's metrics compare."""

    def words(answer: str) -> list[str]:
        return re.sub(r"\b(an?|the)\b", " ", answer.lower().translate(_PUNCTUATION)).split()

    return [
        (words(answer), [words(text) for _, text in json.loads(label)] or [[]])
        for answer, label in zip(predictions["answer"], rows[LABEL], strict=True)
    ]
