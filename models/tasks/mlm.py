"""Continued pretraining on unlabelled text: masked-token and, optionally, next-sentence prediction."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from common.errors import InputError
from models.encoders.architecture import Architecture
from models.encoders.blocks import Dropout, Weights, dense
from models.encoders.checkpoint import Checkpoint
from models.encoders.forward import TensorFlowLayers
from models.encoders.transformer import masked_lm_logits
from models.inference.decoders import Predictions, as_records, rounded
from models.metric_specs import METRIC_SPECS
from models.settings import ModelSettings, TrainingSettings
from models.split import Split
from models.tasks import base
from models.tasks.base import Metrics, Options, SignatureCaller
from models.tasks.head import INITIAL_STDDEV, HeadWeights
from models.tasks.serving_graph import Results, ServingGraph, Texts
from preprocessing.batching.masking import MASKED_TOKEN, NEXT_SENTENCE, draw_masks
from preprocessing.batching.packing import TokenRows
from preprocessing.labels.base import Rows
from preprocessing.labels.by_task import label_reader_for
from preprocessing.tokenization.sequences import Layout, TokenizedTexts, gather_or_zero
from preprocessing.tokenization.subwords import readable_tokens

_TOP_K = 5
# The `score` signature masks every seventh token, from an offset that depends only on the text.
_SCORE_STRIDE = 7


class MaskedLMObjective(base.Objective):
    """A target is a class and its kind: MASKED_TOKEN, or NEXT_SENTENCE, which has two logits of its own."""

    pretrained_head = "words"
    uses_windows = outputs_vocabulary_logits = True
    validation_score, validation_format = "accuracy", "perplexity {perplexity:,.1f}"

    def examples(self, layout: Layout, columns: Sequence[TokenizedTexts], labels: Sequence[str]) -> Split:
        paired = self.options.get("next_sentence", False)
        window_layout = Layout(layout.vocabulary, layout.max_length - paired * layout.vocabulary.separators)
        windows = TokenRows.of(window_layout.windows(columns, overlap=0))
        draw = functools.partial(_masked_split, layout, windows, paired)
        return draw(np.random.default_rng(0))._replace(resample=draw)

    def new_head(self, architecture: Architecture, train: Split, settings: TrainingSettings) -> HeadWeights:
        """Returns a head for a checkpoint that lacks one. Its bias is each token's log frequency."""
        rng = np.random.default_rng(settings.seed)
        counts = np.bincount(train.rows.token_ids, minlength=architecture.vocabulary_size) + 0.1
        shapes = architecture.pretraining_head_shapes(self.options.get("next_sentence", False))
        head = {name: np.zeros(shape) for name, shape in shapes.items()}
        np.fill_diagonal(head["transform/kernel"], 1)
        head["norm/scale"] += 1
        head["words/bias"] = np.log(counts / counts.sum())
        for name in filter(shapes.__contains__, ("pooler/kernel", "next/kernel")):
            head[name] = rng.normal(0, INITIAL_STDDEV, shapes[name])
        return {f"{self.scope}/{name}": value.astype(np.float32) for name, value in head.items()}

    def outputs(
        self, architecture: Architecture, weights: Weights, features: tf.Tensor, dropout: Dropout | None
    ) -> tf.Tensor:
        logits = masked_lm_logits(TensorFlowLayers(architecture, weights), architecture, features, self.scope)
        if not self.options.get("next_sentence"):
            return logits
        pooled = tf.tanh(dense(weights, f"{self.scope}/pooler", features))
        return tf.concat([logits, dense(weights, f"{self.scope}/next", pooled)], 1)

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        classes, is_next = targets[:, 0], tf.equal(targets[:, 1], NEXT_SENTENCE)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(classes, self._token_logits(outputs))
        if not self.options.get("next_sentence"):
            return losses
        next_losses = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.minimum(classes, 1), outputs[:, -2:])
        return tf.where(is_next, next_losses, losses)

    def reduce_outputs(self, outputs: tf.Tensor, targets: np.ndarray) -> np.ndarray:
        """Returns each position's loss and whether it is correct, in place of a logit for every token."""
        next_sentence, token = np.argmax(outputs[:, -2:], 1), np.argmax(self._token_logits(outputs), 1)
        predicted = np.where(targets[:, 1] == NEXT_SENTENCE, next_sentence, token)
        return np.column_stack([self.losses(outputs, targets), predicted == targets[:, 0]])

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        is_token = targets[:, 1] == MASKED_TOKEN
        loss, accuracy = outputs[is_token].mean(axis=0).tolist()
        metrics = {"commonest_token": int(np.bincount(targets[is_token, 0]).argmax()), "loss": loss}
        metrics |= {"perplexity": float(np.exp(loss)), "accuracy": accuracy}
        if not is_token.all():
            metrics["next_sentence_accuracy"] = float(outputs[~is_token, 1].mean())
        return metrics

    def _token_logits(self, outputs: tf.Tensor) -> tf.Tensor:
        return outputs[:, :-2] if self.options.get("next_sentence") else outputs


class MaskedLMHead(base.ServingHead):
    transformers_class = "ForMaskedLM"
    chunk_tokens = 2048

    def serve(self, graph: ServingGraph, texts: Texts) -> Results:
        vocabulary = graph.layout.vocabulary

        def top_k(logits: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            probabilities, ids = tf.math.top_k(tf.nn.softmax(logits), _TOP_K)
            return tf.reshape(tf.stack([probabilities, tf.cast(ids, tf.float32)], 1), [-1, 2, _TOP_K])

        def serve_chunk(chunk: Texts) -> Results:
            # The fragments between masks are tokenized separately. A mask absorbs the space before it.
            text = tf.strings.regex_replace(chunk["text"], r"\s*(\[MASK\]|<mask>)", "[MASK]")
            fragments = tf.strings.split(text, "[MASK]")
            fragment_ids = tf.cast(graph.tokenize({"text": fragments.values})[0].ids, tf.int32)
            mask = tf.fill([fragment_ids.nrows(), 1], vocabulary.mask_id)
            ids = fragments.with_values(tf.concat([mask, fragment_ids], 1)).merge_dims(1, 2)[:, 1:]
            top = self._predict_masked(graph, ids, tf.equal(ids.values, vocabulary.mask_id), top_k)
            counts = tf.reduce_sum(tf.cast(tf.equal(ids, vocabulary.mask_id), tf.int64), 1)
            return {"top": tf.RaggedTensor.from_row_lengths(top, counts, validate=False)}

        top = graph.in_chunks(serve_chunk, texts)["top"]
        tokens = tf.gather(readable_tokens(vocabulary), tf.cast(top.values[:, 1], tf.int32))
        return {
            "tokens": top.with_values(tokens),
            "scores": top.with_values(top.values[:, 0]),
            "count": top.row_lengths(),
        }

    def extra_signatures(self, graph: ServingGraph) -> dict[str, Callable[[Texts], Results]]:
        def score_chunk(chunk: Texts) -> Results:
            ids = tf.cast(graph.tokenize(chunk)[0].ids, tf.int32)
            rows, lengths = ids.value_rowids(), ids.row_lengths()
            stride = tf.gather(tf.minimum(lengths, _SCORE_STRIDE), rows)
            offset = tf.gather(tf.strings.to_hash_bucket_fast(chunk["text"], 2**31), rows)
            is_masked = tf.equal((tf.ragged.range(lengths).values + offset) % stride, 0)

            def score_tokens(logits: tf.Tensor, token_indices: tf.Tensor) -> tf.Tensor:
                true = tf.gather(ids.values, token_indices)
                correct = tf.cast(tf.equal(tf.argmax(logits, 1, tf.int32), true), tf.float32)
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(true, logits)
                is_most_common = tf.cast(tf.equal(true, graph.validation["commonest_token"]), tf.float32)
                return tf.stack([tf.ones_like(correct), correct, is_most_common, losses], 1)

            results = self._predict_masked(graph, ids, is_masked, score_tokens)
            totals = tf.math.unsorted_segment_sum(results, tf.boolean_mask(rows, is_masked), ids.nrows())
            names = ("masked", "correct", "commonest", "loss")
            return dict(zip(names, tf.unstack(totals, 4, 1), strict=True))

        return {"score": functools.partial(graph.in_chunks, score_chunk)}

    def to_json_rows(self, predictions: Predictions) -> list[dict[str, Any]]:
        answers = []
        for row, count in enumerate(predictions["count"]):
            tokens, scores = predictions["tokens"][row].tolist(), rounded(predictions["scores"][row])
            masks = [as_records({"token": tokens[mask], "score": scores[mask]}) for mask in range(count)]
            answers.append({"masks": masks})
        return answers

    def _predict_masked(
        self, graph: ServingGraph, ids: tf.RaggedTensor, is_masked: tf.Tensor, reduce: Callable[..., Any]
    ) -> tf.Tensor:
        """Masks tokens of `ids`, and returns `reduce(their logits, their indices in ids.values)`."""
        vocabulary_size = len(graph.layout.vocabulary.tokens)
        masked_ids = ids.with_values(tf.where(is_masked, graph.layout.vocabulary.mask_id, ids.values))
        sequences = graph.layout.windows([TokenizedTexts(masked_ids)])
        output_positions = sequences.is_central & gather_or_zero(is_masked, sequences.source_indices)

        def reduce_chunk(logits: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
            return reduce(logits[:, :vocabulary_size], tf.gather(sequences.source_indices, indices))

        return graph.window_outputs(sequences._replace(output_positions=output_positions), reduce_chunk)


class MaskedLMMetrics(base.TaskMetrics):
    specs = METRIC_SPECS["mlm"]
    primary_metric = "accuracy"
    trivial_model = "always predicting the most common token"

    def predict(self, call_signature: SignatureCaller, rows: Rows) -> Predictions:
        return call_signature({"text": rows["text"]}, "score")

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return predictions["correct"] / np.maximum(predictions["masked"], 1)

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return predictions["commonest"] / np.maximum(predictions["masked"], 1)

    def compute(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        perplexity = np.exp(predictions["loss"].sum(dtype=float) / max(predictions["masked"].sum(), 1))
        return {"perplexity": float(perplexity), "accuracy": float(self.row_scores(predictions, rows).mean())}


class MaskedLanguageModeling(base.Task):
    label_reader = label_reader_for("mlm")
    parts = MaskedLMObjective, MaskedLMHead, MaskedLMMetrics
    supported_settings = ("next_sentence",)
    memorizes_labels = False

    @classmethod
    def choose_options(cls, settings: ModelSettings, checkpoint: Checkpoint, text_columns: int) -> Options:
        if checkpoint.vocabulary.mask_id is None:
            raise InputError(f"The vocabulary of the encoder {checkpoint.name} has no [MASK] token.")
        return super().choose_options(settings, checkpoint, text_columns)


def _masked_split(layout: Layout, windows: TokenRows, paired: bool, rng: np.random.Generator) -> Split:
    return Split(*draw_masks(layout, windows, paired, rng))
