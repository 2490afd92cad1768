"""Tagging of entities: the first token of each word gets a BIO tag."""

import bisect
import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from models.metric_specs import METRIC_SPECS
from models.split import Split
from models.tasks import base
from models.tasks.base import Metrics, PredictionRecord, Predictions, as_records, f1, rounded
from models.tasks.calibration import calibrate
from models.tasks.serving_graph import Results, ServingGraph, Texts
from preprocessing.batching.packing import TokenRows
from preprocessing.features import LABEL
from preprocessing.label_names import label_key
from preprocessing.labels.base import Rename, Rows
from preprocessing.labels.by_task import label_reader_for
from preprocessing.labels.spans import Span, is_pretokenized, spans_in
from preprocessing.tokenization.sequences import Layout, Sequences, TokenizedTexts, gather_or_zero
from preprocessing.tokenization.words import substrings

# Maps the fields of a printed entity to the outputs of the signature.
_FIELDS = {"text": "entities", "type": "types", "start": "starts", "end": "ends"}
# Each segment of a long text is read with this much context on both sides, more than 512 tokens hold.
_CONTEXT_CHARACTERS = 5_000


class _Entities(NamedTuple):
    """Each entity's first and last word as indices, its type index, and its words' mean probability."""

    first_words: tf.Tensor
    last_words: tf.Tensor
    types: tf.Tensor
    scores: tf.Tensor


class TaggingObjective(base.Objective):
    """Tag 0 is O. Type t has B = 2t + 1 and I = 2t + 2. A target is a tag and whether it starts a text."""

    uses_windows = True
    validation_score, validation_format = "f1", "entity F1 {f1:.1%}"

    def examples(self, layout: Layout, columns: Sequence[TokenizedTexts], labels: Sequence[str]) -> Split:
        rows, starts, ends = (values.numpy() for values in _words(columns[0]))
        row_splits = np.searchsorted(rows, np.arange(len(labels) + 1))
        b_tags = {entity_type: 2 * index + 1 for index, entity_type in enumerate(self.labels)}
        tags = np.zeros(len(rows), np.int32)
        for label, row_start, row_end in zip(labels, row_splits[:-1], row_splits[1:], strict=True):
            for start, end, entity_type in spans_in(label):
                first = row_start + np.searchsorted(ends[row_start:row_end], start, "right")
                stop = row_start + np.searchsorted(starts[row_start:row_end], end)
                if entity_type in b_tags and first < stop:
                    tags[first], tags[first + 1 : stop] = b_tags[entity_type], b_tags[entity_type] + 1
        targets = np.stack([tags, np.diff(rows, prepend=-1) > 0], axis=1).astype(np.int32)
        return Split(TokenRows.of(_sequences(layout, columns)), targets)

    @property
    def width(self) -> int:
        return 1 + 2 * len(self.labels)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.nn.sparse_softmax_cross_entropy_with_logits(targets[:, 0], outputs)

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        def spans(probabilities: tf.Tensor) -> set[tuple[int, ...]]:
            fields = _decode_entities(probabilities, targets[:, 1] > 0)[:3]
            return set(zip(*(field.numpy().tolist() for field in fields), strict=True))

        metrics = calibrate(outputs, targets[:, 0])
        predicted = spans(tf.nn.softmax(outputs / metrics["temperature"]))
        true = spans(tf.one_hot(targets[:, 0], self.width))
        return metrics | {"f1": float(f1(len(predicted & true), len(predicted), len(true)))}


class TaggingHead(base.ServingHead):
    transformers_class = "ForTokenClassification"

    def serve(self, graph: ServingGraph, texts: Texts) -> Results:
        def serve_chunk(chunk: Texts) -> Results:
            columns = graph.tokenize(chunk)
            outputs = graph.window_outputs(_sequences(graph.layout, columns))
            rows, starts, ends = _words(columns[0])
            starts_text = tf.not_equal(rows, _shifted_right(rows))
            found = _decode_entities(tf.nn.softmax(outputs / graph.validation["temperature"]), starts_text)
            rows, starts = tf.gather(rows, found.first_words), tf.gather(starts, found.first_words)
            ends = tf.gather(ends, found.last_words)
            fields = {"types": found.types, "starts": starts, "ends": ends, "scores": found.scores}
            count = tf.size(chunk["text"], tf.int64)
            return {
                name: tf.RaggedTensor.from_value_rowids(tf.reshape(values, [-1]), rows, count, validate=False)
                for name, values in fields.items()
            }

        results = graph.in_chunks(serve_chunk, texts)
        starts, ends = results["starts"], results["ends"]
        entities = substrings(texts["text"], starts.value_rowids(), starts.values, ends.values)
        return results | {
            "entities": starts.with_values(entities),
            "types": starts.with_values(tf.gather(self.labels, results["types"].values)),
            "count": starts.row_lengths(),
        }

    def predict_long_text(self, predict: Callable[[Rows], Predictions], row: Rows) -> Predictions:
        [text], segments, last_entity_end = row["text"], [], 0
        text = text if isinstance(text, str) else text.decode(errors="replace")
        for start in range(0, len(text), base.LONG_TEXT_CHARACTERS):
            end, offset = start + base.LONG_TEXT_CHARACTERS, max(start - _CONTEXT_CHARACTERS, 0)
            predictions = predict({"text": [text[offset : end + _CONTEXT_CHARACTERS]]})
            entities = {name: values[0] for name, values in predictions.items() if name != "count"}
            entities |= {name: entities[name] + offset for name in ("starts", "ends")}
            # An entity belongs to the segment in which it starts, and may not overlap an earlier one.
            is_kept = (entities["starts"] >= max(start, last_entity_end)) & (entities["starts"] < end)
            segments.append({name: values[is_kept] for name, values in entities.items()})
            last_entity_end = entities["ends"][is_kept].max(initial=last_entity_end)
        joined = {name: np.concatenate([segment[name] for segment in segments])[None] for name in segments[0]}
        return joined | {"count": np.array([joined["starts"].shape[1]])}

    def transformers_config(self, validation: Metrics) -> dict[str, Any]:
        return base.label_id_maps(["O", *(f"{prefix}-{name}" for name in self.labels for prefix in "BI")])

    def to_json_rows(self, predictions: Predictions) -> list[dict[str, Any]]:
        answers = []
        for row, count in enumerate(predictions["count"]):
            fields = {key: predictions[name][row][:count].tolist() for key, name in _FIELDS.items()}
            fields["score"] = rounded(predictions["scores"][row][:count])
            answers.append({"entities": as_records(fields)})
        return answers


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
        columns = {name: np.empty(row_count, object) for name in (*_FIELDS.values(), "scores")}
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


class Tagging(base.Task):
    label_reader = label_reader_for("tagging")
    parts = TaggingObjective, TaggingHead, TaggingMetrics
    supported_settings = ("hidden_layers",)


def _records(predictions: Predictions, rows: Rows, row: int) -> list[PredictionRecord]:
    text, label, records = rows["text"][row], rows[LABEL][row], []
    true = {(start, end): entity_type for start, end, entity_type in spans_in(label)}
    for span, score in zip(_spans(predictions, row), predictions["scores"][row].tolist(), strict=False):
        for start, end, entity_type in _snap_to_words(text, [span]) if is_pretokenized(label) else [span]:
            records.append(PredictionRecord(true.pop((start, end), None), entity_type, score))
    return records + [PredictionRecord(entity_type, None) for entity_type in true.values()]


def _format(text: str, spans: Sequence[Span]) -> str:
    return "; ".join(f"{text[start:end]} ({entity_type})" for start, end, entity_type in spans)


def _spans(predictions: Predictions, row: int) -> list[Span]:
    count = predictions["count"][row]
    fields = (predictions[name][row][:count].tolist() for name in ("starts", "ends", "types"))
    return list(zip(*fields, strict=True))


def _sequences(layout: Layout, columns: Sequence[TokenizedTexts]) -> Sequences:
    """Returns windows whose output positions are a text's words in order, each in exactly one window."""
    sequences = layout.windows(columns)
    starts_word = gather_or_zero(columns[0].opens, sequences.source_indices)
    return sequences._replace(output_positions=sequences.is_central & starts_word)


def _words(tokens: TokenizedTexts) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Returns each word's row, and its start and end as character offsets."""
    first_tokens = tf.where(tokens.opens)[:, 0]
    last_tokens = tf.concat([first_tokens, [tf.size(tokens.opens, tf.int64)]], 0)[1:] - 1
    rows = tf.gather(tokens.ids.value_rowids(), first_tokens)
    return rows, tf.gather(tokens.starts, first_tokens), tf.gather(tokens.ends, last_tokens)


def _shifted_right(values: tf.Tensor) -> tf.Tensor:
    return tf.concat([tf.constant([-1], values.dtype), values], 0)[:-1]


def _decode_entities(probabilities: tf.Tensor, starts_text: tf.Tensor) -> _Entities:
    """Returns entities, typing words by P(B) + P(I). As in conlleval, an I tag may start an entity."""
    b_tags, i_tags = probabilities[:, 1::2], probabilities[:, 2::2]
    by_type = tf.concat([probabilities[:, :1], b_tags + i_tags], 1)
    types = tf.argmax(by_type, 1, tf.int32) - 1
    is_b_tag = tf.reduce_sum(tf.one_hot(types, b_tags.shape[1]) * (b_tags - i_tags), 1) > 0
    in_entity = types >= 0
    starts_entity = in_entity & (is_b_tag | starts_text | tf.not_equal(types, _shifted_right(types)))
    words = tf.where(in_entity)[:, 0]
    entity_index = tf.gather(tf.cumsum(tf.cast(starts_entity, tf.int32)) - 1, words)
    first_words = tf.where(starts_entity)[:, 0]
    last_words = tf.math.segment_max(words, entity_index)
    scores = tf.math.segment_mean(tf.gather(tf.reduce_max(by_type, 1), words), entity_index)
    return _Entities(first_words, last_words, tf.gather(types, first_words), scores)


def _span_sets(predictions: Predictions, rows: Rows) -> list[tuple[set[Span], set[Span]]]:
    """Returns each row's predicted and true entities, in a form that can be compared."""
    pairs = []
    for row, (text, label) in enumerate(zip(rows["text"], rows[LABEL], strict=True)):
        served = _spans(predictions, row)
        both = (_snap_to_words(text, served) if is_pretokenized(label) else served, spans_in(label))
        predicted, true = ({(start, end, label_key(name)) for start, end, name in spans} for spans in both)
        pairs.append((predicted, true))
    return pairs


def _snap_to_words(text: str, spans: Sequence[Span]) -> list[Span]:
    """Returns the spans aligned to space-separated words, for data that has one tag for each word.

    A word takes the tag of its first token. In "bo's", a span on "bo" is widened and one on "s" is dropped.
    """
    words = [match.span() for match in re.finditer("[^ ]+", text)]
    word_starts, snapped = [start for start, _ in words], []
    for start, end, entity_type in spans:
        first, stop = bisect.bisect_left(word_starts, start), bisect.bisect_left(word_starts, end)
        if first < stop:
            snapped.append((words[first][0], words[stop - 1][1], entity_type))
    return snapped
