"""What the tasks with one answer for each text or pair share."""

from __future__ import annotations

import abc
import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from common.errors import InputError
from models.encoders.checkpoint import Checkpoint
from models.encoders.families import Architecture
from models.encoders.pooling import EncodeTokens, pool, pool_apart
from models.settings import ModelSettings, TrainingSettings
from models.split import Split
from models.tasks.base import Metrics, Predictions, Rows, Task, numbered
from models.tasks.head import new_head
from models.tasks.label_noise import Likelihoods
from models.tasks.serving_graph import Results, ServingGraph, Texts, decoded
from preprocessing.batching.packing import PackedBatch, TokenRows
from preprocessing.tokenization.sequences import Layout, Pieces, Sequences


class PooledTask(Task):
    settings: ClassVar[tuple[str, ...]] = ("hidden_layers", "windows", "pairs")
    # Whether pairs are read apart by default, given an encoder that was trained to embed texts.
    suits_embeddings = False
    transformers_class = "ForSequenceClassification"
    problem_type: str
    doubts_labels = True

    def __init__(self, label_counts: Mapping[str, int], options: Mapping[str, Any] | None = None) -> None:
        super().__init__(label_counts, options)
        self.reads_whole_texts = self.options.get("windows", False)
        self.reads_pairs_together = self.options.get("pairs") == "together"
        self.reads_pairs_apart = self.options.get("pairs") == "apart"

    @classmethod
    def choose_options(cls, settings: ModelSettings, checkpoint: Checkpoint, texts: int) -> dict[str, Any]:
        if settings.pairs and texts == 1:
            raise InputError("pairs: the data has one text column. Give --text twice, or leave this out.")
        if settings.pairs == "apart" and settings.windows:
            raise InputError("windows works only with pairs = together.")
        apart = cls.suits_embeddings and checkpoint.embeds_texts and not settings.windows
        default = {"pairs": "apart" if apart else "together"} if texts == 2 else {}
        return default | super().choose_options(settings, checkpoint, texts)

    @abc.abstractmethod
    def targets(self, labels: Sequence[str]) -> np.ndarray:
        """The stored labels as the numbers that `losses` takes."""

    @abc.abstractmethod
    def decode(self, outputs: tf.Tensor, validation: Mapping[str, Any]) -> Results:
        """The signature's outputs."""

    def predictions(self, outputs: np.ndarray, validation: Metrics) -> Predictions:
        """What the export would make of these outputs."""
        return decoded(self.decode(tf.constant(outputs, tf.float32), validation))

    @abc.abstractmethod
    def label_likelihoods(self, outputs: np.ndarray, targets: np.ndarray) -> Likelihoods:
        """Returns what `label_noise` needs to tell wrong labels from hard rows."""

    def disputes(self, predictions: Predictions, rows: Rows, validation: Metrics) -> np.ndarray:
        """Whether each answer differs from its label by enough to doubt the label."""
        return self.row_scores(predictions, rows) < self.pass_mark

    def examples(self, layout: Layout, parts: Sequence[Pieces], labels: Sequence[str]) -> Split:
        """Each window of a long text is trained on the whole text's label."""
        sequences = self._sequences(layout, parts)
        example_index = sequences.example_index.numpy()
        return Split(
            TokenRows.of(sequences),
            self.targets(labels)[example_index],
            example_index if self.reads_whole_texts else None,
        )

    def features(self, pooling: str, batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor:
        if not self.reads_pairs_apart:
            return pool(pooling, batch, encode_tokens)
        first, second = pool_apart(pooling, batch, encode_tokens)
        cosine = tf.reduce_sum(first * second, 1, keepdims=True)
        # The cosine varies far more than the other features, so a penalty on the weights spares it.
        return tf.concat([cosine, tf.abs(first - second), first, second], 1) * math.sqrt(first.shape[1])

    def new_head(self, size: Architecture, data: Split, settings: TrainingSettings) -> dict[str, np.ndarray]:
        width = 3 * size.width + 1 if self.reads_pairs_apart else size.width
        return new_head(width, settings.hidden_layers, self.width, settings.seed)

    def serve(self, model: ServingGraph, texts: Texts) -> Results:
        def chunk(own: Texts) -> Results:
            sequences = self._sequences(model.layout, model.pieces(own))
            if self.reads_whole_texts:
                outputs = tf.math.segment_mean(model.window_outputs(sequences), sequences.example_index)
            else:
                outputs = model.outputs(sequences)
            return {"outputs": tf.ensure_shape(outputs, [None, self.width])}

        return self.decode(model.in_chunks(chunk, texts)["outputs"], model.validation)

    def transformers_config(self, validation: Metrics) -> dict[str, Any]:
        if self.reads_pairs_apart or self.reads_whole_texts:
            raise InputError(
                "This model reads pairs apart or texts in windows, which only its SavedModel can do. Train "
                "it with pairs = together and without windows to export it."
            )
        thresholds = {
            key: value for key, value in validation.items() if key in ("thresholds", "abstain_below")
        }
        return numbered(self.labels or ["value"]) | {"problem_type": self.problem_type} | thresholds

    def _sequences(self, layout: Layout, parts: Sequence[Pieces]) -> Sequences:
        if self.reads_pairs_apart:
            return layout.apart(parts)
        return layout.windows(parts) if self.reads_whole_texts else layout.cut(parts)
