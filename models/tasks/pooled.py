"""The base classes of the tasks that make one prediction for each text or pair of texts."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from common.errors import InputError
from models.encoders.architecture import Architecture
from models.encoders.checkpoint import Checkpoint
from models.encoders.pooling import EncodeTokens, pool, pool_pair_separately
from models.inference.decoders import NumPyOps, Predictions
from models.settings import ModelSettings, TrainingSettings
from models.split import Split
from models.tasks import base
from models.tasks.base import Metrics, Options, label_id_maps
from models.tasks.head import HeadWeights, new_head
from models.tasks.serving_graph import Results, ServingGraph, TensorOps, Texts
from preprocessing.batching.packing import PackedBatch, TokenRows
from preprocessing.tokenization.sequences import Layout, Sequences, TokenizedTexts


class PooledObjective(base.Objective):
    def __init__(self, label_counts: Mapping[str, int], options: Mapping[str, Any], scope: str) -> None:
        super().__init__(label_counts, options, scope)
        self.uses_windows = options.get("windows", False)
        self.is_cross_encoder = options.get("pairs") == "together"
        self.is_bi_encoder = options.get("pairs") == "apart"

    def sequences(self, layout: Layout, columns: Sequence[TokenizedTexts]) -> Sequences:
        if self.is_bi_encoder:
            return layout.separate_pair(columns)
        return layout.windows(columns) if self.uses_windows else layout.truncate(columns)

    def examples(self, layout: Layout, columns: Sequence[TokenizedTexts], labels: Sequence[str]) -> Split:
        """Returns the sequences and targets. Each window of a long text gets the whole text's label."""
        sequences = self.sequences(layout, columns)
        example_index = sequences.example_index.numpy()
        targets = self.targets(labels)[example_index]
        return Split(TokenRows.of(sequences), targets, example_index if self.uses_windows else None)

    def features(self, pooling: str, batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor:
        if not self.is_bi_encoder:
            return pool(pooling, batch, encode_tokens)
        first, second = pool_pair_separately(pooling, batch, encode_tokens)
        cosine = tf.reduce_sum(first * second, 1, keepdims=True)
        # The cosine varies far more than the other features, so the L2 penalty hardly restrains it.
        return tf.concat([cosine, tf.abs(first - second), first, second], 1) * math.sqrt(first.shape[1])

    def new_head(self, architecture: Architecture, train: Split, settings: TrainingSettings) -> HeadWeights:
        width = 3 * architecture.width + 1 if self.is_bi_encoder else architecture.width
        return new_head(width, settings.hidden_layers, self.width, settings.seed, self.scope)


class PooledHead(base.ServingHead):
    objective: PooledObjective
    transformers_class = "ForSequenceClassification"
    problem_type: str  # as in a transformers config

    def serve(self, graph: ServingGraph, texts: Texts) -> Results:
        def serve_chunk(chunk: Texts) -> Results:
            sequences = self.objective.sequences(graph.layout, graph.tokenize(chunk))
            if self.objective.uses_windows:
                outputs = tf.math.segment_mean(graph.window_outputs(sequences), sequences.example_index)
            else:
                outputs = graph.outputs(sequences)
            return {"outputs": tf.ensure_shape(outputs, [None, self.objective.width])}

        return self.decode(TensorOps(), graph.in_chunks(serve_chunk, texts)["outputs"], graph.validation)

    def predictions(self, outputs: np.ndarray, validation: Metrics) -> Predictions:
        return self.decode(NumPyOps(), outputs.astype(np.float32), validation)

    def output_labels(self) -> Sequence[str]:
        return self.labels

    def transformers_config(self, validation: Metrics) -> dict[str, Any]:
        if self.objective.is_bi_encoder or self.objective.uses_windows:
            raise InputError(
                "This model was trained with pairs = apart or windows = true, which only its SavedModel "
                "supports. To export it, train it with pairs = together and without windows."
            )
        thresholds = {key: validation[key] for key in validation if key in ("thresholds", "abstain_below")}
        return label_id_maps(self.labels or ["value"]) | {"problem_type": self.problem_type} | thresholds


class PooledTask(base.Task):
    supported_settings: tuple[str, ...] = ("hidden_layers", "windows", "pairs")
    finds_suspect_labels = has_tfidf_baseline = True
    # Whether `pairs` defaults to apart when the encoder was trained to embed texts.
    prefers_bi_encoder = False

    @classmethod
    def choose_options(cls, settings: ModelSettings, checkpoint: Checkpoint, text_columns: int) -> Options:
        if settings.pairs and text_columns == 1:
            raise InputError("pairs: the data has only one text column. Give --text twice, or remove pairs.")
        if settings.pairs == "apart" and settings.windows:
            raise InputError("windows works only with pairs = together.")
        apart = cls.prefers_bi_encoder and checkpoint.embeds_texts and not settings.windows
        default = {"pairs": "apart" if apart else "together"} if text_columns == 2 else {}
        return default | super().choose_options(settings, checkpoint, text_columns)
