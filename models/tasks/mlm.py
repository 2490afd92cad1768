"""Continued pretraining on unlabelled text: guessing masked tokens, and optionally what follows what."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from common.errors import InputError
from models.encoders.blocks import Dropout, Weights, dense, layer_norm
from models.encoders.checkpoint import Checkpoint
from models.encoders.families import Architecture
from models.encoders.forward import ACTIVATIONS
from models.settings import ModelSettings, TrainingSettings
from models.split import Split
from models.tasks.base import Metrics, Predictions, Rows, SignatureCaller, Task, rounded
from models.tasks.serving_graph import Results, ServingGraph, Texts
from preprocessing.batching.masking import NEXT, WORD, draw_masks
from preprocessing.batching.packing import TokenRows
from preprocessing.labels.by_task import label_reader_for
from preprocessing.tokenization.sequences import Layout, Pieces, of_pieces
from preprocessing.tokenization.subwords import spellings

_GUESSES = 5
# The gate hides every seventh token, from a place that depends on the text alone.
_GATE_STRIDE = 7


class MaskedLanguageModeling(Task):
    """A target is what to guess, and its kind. With `next_sentence`, the last two outputs answer that."""

    label_reader = label_reader_for("mlm")
    primary_metric = "accuracy"
    trivial_model = "always guessing the commonest token"
    settings: ClassVar = ("next_sentence",)
    pretrained_head = "words"
    learns_answers = False
    transformers_class = "ForMaskedLM"
    reads_whole_texts = True
    scores_every_word = True
    chunk_tokens = 2048

    @classmethod
    def choose_options(cls, settings: ModelSettings, checkpoint: Checkpoint, texts: int) -> dict[str, Any]:
        if checkpoint.vocabulary.mask_id is None:
            raise InputError(f"The vocabulary of the encoder {checkpoint.name} has no [MASK].")
        return super().choose_options(settings, checkpoint, texts)

    def examples(self, layout: Layout, parts: Sequence[Pieces], labels: Sequence[str]) -> Split:
        paired = self.options.get("next_sentence", False)
        shorter = Layout(layout.vocabulary, layout.max_length - paired * layout.vocabulary.separators)
        windows = TokenRows.of(shorter.windows(parts, overlap=0))
        draw = functools.partial(_drawn, layout, windows, paired)
        return draw(np.random.default_rng(0))._replace(redraw=draw)

    def new_head(self, size: Architecture, data: Split, settings: TrainingSettings) -> dict[str, np.ndarray]:
        """For a checkpoint that has lost its own: it begins by guessing each token as often as it occurs."""
        random, narrow = np.random.default_rng(settings.seed), size.embedding_width or size.width
        counts = np.bincount(data.rows.token_ids, minlength=size.vocabulary_size) + 0.1
        head = {
            "head/transform/kernel": np.eye(size.width, narrow),
            "head/transform/bias": np.zeros(narrow),
            "head/norm/scale": np.ones(narrow),
            "head/norm/bias": np.zeros(narrow),
            "head/words/bias": np.log(counts / counts.sum()),
        }
        if self.options.get("next_sentence"):
            for name, width in (("pooler", size.width), ("next", 2)):
                head[f"head/{name}/kernel"] = random.normal(0, 0.02, (size.width, width))
                head[f"head/{name}/bias"] = np.zeros(width)
        return {name: value.astype(np.float32) for name, value in head.items()}

    def outputs(
        self, size: Architecture, weights: Weights, features: tf.Tensor, dropout: Dropout | None
    ) -> tf.Tensor:
        hidden = ACTIVATIONS[size.activation](dense(weights, "head/transform", features))
        hidden = layer_norm(weights, "head/norm", hidden, size.norm_epsilon)
        words = tf.nn.bias_add(
            tf.matmul(hidden, weights["words"], transpose_b=True), weights["head/words/bias"]
        )
        if not self.options.get("next_sentence"):
            return words
        return tf.concat(
            [words, dense(weights, "head/next", tf.tanh(dense(weights, "head/pooler", features)))], 1
        )

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        answers, is_next = targets[:, 0], tf.equal(targets[:, 1], NEXT)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(answers, self._words(outputs))
        if not self.options.get("next_sentence"):
            return losses
        follows = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.minimum(answers, 1), outputs[:, -2:])
        return tf.where(is_next, follows, losses)

    def condense(self, outputs: tf.Tensor, targets: np.ndarray) -> np.ndarray:
        guesses = np.where(
            targets[:, 1] == NEXT, np.argmax(outputs[:, -2:], 1), np.argmax(self._words(outputs), 1)
        )
        return np.column_stack([self.losses(outputs, targets), guesses == targets[:, 0]])

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        words = targets[:, 1] == WORD
        loss, accuracy = outputs[words].mean(axis=0).tolist()
        commonest = int(np.bincount(targets[words, 0]).argmax())
        figures = {
            "commonest_token": commonest,
            "loss": loss,
            "perplexity": float(np.exp(loss)),
            "accuracy": accuracy,
        }
        return (
            figures if words.all() else figures | {"next_sentence_accuracy": float(outputs[~words, 1].mean())}
        )

    def describe(self, figures: Metrics) -> str:
        return f"perplexity {figures['perplexity']:,.1f}"

    def serve(self, model: ServingGraph, texts: Texts) -> Results:
        vocabulary = model.layout.vocabulary

        def best(outputs: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
            chances, ids = tf.math.top_k(tf.nn.softmax(outputs), _GUESSES)
            return tf.reshape(tf.stack([chances, tf.cast(ids, tf.float32)], 1), [-1, 2, _GUESSES])

        def chunk(own: Texts) -> Results:
            # The stretches between masks are tokenized apart. A mask takes in the space before it.
            stretches = tf.strings.split(
                tf.strings.regex_replace(own["text"], r"\s*(\[MASK\]|<mask>)", "[MASK]"), "[MASK]"
            )
            between = tf.cast(model.pieces({"text": stretches.values})[0].ids, tf.int32)
            mask = tf.fill([between.nrows(), 1], vocabulary.mask_id)
            ids = stretches.with_values(tf.concat([mask, between], 1)).merge_dims(1, 2)[:, 1:]
            guesses = self._guess(model, ids, tf.equal(ids.values, vocabulary.mask_id), best)
            counts = tf.reduce_sum(tf.cast(tf.equal(ids, vocabulary.mask_id), tf.int64), 1)
            return {"guesses": tf.RaggedTensor.from_row_lengths(guesses, counts, validate=False)}

        guesses = model.in_chunks(chunk, texts)["guesses"]
        tokens = tf.gather(spellings(vocabulary), tf.cast(guesses.values[:, 1], tf.int32))
        return {
            "tokens": guesses.with_values(tokens),
            "scores": guesses.with_values(guesses.values[:, 0]),
            "count": guesses.row_lengths(),
        }

    def more_signatures(self, model: ServingGraph) -> dict[str, Callable[[Texts], Results]]:
        def chunk(own: Texts) -> Results:
            ids = tf.cast(model.pieces(own)[0].ids, tf.int32)
            rows, lengths = ids.value_rowids(), ids.row_lengths()
            stride = tf.gather(tf.minimum(lengths, _GATE_STRIDE), rows)
            phase = tf.gather(tf.strings.to_hash_bucket_fast(own["text"], 2**31), rows)
            hidden = tf.equal((tf.ragged.range(lengths).values + phase) % stride, 0)

            def judged(logits: tf.Tensor, pieces: tf.Tensor) -> tf.Tensor:
                true = tf.gather(ids.values, pieces)
                right = tf.cast(tf.equal(tf.argmax(logits, 1, tf.int32), true), tf.float32)
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(true, logits)
                common = tf.cast(tf.equal(true, model.validation["commonest_token"]), tf.float32)
                return tf.stack([tf.ones_like(right), right, common, losses], 1)

            results = self._guess(model, ids, hidden, judged)
            totals = tf.math.unsorted_segment_sum(results, tf.boolean_mask(rows, hidden), ids.nrows())
            return dict(
                zip(("masked", "correct", "commonest", "loss"), tf.unstack(totals, 4, 1), strict=True)
            )

        return {"score": functools.partial(model.in_chunks, chunk)}

    def answers(self, predictions: Predictions) -> list[dict[str, Any]]:
        rows = zip(
            predictions["tokens"].tolist(), rounded(predictions["scores"]), predictions["count"], strict=True
        )
        return [
            {
                "masks": [
                    [
                        {"token": token, "score": score}
                        for token, score in zip(tokens[one], scores[one], strict=True)
                    ]
                    for one in range(count)
                ]
            }
            for tokens, scores, count in rows
        ]

    def predict(self, ask: SignatureCaller, rows: Rows) -> Predictions:
        return ask({"text": rows["text"]}, "score")

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return predictions["correct"] / np.maximum(predictions["masked"], 1)

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return predictions["commonest"] / np.maximum(predictions["masked"], 1)

    def metric_names(self) -> list[str]:
        return ["perplexity", "accuracy"]

    def metrics(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        return {
            "perplexity": float(
                np.exp(predictions["loss"].sum(dtype=float) / max(predictions["masked"].sum(), 1))
            ),
            "accuracy": float(self.row_scores(predictions, rows).mean()),
        }

    def bounds(self, metric: str) -> tuple[float, float]:
        return (1.0, np.inf) if metric == "perplexity" else super().bounds(metric)

    def _words(self, outputs: tf.Tensor) -> tf.Tensor:
        return outputs[:, :-2] if self.options.get("next_sentence") else outputs

    def _guess(
        self, model: ServingGraph, ids: tf.RaggedTensor, hidden: tf.Tensor, reduce: Callable[..., Any]
    ) -> tf.Tensor:
        """What `reduce` makes of the outputs at the hidden pieces, given those pieces' places."""
        size = len(model.layout.vocabulary.tokens)
        masked = ids.with_values(tf.where(hidden, model.layout.vocabulary.mask_id, ids.values))
        sequences = model.layout.windows([Pieces(masked)])
        sequences = sequences._replace(
            output_positions=sequences.central & of_pieces(hidden, sequences.pieces)
        )
        return model.window_outputs(
            sequences, lambda outputs, tokens: reduce(outputs[:, :size], tf.gather(sequences.pieces, tokens))
        )


def _drawn(layout: Layout, windows: TokenRows, paired: bool, random: np.random.Generator) -> Split:
    return Split(*draw_masks(layout, windows, paired, random))
