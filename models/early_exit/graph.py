"""The SavedModel's graph for a model that has early exits."""

import functools

import tensorflow as tf

from models.early_exit.cascade import logits_with_exits
from models.early_exit.tensorflow_stage import TensorFlowStage
from models.encoders.pooling import EncodeTokens
from models.tasks.base import ServingHead
from models.tasks.serving_graph import ServingGraph
from preprocessing.batching.packing import PackedBatch, pack_in_graph
from preprocessing.tokenization.sequences import Sequences
from registry.records import EarlyExit


class EarlyExitGraph(ServingGraph):
    def __init__(self, full: ServingGraph, head: ServingHead, early_exit: EarlyExit) -> None:
        """Shares the tokenizer and the weights of `full`."""
        vars(self).update(vars(full))
        self._head, self._early_exit = head, early_exit

    def outputs(self, sequences: Sequences) -> tf.Tensor:
        backbone, scale = self._backbone, self._head.output_scaling(self.validation)[0]

        def final_logits(batch: PackedBatch, encode_tokens: EncodeTokens) -> tf.Tensor:
            return backbone.outputs(self._weights, backbone.head_inputs(batch, encode_tokens)) * scale

        batch = pack_in_graph(sequences.token_ids, sequences.segment_ids)
        stage = TensorFlowStage(backbone.architecture, self._weights, batch, final_logits, self._dtype)
        confidence = functools.partial(self._head.exit_confidence, validation=self.validation)
        # The task's decoding applies the calibration again.
        return logits_with_exits(stage, self._early_exit, self._head.objective.scope, confidence) / scale
