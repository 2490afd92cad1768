"""`cascade.Stage` in TensorFlow, for the SavedModel and for fitting the exits."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

import tensorflow as tf

from models.encoders.architecture import Architecture
from models.encoders.blocks import Weights
from models.encoders.forward import CachedLayers, TensorFlowLayers, embeddings, encode
from models.encoders.pooling import EncodeTokens, pool
from models.tasks.serving_graph import TensorOps, any_device, on_cpu
from preprocessing.batching.packing import PackedBatch, pack_in_graph


class ExitOps(TensorFlowLayers, TensorOps):
    pass


@dataclass(frozen=True)
class TensorFlowStage:
    architecture: Architecture
    weights: Weights
    batch: PackedBatch
    # Returns the calibrated logits of the model's own head, given the batch and its encoder.
    head: Callable[[PackedBatch, EncodeTokens], tf.Tensor] | None = None
    dtype: tf.DType = tf.float32
    done: CachedLayers | None = None

    @property
    def ops(self) -> ExitOps:
        return ExitOps(self.architecture, self.weights)

    def after(self, layers: int) -> Self:
        with any_device():
            if not layers:
                return replace(self, done=embeddings(self.architecture, self.weights, self.batch))
            hidden = self._encoder(self.architecture.lowest_layers(layers))(self.batch)
        return replace(self, done=CachedLayers(layers, hidden))

    def mean(self) -> tf.Tensor:
        with any_device():
            return pool("mean", self.batch, lambda _: self._done.hidden)

    def final_logits(self) -> tf.Tensor:
        assert self.head
        with any_device():
            return self.head(self.batch, self._encoder(self.architecture))

    def where_below(
        self, confidence: tf.Tensor, threshold: float, logits: tf.Tensor, rest: Callable[[Self], tf.Tensor]
    ) -> tf.Tensor:
        # A confidence that is not a number must not exit.
        goes_on = ~(confidence >= threshold)
        rows = tf.where(goes_on)

        @on_cpu
        def continued() -> tf.Tensor:
            return tf.tensor_scatter_nd_update(logits, rows, rest(self._only(goes_on, rows)))

        is_needed = tf.size(rows) > 0
        with any_device():
            return tf.cond(is_needed, continued, lambda: logits)

    def _only(self, is_kept: tf.Tensor, rows: tf.Tensor) -> Self:
        batch, tokens = self.batch, tf.where(tf.gather(is_kept, self.batch.rows))[:, 0]
        lengths = tf.concat([batch.starts[1:], tf.shape(batch.rows)], 0) - batch.starts
        token_ids = tf.RaggedTensor.from_row_lengths(
            tf.gather(batch.token_ids, tokens), tf.gather_nd(lengths, rows), validate=False
        )
        batch = pack_in_graph(token_ids, tf.gather(batch.segment_ids, tokens))
        with any_device():
            return replace(
                self, batch=batch, done=self._done._replace(hidden=tf.gather(self._done[1], tokens))
            )

    @property
    def _done(self) -> CachedLayers:
        assert self.done
        return self.done

    def _encoder(self, architecture: Architecture) -> EncodeTokens:
        return functools.partial(
            encode, architecture, self.weights, cached_layers=self.done, dtype=self.dtype
        )
