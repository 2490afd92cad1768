"""Unit vectors under which a text lies near its partner: a dual encoder, with in-batch negatives."""

from __future__ import annotations

import collections
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from models.encoders.blocks import Dropout, Weights
from models.encoders.families import Architecture
from models.encoders.pooling import EncodeTokens, pool_apart
from models.settings import TrainingSettings
from models.split import Split
from models.tasks.base import Metrics, Predictions, Rows, SignatureCaller, Task, rounded
from models.tasks.serving_graph import Results, ServingGraph, Texts
from preprocessing.batching.packing import PackedBatch, TokenRows
from preprocessing.features import TEXTS
from preprocessing.hashing import normalise
from preprocessing.labels.by_task import label_reader_for
from preprocessing.tokenization.sequences import Layout, Pieces

_SHARPNESS = 20.0
# A text is ranked against the partners of at most this many rows, so that time stays in line with the rows.
_MOST_CANDIDATES = 2000


class Embedding(Task):
    """A target numbers a row's two texts from 1, so that a repeat is never taken for a negative."""

    label_reader = label_reader_for("embedding")
    primary_metric = "recall"
    trivial_model = "always choosing the commonest partner"
    reads_pairs_apart = True

    def inputs(self, texts: int) -> Sequence[str]:
        return TEXTS[:1]

    def examples(self, layout: Layout, parts: Sequence[Pieces], labels: Sequence[str]) -> Split:
        columns = [np.split(part.ids.values.numpy(), part.ids.row_splits.numpy()[1:-1]) for part in parts]
        targets = np.column_stack([_numbered([ids.tobytes() for ids in column]) for column in columns])
        return Split(TokenRows.of(layout.apart(parts)), targets)

    def features(self, pooling: str, batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor:
        return tf.concat(pool_apart(pooling, batch, encode_tokens), 1)

    def new_head(self, size: Architecture, data: Split, settings: TrainingSettings) -> dict[str, np.ndarray]:
        return {}

    def outputs(
        self, size: Architecture, weights: Weights, features: tf.Tensor, dropout: Dropout | None
    ) -> tf.Tensor:
        return features

    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        first, second = tf.split(outputs, 2, 1)
        scores, rows = _SHARPNESS * tf.matmul(first, second, transpose_b=True), tf.shape(outputs)[0]
        negative = tf.reduce_all(tf.not_equal(targets[:, None], targets[None]), 2) & (targets[None, :, 0] > 0)
        scores = tf.where(negative | tf.eye(rows, dtype=tf.bool), scores, -1e9)
        return tf.nn.sparse_softmax_cross_entropy_with_logits(tf.range(rows), scores)

    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Metrics:
        losses = [self.losses(outputs[block], targets[block]) for block in _blocks(len(targets))]
        texts, partners = np.split(outputs, 2, 1)
        ranks = _ranks(texts, partners, targets)
        return {"loss": float(np.concatenate(losses).mean()), "recall": float(np.mean(ranks == 1))}

    def serve(self, model: ServingGraph, texts: Texts) -> Results:
        return model.embed(texts)

    def answers(self, predictions: Predictions) -> list[dict[str, Any]]:
        return [{"embedding": vector} for vector in rounded(predictions["embedding"])]

    def predict(self, ask: SignatureCaller, rows: Rows) -> Predictions:
        vectors = (ask({"text": rows[name]}, "serving_default")["embedding"] for name in TEXTS)
        numbers = np.column_stack([_numbered(list(map(normalise, rows[name]))) for name in TEXTS])
        return {"rank": _ranks(next(vectors), next(vectors), numbers)}

    def row_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        return (predictions["rank"] == 1).astype(float)

    def trivial_scores(self, predictions: Predictions, rows: Rows) -> np.ndarray:
        partners = list(map(normalise, rows["text_pair"]))
        return (np.array(partners, object) == collections.Counter(partners).most_common(1)[0][0]).astype(
            float
        )

    def difficulty(self, rows: int) -> float:
        return len(_blocks(rows)[0])

    def metric_names(self) -> list[str]:
        return ["recall", "recall_at_10", "mrr"]

    def metrics(self, predictions: Predictions, rows: Rows) -> dict[str, float]:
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


def _numbered(values: Sequence[Any]) -> np.ndarray:
    numbers: dict[Any, int] = {}
    return np.array([numbers.setdefault(value, len(numbers) + 1) for value in values], np.int32)


def _blocks(rows: int) -> list[np.ndarray]:
    """Every so-manyth row, since neighbours in a sorted file are alike."""
    count = math.ceil(rows / _MOST_CANDIDATES)
    return [np.arange(start, rows, count) for start in range(count)]


def _ranks(texts: np.ndarray, partners: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Each partner's place, from 1, among the different partners of other texts. A tie counts against it."""
    ranks = np.zeros(len(texts), int)
    for block in _blocks(len(texts)):
        _, text = np.unique(numbers[block, 0], return_inverse=True)
        _, firsts, partner = np.unique(numbers[block, 1], return_index=True, return_inverse=True)
        right = np.zeros((text.max() + 1, len(firsts)), bool)
        right[text, partner] = True
        scores = texts[block] @ partners[block[firsts]].T
        own = scores[np.arange(len(block)), partner]
        ranks[block] = 1 + ((scores >= own[:, None]) & ~right[text]).sum(1)
    return ranks
