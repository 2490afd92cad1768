"""Embedding: a bi-encoder, trained with in-batch negatives to place each text near its partner."""

import collections
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from common.errors import InputError
from models.encoders.architecture import Architecture
from models.encoders.blocks import Dropout, Weights
from models.encoders.checkpoint import Checkpoint
from models.encoders.forward import TensorFlowLayers
from models.encoders.operations import Layers
from models.encoders.pooling import EncodeTokens, pool, split_pair
from models.encoders.sentence_modules import (
    MODULES_FILE,
    PROJECTION_HEAD,
    projection_module,
    projection_specs,
    stored_projections,
)
from models.inference.decoders import EmbeddingDecoder, Predictions
from models.metric_specs import METRIC_SPECS
from models.settings import ModelSettings, TrainingSettings
from models.split import Split
from models.tasks import base
from models.tasks.base import Metrics, Options, SignatureCaller
from models.tasks.head import HeadWeights
from models.tasks.serving_graph import Results, ServingGraph, Texts
from preprocessing.batching.packing import PackedBatch, TokenRows
from preprocessing.features import TEXT_COLUMNS
from preprocessing.hashing import normalise
from preprocessing.labels.base import Rows
from preprocessing.labels.by_task import label_reader_for
from preprocessing.tokenization.sequences import Layout, TokenizedTexts
from preprocessing.tokenization.subwords import SubwordOptions

_SIMILARITY_SCALE = 20.0  # turns cosine similarities into logits
# A text is ranked against the partners of at most this many rows, so that the time taken is linear.
_MAX_CANDIDATES = 2000


class EmbeddingObjective(base.Objective):
    """A target holds an id for each of a row's two texts, so a duplicate is never used as a negative."""

    is_bi_encoder = True
    validation_score, validation_format = "recall", "recall {recall:.1%}"

    def __init__(self, label_counts: Mapping[str, int], options: Mapping[str, Any], scope: str) -> None:
        super().__init__(label_counts, options, scope)
        self.subword_options = SubwordOptions(prompt=options.get("prompt", ""))
        self.projections = stored_projections(options)
        self.pretrained_head = PROJECTION_HEAD if self.projections else None

    def examples(self, layout: Layout, columns: Sequence[TokenizedTexts], labels: Sequence[str]) -> Split:
        sides = [np.split(side.ids.values.numpy(), side.ids.row_splits.numpy()[1:-1]) for side in columns]
        targets = np.column_stack([_distinct_ids([ids.tobytes() for ids in side]) for side in sides])
        return Split(TokenRows.of(layout.separate_pair(columns)), targets)

    def features(self, pooling: str, batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor:
        vectors = pool(pooling, split_pair(batch), encode_tokens)
        return tf.concat([vectors[::2], vectors[1::2]], 1)

    def embedding_width(self, architecture: Architecture) -> int:
        return self.projections[-1].outputs if self.projections else architecture.width

    def project[Tensor](self, ops: Layers[Tensor], pooled: Tensor) -> Tensor:
        for number, projection in enumerate(self.projections):
            pooled = ops.activation(
                projection.activation, ops.dense(projection_module(number, self.scope), pooled)
            )
        return pooled

    def new_head(self, architecture: Architecture, train: Split, settings: TrainingSettings) -> HeadWeights:
        """Returns placeholders for the dense layers, whose weights always come from the encoder."""
        return {
            name: np.zeros(shape, np.float32)
            for number, projection in enumerate(self.projections)
            for name, _, shape in projection_specs(number, projection, self.scope)
        }

    def outputs(
        self, architecture: Architecture, weights: Weights, features: tf.Tensor, dropout: Dropout | None
    ) -> tf.Tensor:
        ops = TensorFlowLayers(architecture, weights)
        return tf.concat(
            [tf.math.l2_normalize(self.project(ops, side), 1) for side in tf.split(features, 2, 1)], 1
        )

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        texts, partners = tf.split(outputs, 2, 1)
        logits, rows = _SIMILARITY_SCALE * tf.matmul(texts, partners, transpose_b=True), tf.shape(outputs)[0]
        # Another row's partner is a negative unless that row shares a text with this one or is padding.
        negative = tf.reduce_all(tf.not_equal(targets[:, None], targets[None]), 2) & (targets[None, :, 0] > 0)
        logits = tf.where(negative | tf.eye(rows, dtype=tf.bool), logits, -1e9)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(rows), logits)

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        losses = [self.losses(outputs[block], targets[block]) for block in _blocks(len(targets))]
        texts, partners = np.split(outputs, 2, 1)
        ranks = _ranks(texts, partners, targets)
        return {"loss": float(np.concatenate(losses).mean()), "recall": float(np.mean(ranks == 1))}


class EmbeddingHead(EmbeddingDecoder, base.ServingHead):
    def inputs(self, text_columns: int) -> Sequence[str]:
        return TEXT_COLUMNS[:1]

    def serve(self, graph: ServingGraph, texts: Texts) -> Results:
        return graph.embed(texts)

    def transformers_config(self, validation: Metrics) -> dict[str, Any]:
        prompt = self.objective.subword_options.prompt
        return super().transformers_config(validation) | ({"prompt": prompt} if prompt else {})


class EmbeddingMetrics(base.TaskMetrics):
    specs = METRIC_SPECS["embedding"]
    primary_metric = "recall"
    trivial_model = "always choosing the most common partner"

    def predict(self, call_signature: SignatureCaller, rows: Rows) -> Predictions:
        texts, partners = (call_signature({"text": rows[name]}, "serving_default") for name in TEXT_COLUMNS)
        text_ids = np.column_stack([_distinct_ids(list(map(normalise, rows[name]))) for name in TEXT_COLUMNS])
        return {"rank": _ranks(texts["embedding"], partners["embedding"], text_ids)}

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return np.array(predictions["rank"] == 1, float)

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        partners = list(map(normalise, rows["text_pair"]))
        [(most_common, _)] = collections.Counter(partners).most_common(1)
        return np.array([partner == most_common for partner in partners], float)

    def difficulty(self, row_count: int) -> float:
        """Returns the number of candidates that each text is ranked against."""
        return len(_blocks(row_count)[0])

    def compute(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
        ranks = predictions["rank"]
        return {
            "recall": float(np.mean(ranks == 1)),
            "recall_at_10": float(np.mean(ranks <= 10)),
            "mrr": float(np.mean(1 / ranks)),
        }

    def format_prediction(self, predictions: Predictions, rows: Rows) -> list[str]:
        return [f"rank {rank}" for rank in predictions["rank"]]

    def format_label(self, rows: Rows) -> list[str]:
        return ["rank 1"] * len(rows["text"])

    def confidence(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return predictions["rank"].astype(float)

    def report_charts(self, predictions: Predictions, rows: Rows) -> dict[str, Any]:
        return {"ranks": [[rank, float(np.mean(predictions["rank"] <= rank))] for rank in range(1, 21)]}


class Embedding(base.Task):
    label_reader = label_reader_for("embedding")
    parts = EmbeddingObjective, EmbeddingHead, EmbeddingMetrics

    @classmethod
    def choose_options(cls, settings: ModelSettings, checkpoint: Checkpoint, text_columns: int) -> Options:
        modules = checkpoint.sentence_modules
        if modules.unsupported:
            raise InputError(
                f"The vectors of the encoder {checkpoint.name} cannot be reproduced: {modules.unsupported}. "
                f"To train new vectors from its layers, give a copy of its folder without {MODULES_FILE}."
            )
        stated = {"prompt": modules.prompt, "projections": list(map(list, modules.projections))}
        options = {name: value for name, value in stated.items() if value}
        return options | super().choose_options(settings, checkpoint, text_columns)


def _distinct_ids(values: Sequence[str | bytes]) -> np.ndarray:
    """Returns an id for each value, the same for equal values. Ids start at 1, since 0 marks padding."""
    ids: dict[str | bytes, int] = {}
    return np.array([ids.setdefault(value, len(ids) + 1) for value in values], np.int32)


def _blocks(row_count: int) -> list[np.ndarray]:
    """Returns groups of rows to rank together. Each takes every nth row, as sorted neighbours are similar."""
    count = math.ceil(row_count / _MAX_CANDIDATES)
    return [np.arange(start, row_count, count) for start in range(count)]


def _ranks(texts: np.ndarray, partners: np.ndarray, text_ids: np.ndarray) -> np.ndarray:
    """Returns each partner's rank, from 1, among other texts' distinct partners. Ties count against it."""
    ranks = np.zeros(len(texts), int)
    for block in _blocks(len(texts)):
        _, text = np.unique(text_ids[block, 0], return_inverse=True)
        _, first_rows, partner = np.unique(text_ids[block, 1], return_index=True, return_inverse=True)
        is_partner = np.zeros((text.max() + 1, len(first_rows)), bool)
        is_partner[text, partner] = True
        scores = texts[block] @ partners[block[first_rows]].T
        partner_scores = scores[np.arange(len(block)), partner]
        ranks[block] = 1 + ((scores >= partner_scores[:, None]) & ~is_partner[text]).sum(1)
    return ranks
