"""The tagging task, with its training objective and its serving head."""

import collections
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import tensorflow as tf

from common.errors import InputError
from models.inference.decoders import Predictions, as_records, rounded
from models.split import Split
from models.tasks import base, trained_head
from models.tasks.base import Metrics, f1
from models.tasks.calibration import calibrate
from models.tasks.serving_graph import Results, ServingGraph, Texts
from models.tasks.tagging.decoding import Entities, decode_entities
from models.tasks.tagging.layers import assign_layers
from models.tasks.tagging.metrics import ENTITY_FIELDS, TaggingMetrics
from models.tasks.tagging.scheme import TagScheme, choose_scheme
from models.tasks.tagging.units import Units, align_spans, find_units
from preprocessing.batching.packing import TokenRows
from preprocessing.features import LABEL
from preprocessing.labels.base import Rows
from preprocessing.labels.by_task import label_reader_for
from preprocessing.labels.spans import spans_in
from preprocessing.records import SpanStatistics
from preprocessing.tokenization.code_points import substrings
from preprocessing.tokenization.sequences import Layout, Sequences, TokenizedTexts, gather_or_zero
from preprocessing.tokenization.tokenizer import Tokenizer

# Each segment of a long text is read with this much context on both sides, more than 512 tokens hold.
_CONTEXT_CHARACTERS = 5_000


class TaggingObjective(base.Objective):
    """Gives each unit a BIO tag in each layer. Its targets are the columns that `_columns` names."""

    uses_windows = True
    gains_from_restarts = True
    validation_score, validation_format = "f1", "entity F1 {f1:.1%}"

    def __init__(self, label_counts: Mapping[str, int], options: Mapping[str, Any], scope: str) -> None:
        super().__init__(label_counts, options, scope)
        self.scheme = TagScheme.from_options(options, self.labels)
        self.subword_options = self.scheme.subword_options
        self.layer_count, self._tag_count = len(self.scheme.layers), 1 + 2 * len(self.labels)

    def sequences(self, layout: Layout, columns: Sequence[TokenizedTexts]) -> tuple[Sequences, Units]:
        """Returns windows whose output positions are the units in order, each in exactly one window."""
        windows, units = layout.windows(columns), find_units(columns[0], self.scheme.unit)
        is_tagged = gather_or_zero(units.is_tagged, windows.source_indices)
        return windows._replace(output_positions=windows.is_central & is_tagged), units

    def examples(self, layout: Layout, columns: Sequence[TokenizedTexts], labels: Sequence[str]) -> Split:
        sequences, units = self.sequences(layout, columns)
        targets = np.zeros((len(units.rows), 2 * self.layer_count + 3), np.int32)
        tags, starts_text, span_counts, span_codes = self._columns(targets)
        starts_text[:] = units.starts_text.numpy()
        type_indices = {name: index for index, name in enumerate(self.labels)}
        for row in align_spans(units, [list(dict.fromkeys(spans_in(label))) for label in labels]):
            layer_of = assign_layers((aligned.span for aligned in row), self.scheme.layers)
            starting: collections.Counter[int] = collections.Counter()
            for aligned in row:
                span, first, stop, _ = aligned
                span_counts[min(first, len(targets) - 1)] += 1
                if (entity_type := type_indices.get(span[2])) is None:
                    continue
                # A span that is out of reach is trained as the units that it touches, the nearest answer.
                if span in layer_of and first < stop:
                    tags[first:stop, layer_of[span]] = 2 * entity_type + 2
                    tags[first, layer_of[span]] -= 1
                if aligned.is_exact and starting[first] < span_codes.shape[1]:
                    span_codes[first, starting[first]] = self._span_code(stop - first, entity_type)
                    starting[first] += 1
        return Split(TokenRows.of(sequences), targets)

    @property
    def width(self) -> int:
        return self.layer_count * self._tag_count

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        # With more than two dimensions, TensorFlow adds a check of the shapes that has no GPU kernel.
        tags, logits = tf.reshape(self._columns(targets)[0], [-1]), tf.reshape(outputs, [-1, self._tag_count])
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tags, logits)
        return tf.reduce_sum(tf.reshape(losses, [-1, self.layer_count]), 1)

    def decode(self, outputs: tf.Tensor, temperature: float, starts_text: tf.Tensor) -> Entities:
        return decode_entities(self._by_layer(outputs) / temperature, starts_text, self.scheme.uses_viterbi)

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        tags, starts_text, span_counts, span_codes = self._columns(targets)
        metrics = calibrate(outputs.reshape(-1, self._tag_count), tags.ravel())
        found = self.decode(outputs, metrics["temperature"], starts_text > 0)
        first_units, last_units, types = (field.numpy() for field in found[:3])
        codes = self._span_code(last_units + 1 - first_units, types)
        hits = (span_codes[first_units] == codes[:, None]).sum()
        return metrics | {"f1": float(f1(hits, len(codes), span_counts.sum()))}

    def teacher_mismatch(self, teacher: Self) -> str | None:
        if teacher.scheme.unit != self.scheme.unit:
            return "tags whole words, and this data has spans that end inside words; train it on this data"
        if teacher.scheme.layers != self.scheme.layers:
            return "has no layers of tags for the spans that overlap in this data; train it on this data"
        return None

    def _columns(self, targets: Any) -> tuple[Any, Any, Any, Any]:
        """Returns views of the four parts of the targets. The loss reads the first, and validation all.

        They are each unit's tag in each layer, whether it starts a text, how many spans start in it, and the
        codes of those that are in reach. Tags alone would hide the spans that they cannot express.
        """
        layers = self.layer_count
        return targets[:, :layers], targets[:, layers], targets[:, layers + 1], targets[:, layers + 2 :]

    def _span_code(self, unit_count: Any, type_index: Any) -> Any:
        """Returns a span's length and type as one positive number."""
        return unit_count * len(self.labels) + type_index

    def _by_layer(self, outputs: tf.Tensor) -> tf.Tensor:
        return tf.reshape(outputs, [-1, self.layer_count, self._tag_count])


class TaggingHead(base.ServingHead):
    transformers_class = "ForTokenClassification"
    objective: TaggingObjective

    def serve(self, graph: ServingGraph, texts: Texts) -> Results:
        def serve_chunk(chunk: Texts) -> Results:
            sequences, units = self.objective.sequences(graph.layout, graph.tokenize(chunk))
            outputs = graph.window_outputs(sequences)
            found = self.objective.decode(outputs, graph.validation["temperature"], units.starts_text)
            rows, starts = (tf.gather(values, found.first_units) for values in (units.rows, units.starts))
            ends = tf.gather(units.ends, found.last_units)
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
            # An entity belongs to the segment in which it starts.
            is_kept = (entities["starts"] >= max(start, last_entity_end)) & (entities["starts"] < end)
            segments.append({name: values[is_kept] for name, values in entities.items()})
            # Two segments may disagree at their border, and one layer of tags promises no overlaps.
            if self.objective.layer_count == 1:
                last_entity_end = entities["ends"][is_kept].max(initial=last_entity_end)
        joined = {name: np.concatenate([segment[name] for segment in segments])[None] for name in segments[0]}
        return joined | {"count": np.array([joined["starts"].shape[1]])}

    def output_labels(self) -> Sequence[str]:
        return ["O", *(f"{prefix}-{name}" for name in self.labels for prefix in "BI")]

    def transformers_config(self, validation: Metrics) -> dict[str, Any]:
        scheme = {"tag_unit": self.objective.scheme.unit, "tag_layer_count": self.objective.layer_count}
        return base.label_id_maps(self.output_labels()) | scheme

    def check_transformers_class(self) -> None:
        if self.objective.layer_count > 1:
            raise InputError(
                "transformers' token classifier gives each token one tag, but this model returns overlapping "
                f"entities from {self.objective.layer_count} layers of tags. Export it with --format onnx."
            )

    def to_json_rows(self, predictions: Predictions) -> list[dict[str, Any]]:
        answers = []
        for row, count in enumerate(predictions["count"]):
            fields = {key: predictions[name][row][:count].tolist() for key, name in ENTITY_FIELDS.items()}
            fields["score"] = rounded(predictions["scores"][row][:count])
            answers.append({"entities": as_records(fields)})
        return answers


class Tagging(base.Task):
    label_reader = label_reader_for("tagging")
    parts = TaggingObjective, TaggingHead, TaggingMetrics
    supported_settings = ("hidden_layers",)
    objective: TaggingObjective

    def fitted_to(
        self, sample: Rows, tokenizer: Tokenizer, teacher: base.Task | None
    ) -> tuple[Self, SpanStatistics]:
        is_alike = isinstance(teacher, Tagging) and teacher.labels == self.labels
        preferred = TagScheme.from_options(teacher.options, self.labels) if teacher and is_alike else None
        spans = [spans_in(label) for label in sample[LABEL]]
        scheme, statistics = choose_scheme(tokenizer, sample["text"], spans, self.labels, preferred)
        options = self.options | scheme.to_options()
        # A checkpoint's head has one layer of tags, and was trained on the first token of each word.
        if scheme.unit != "words" or len(scheme.layers) > 1:
            options.pop(trained_head.OPTION, None)
        return type(self)(self.label_counts, options, self.name), statistics
