"""Extractive question answering: the answer is a span of the context."""

import collections
import json
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from models.inference.decoders import Predictions, as_records, rounded
from models.metric_specs import METRIC_SPECS
from models.split import Split
from models.tasks import base
from models.tasks.base import Metrics, f1
from models.tasks.calibration import binary_temperature, reliability_diagram
from models.tasks.serving_graph import Results, ServingGraph, Texts
from preprocessing.batching.packing import TokenRows
from preprocessing.features import LABEL
from preprocessing.labels.base import Rows
from preprocessing.labels.by_task import label_reader_for
from preprocessing.tokenization.code_points import substrings
from preprocessing.tokenization.sequences import Layout, Sequences, TokenizedTexts, gather_or_zero

# A target's columns mark the answer's start, its end, a window's first token, and what is not padding.
_IS_START, _IS_END, _IS_FIRST, _IS_REAL = range(4)
_MAX_ANSWER_TOKENS = 30  # raised if needed to cover 99% of the validation split's answers
_IMPOSSIBLE = -1e9  # as a logit
_NO_TOKEN = -2  # matches nothing in `Sequences.source_indices`, which is -1 outside the context
_PUNCTUATION = str.maketrans("", "", string.punctuation)


class AnswerObjective(base.Objective):
    """A window's output positions are its first token, which means "no answer here", and its context."""

    width = 2
    pretrained_head = "spans"
    uses_windows = is_cross_encoder = True
    validation_score, validation_format = "exact_windows", "exact match by window {exact_windows:.1%}"

    def examples(self, layout: Layout, columns: Sequence[TokenizedTexts], labels: Sequence[str]) -> Split:
        sequences, context = _sequences(layout, columns), columns[1]
        starts, ends, splits = context.starts.numpy(), context.ends.numpy(), context.ids.row_splits.numpy()
        # The first and last token of each row's first answer, as indices into all the context tokens.
        answers = np.full((len(labels), 2), _NO_TOKEN)
        for row, label in enumerate(labels):
            for start, text in json.loads(label)[:1]:
                tokens = slice(splits[row], splits[row + 1])
                inside = np.flatnonzero((ends[tokens] > start) & (starts[tokens] < start + len(text)))
                answers[row] = splits[row] + inside[[0, -1]] if len(inside) else _NO_TOKEN

        token_indices = sequences.source_indices.numpy()[sequences.output_positions.numpy()]
        is_first = token_indices < 0
        window = np.cumsum(is_first) - 1
        is_boundary = token_indices[:, None] == answers[sequences.example_index.numpy()[window]]
        has_answer = np.bincount(window, is_boundary.sum(1))[window] == 2
        is_boundary = np.where(has_answer[:, None], is_boundary, is_first[:, None])
        targets = np.column_stack([is_boundary, is_first, np.ones_like(is_first)])
        return Split(TokenRows.of(sequences), targets)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Returns each window's loss at all of its positions. `loss_weights` counts only the first."""
        targets = tf.cast(targets, tf.float32)
        window = tf.maximum(tf.cumsum(tf.cast(targets[:, _IS_FIRST], tf.int32)) - 1, 0)
        log_probs = _log_softmax(outputs + _IMPOSSIBLE * (1 - targets[:, _IS_REAL, None]), window)
        log_likelihoods = tf.reduce_mean(log_probs * targets[:, :2], 1)
        return -tf.gather(tf.math.unsorted_segment_sum(log_likelihoods, window, tf.size(window)), window)

    def loss_weights(self, targets: np.ndarray) -> np.ndarray:
        return targets[:, _IS_FIRST].astype(np.float32)

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        window_starts = np.flatnonzero(targets[:, _IS_FIRST])
        starts, ends = (np.flatnonzero(targets[:, column]) for column in (_IS_START, _IS_END))
        best = np.maximum.reduceat(outputs, window_starts)
        correct = (outputs[starts, 0] >= best[:, 0]) & (outputs[ends, 1] >= best[:, 1])
        return {
            "loss": float(self.losses(tf.constant(outputs), targets).numpy()[window_starts].mean()),
            "exact_windows": float(np.mean(correct)),
            "longest_answer": max(int(np.quantile(ends - starts, 0.99)) + 1, _MAX_ANSWER_TOKENS),
        }

    def fit_thresholds(self, outputs: np.ndarray, targets: np.ndarray, validation: Metrics) -> Metrics:
        """Returns an exponent that calibrates the score. Unlike a temperature, it changes no answer."""
        log_probs = _log_softmax(tf.constant(outputs), np.cumsum(targets[:, _IS_FIRST]) - 1).numpy()
        best = np.maximum.reduceat(log_probs, np.flatnonzero(targets[:, _IS_FIRST]))
        true = np.column_stack([log_probs[targets[:, side] > 0, side] for side in (_IS_START, _IS_END)])
        scores = np.minimum(best.sum(1, dtype=float), -1e-9)
        temperature = binary_temperature(
            lambda temperature: (scores / temperature, np.log(-np.expm1(scores / temperature))),
            (true >= best).all(1),
        )
        return {"score_power": 1 / temperature}


class AnswerHead(base.ServingHead):
    transformers_class = "ForQuestionAnswering"

    def serve(self, graph: ServingGraph, texts: Texts) -> Results:
        def serve_chunk(chunk: Texts) -> Results:
            columns = graph.tokenize(chunk)
            sequences, context = _sequences(graph.layout, columns), columns[1]
            outputs = graph.window_outputs(sequences)
            token_indices = tf.boolean_mask(sequences.source_indices, sequences.output_positions)
            window = tf.cumsum(tf.cast(token_indices < 0, tf.int32)) - 1
            log_probs, rows = _log_softmax(outputs, window), tf.gather(sequences.example_index, window)

            # Each position is tried as the start, with the best end that follows closely in the same window.
            starts, last = tf.range(tf.size(window)), tf.size(window) - 1
            ends = tf.minimum(starts[:, None] + tf.range(graph.validation["longest_answer"]), last)
            allowed = tf.equal(tf.gather(window, ends), window[:, None]) & (token_indices[:, None] >= 0)
            scores = tf.where(allowed, log_probs[:, :1] + tf.gather(log_probs[:, 1], ends), _IMPOSSIBLE)
            ends, scores = tf.gather(ends, tf.argmax(scores, 1), batch_dims=1), tf.reduce_max(scores, 1)
            best_score = tf.math.segment_max(scores, rows)
            best = tf.math.segment_min(tf.where(scores >= tf.gather(best_score, rows), starts, last), rows)

            # The best span competes with the lowest "no answer" score among the row's windows.
            null_scores = tf.where(token_indices < 0, tf.reduce_sum(log_probs, 1), 0.0)
            null_score = tf.math.segment_min(null_scores, rows)
            answered = best_score > (null_score if self.options["may_abstain"] else _IMPOSSIBLE)
            start, end = (
                tf.where(answered, gather_or_zero(offsets, tf.gather(token_indices, position)), 0)
                for offsets, position in ((context.starts, best), (context.ends, tf.gather(ends, best)))
            )
            log_score = tf.where(answered, best_score, null_score) * graph.validation.get("score_power", 1.0)
            results = {"start": start, "end": tf.maximum(start, end), "score": tf.exp(log_score)}
            return {name: tf.reshape(values, [-1]) for name, values in results.items()}

        spans = graph.in_chunks(serve_chunk, texts)
        rows = tf.range(tf.size(spans["start"], tf.int64))
        return spans | {"answer": substrings(texts["text_pair"], rows, spans["start"], spans["end"])}

    def to_json_rows(self, predictions: Predictions) -> list[dict[str, Any]]:
        fields = {name: predictions[name].tolist() for name in ("answer", "start", "end")}
        return as_records(fields | {"score": rounded(predictions["score"])})


class AnswerMetrics(base.TaskMetrics):
    specs = METRIC_SPECS["qa"]
    primary_metric = "f1"
    trivial_model = "never answering"

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        pairs = _normalized_answers(predictions, rows)
        return np.array([max(_word_f1(answer, true) for true in accepted) for answer, accepted in pairs])

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return self.row_scores({"answer": np.full(len(rows[LABEL]), "", object)}, rows)

    def compute(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        return {
            "exact_match": float(_exact_matches(predictions, rows).mean()),
            "f1": float(self.row_scores(predictions, rows).mean()),
        }

    def format_prediction(self, predictions: Predictions, rows: Rows) -> list[str]:
        return list(predictions["answer"].tolist())

    def format_label(self, rows: Rows) -> list[str]:
        return [" | ".join(dict.fromkeys(text for _, text in json.loads(label))) for label in rows[LABEL]]

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return predictions["score"]

    def report_charts(self, predictions: Predictions, rows: Rows) -> dict[str, Any]:
        diagram = reliability_diagram(predictions["score"], _exact_matches(predictions, rows))
        return {"calibration": rounded(diagram)}


class QuestionAnswering(base.Task):
    label_reader = label_reader_for("qa")
    parts = AnswerObjective, AnswerHead, AnswerMetrics


def _sequences(layout: Layout, columns: Sequence[TokenizedTexts]) -> Sequences:
    sequences = layout.windows(columns)
    is_first = tf.equal(tf.ragged.range(sequences.token_ids.row_lengths()).values, 0)
    return sequences._replace(output_positions=is_first | (sequences.source_indices >= 0))


def _log_softmax(logits: tf.Tensor, window: tf.Tensor) -> tf.Tensor:
    """Returns the log softmax over the positions of each window. `window` is each position's window."""
    max_windows = tf.size(window)
    maxima = tf.math.unsorted_segment_max(tf.stop_gradient(logits), window, max_windows)
    shifted = logits - tf.gather(maxima, window)
    totals = tf.math.unsorted_segment_sum(tf.exp(shifted), window, max_windows)
    return shifted - tf.math.log(tf.gather(totals, window))


def _word_f1(predicted: list[str], true: list[str]) -> float:
    overlap = (collections.Counter(predicted) & collections.Counter(true)).total()
    return float(f1(overlap, len(predicted), len(true)))


def _exact_matches(predictions: Predictions, rows: Rows) -> np.ndarray:
    return np.array([answer in true for answer, true in _normalized_answers(predictions, rows)], float)


def _normalized_answers(predictions: Predictions, rows: Rows) -> list[tuple[list[str], list[list[str]]]]:
    """Returns each row's predicted answer and accepted answers, as the words that SQuAD's metrics compare."""

    def words(answer: str) -> list[str]:
        return re.sub(r"\b(an?|the)\b", " ", answer.lower().translate(_PUNCTUATION)).split()

    return [
        (words(answer), [words(text) for _, text in json.loads(label)] or [[]])
        for answer, label in zip(predictions["answer"], rows[LABEL], strict=True)
    ]
