"""A model's variables and its training step, under any distribution strategy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from common.progress import progress
from models.encoders.blocks import Dropout
from models.hardware import Hardware, from_chief
from models.settings import TrainingSettings
from models.split import Split
from models.tasks.base import Task
from models.tasks.head import is_head, is_trainable
from models.training.backbones import Backbone
from models.training.optimizer import AdamW, assign_on_replica
from preprocessing.batching.packing import padded

# AutoGraph would only slow tracing down: no Python control flow here depends on a tensor.
_function = functools.partial(tf.function, autograph=False)
# Each batch casts and rearranges every kernel, which this many tokens repay.
_ENCODING_TOKENS = 1536
# The weight of the share of a teacher's variance that its student misses, beside the task's own loss.
_IMITATION = 10.0
# Validation holds the features of this many rows, and the outputs of this many units, at a time.
_BLOCK_ROWS, _BLOCK_UNITS = 1024, 1024

# A batch, cut into parts that fit in memory. Each part has the step's arguments for each replica.
type MicroBatches = list[list[list[Any]]]


class Learner:
    def __init__(
        self,
        backbone: Backbone,
        task: Task,
        weights: Mapping[str, np.ndarray],
        hardware: Hardware,
        settings: TrainingSettings,
    ) -> None:
        self.backbone, self.task, self._hardware, self._settings = backbone, task, hardware, settings
        self._strategy = hardware.strategy
        self._replicas = self._strategy.num_replicas_in_sync
        self._static_rows = math.ceil(settings.batch_size / self._replicas) if hardware.xla else None
        with self._strategy.scope():
            self._variables = {name: tf.Variable(value) for name, value in weights.items()}
        self._learnt = {
            name: variable
            for name, variable in self._variables.items()
            if is_trainable(name) and backbone.rate_factor(name)
        }
        self._activation_budget = hardware.activation_budget(sum(value.size for value in weights.values()))

        self._programs: dict[Callable[..., Any], Any] = {}
        self._features = self._on_each_replica(self._compiled(self._replica_features), [backbone.signature()])
        self._imitation: float | None = None
        self._step_functions: dict[Callable[..., Any], Any] = {}

    def weights(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self._variables.items()}

    def head(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self._variables.items() if is_head(name)}

    def assign(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, value in weights.items():
            self._variables[name].assign(value)

    def variables(self) -> list[tf.Variable]:
        """Returns all that the next step depends on."""
        return [*self._variables.values(), *self.optimizer.state()]

    def state(self) -> list[np.ndarray]:
        return [variable.numpy() for variable in self.variables()]

    def restore(self, state: list[np.ndarray]) -> None:
        for variable, value in zip(self.variables(), state, strict=True):
            variable.assign(value)

    @functools.cached_property
    def optimizer(self) -> AdamW:
        """Made on first use, since a frozen encoder needs none."""
        with self._strategy.scope():
            return AdamW(
                self._learnt,
                rate_factors={name: self.backbone.rate_factor(name) for name in self._learnt},
                weight_decay=self._settings.weight_decay,
                clip_norm=self._settings.clip_norm,
                scale_loss=self._hardware.dtype == tf.float16,
                may_branch=not (self._hardware.xla or self._hardware.gpu_memory),
            )

    def step(self, split: Split, indices: np.ndarray, rate: float, number: int) -> tf.Tensor:
        return self.update(self.prepare(split, indices, rate, number))

    def prepare(self, split: Split, indices: np.ndarray, rate: float, number: int) -> MicroBatches:
        """Does the host's share of a step, which may run ahead. `number` seeds the dropout."""
        teacher_logits = (
            np.zeros((len(split.targets), 0), np.float32)
            if split.teacher_logits is None
            else split.teacher_logits
        )
        if self._imitation is None:
            self._imitation = _IMITATION / (float(teacher_logits.var(axis=0).sum()) or 1.0)
        totals = np.maximum(self._unit_weights(split, indices).sum(axis=0), 1e-30)
        needed = self.backbone.activation_bytes(
            self.backbone.lengths(split.rows, indices), self._hardware.xla
        )
        count = min(math.ceil(needed / self._activation_budget / self._replicas), len(indices))
        parts: MicroBatches = []
        for part, rows in enumerate(np.array_split(indices, count)):
            parts.append([])
            for replica, own in enumerate(np.array_split(rows, self._replicas)):
                batch = self.backbone.batch(split.rows, own, self._static_rows)
                units, size = self.backbone.units(split.rows, own), self.backbone.size(batch)
                # Filler weighs nothing, so uneven shards add up to the mean over the whole batch.
                shares = padded((self._unit_weights(split, own) / totals).astype(np.float32), size)
                seed = np.array(
                    [self._settings.seed, (number << 24) + part * self._replicas + replica], np.int64
                )
                given = padded(split.targets[units], size), padded(teacher_logits[units], size)
                parts[-1].append([batch, *given, shares, seed, np.array(rate, np.float32)])
        return tf.nest.map_structure(tf.constant, parts)

    def update(self, parts: MicroBatches) -> tf.Tensor:
        """Makes one update from a batch's mean loss. That loss is returned without waiting for the device."""
        if len(parts) == 1:
            return self.step_function(parts[0])(parts[0])
        for shards in parts[:-1]:
            self._traced(self._replica_accumulate, shards)(shards)
        return self._traced(self._replica_finish, parts[-1])(parts[-1])

    def step_function(self, shards: list[list[Any]]) -> Any:
        """Returns the tf.function that makes a whole step from a batch of one part, for inspection too."""
        return self._traced(self._replica_step, shards)

    def programs(self) -> tuple[Any, Any]:
        """Returns the two XLA functions of a step that has run: for the gradients, and for the update."""
        return self._programs[self._replica_gradients], self._programs[self.optimizer.apply]

    @functools.cached_property
    def _sums(self) -> tuple[tf.Variable, dict[str, tf.Variable]]:
        """The loss and the gradients of a batch's earlier parts, which each replica adds up on its own."""
        with self._strategy.scope():
            return tf.Variable(0.0), {
                name: tf.Variable(tf.zeros(one.shape)) for name, one in self._learnt.items()
            }

    def _traced(self, function: Callable[..., Any], shards: list[list[Any]]) -> Any:
        if function not in self._step_functions:
            # Variables must exist before tracing.
            _ = self.optimizer, function != self._replica_step and self._sums
            given = [tf.TensorSpec([None, *one.shape[1:]], one.dtype) for one in shards[0][1:4]]
            signature = [self.backbone.signature(), *given, tf.TensorSpec([2], tf.int64), tf.TensorSpec([])]
            self._step_functions[function] = self._on_each_replica(function, signature)
        return self._step_functions[function]

    def features(self, rows: Any, indices: np.ndarray, activity: str | None = None) -> np.ndarray:
        """Feature vectors without dropout. Rows of like length share a batch."""
        lengths = self.backbone.lengths(rows, indices)
        order = np.argsort(lengths, kind="stable")
        numbers = np.cumsum(lengths[order]) // (_ENCODING_TOKENS * self._replicas)
        if self._static_rows:
            numbers = np.arange(len(order)) // self._settings.batch_size
        vectors: dict[int, np.ndarray] = {}
        for chosen in np.split(order, np.flatnonzero(np.diff(numbers)) + 1):
            shards = np.array_split(chosen, self._replicas)
            batches = [self.backbone.batch(rows, indices[own], self._static_rows) for own in shards]
            results = self._features([[batch] for batch in batches]).numpy()
            ends = np.cumsum([self.backbone.size(batch) for batch in batches])
            for own, result in zip(shards, np.split(results, ends[:-1]), strict=True):
                edges = np.cumsum(self.backbone.unit_counts(rows, indices[own]), dtype=int)
                vectors.update(zip(own.tolist(), np.split(result, edges), strict=False))
            if activity:
                progress(activity, len(vectors), len(order))
        return np.concatenate([vectors[place] for place in range(len(indices))])

    def outputs(self, split: Split) -> np.ndarray:
        """Every unit's outputs, as the task condenses them."""
        weights = self.head() | (
            {"words": tf.constant(self._variables["words"].numpy())} if self.task.scores_every_word else {}
        )
        results = []
        for start in range(0, len(split.rows), _BLOCK_ROWS):
            indices = np.arange(start, min(start + _BLOCK_ROWS, len(split.rows)))
            features, targets = (
                self.features(split.rows, indices),
                split.targets[self.backbone.units(split.rows, indices)],
            )
            for first in range(0, len(features), _BLOCK_UNITS):
                block = slice(first, first + _BLOCK_UNITS)
                outputs = self.backbone.outputs(weights, tf.constant(features[block]))
                results.append(self.task.condense(outputs, targets[block]))
        return from_chief(self._strategy, lambda: np.concatenate(results))

    def _unit_weights(self, split: Split, indices: np.ndarray) -> np.ndarray:
        """Of each unit's own loss, and of its distance from its lesson."""
        weights = self.task.weights(split.targets[self.backbone.units(split.rows, indices)])
        labelled = indices < (split.labelled_rows or len(split.rows))
        weights = weights * np.repeat(labelled, self.backbone.unit_counts(split.rows, indices))
        return np.column_stack([weights, np.ones(len(weights))])

    def _on_each_replica(self, function: Callable[..., Any], signature: list[Any]) -> Any:
        """Wraps `function` to take a list of arguments for each replica.

        The replicas' vectors are joined. A scalar must be the same on all of them.
        """

        def run(shards: list[Any]) -> Any:
            arguments = self._strategy.experimental_distribute_values_from_function(
                lambda context: shards[context.replica_id_in_sync_group]
            )
            results = self._strategy.run(function, arguments)
            first = self._strategy.experimental_local_results(results)[0]
            return self._strategy.gather(results, axis=0) if first.shape.rank != 0 else first

        return _function(run, input_signature=[[signature] * self._replicas])

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self._hardware.xla:
            return function
        compiled = self._programs.setdefault(function, _function(function, jit_compile=True))
        # Given a tf.function itself, MirroredStrategy would wrap the whole `run` in XLA.
        return lambda *arguments: compiled(*arguments)

    def _replica_features(self, batch: Any) -> tf.Tensor:
        return self.backbone.features(self._variables, batch, None, self._hardware.dtype)

    def _replica_gradients(
        self, batch: Any, targets: tf.Tensor, teacher_logits: tf.Tensor, shares: tf.Tensor, seed: tf.Tensor
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        dropout = Dropout(seed)
        with tf.GradientTape() as tape:
            features = self.backbone.features(self._variables, batch, dropout, self._hardware.dtype)
            outputs = self.backbone.outputs(self._variables, features, dropout)
            loss = tf.reduce_sum(self.task.losses(outputs, targets) * shares[:, 0])
            if teacher_logits.shape[1]:
                loss += self._imitation * tf.reduce_sum(tf.square(outputs - teacher_logits) * shares[:, 1:])
            scaled = loss * self.optimizer.loss_scale
        gradients = tape.gradient(scaled, self._learnt)
        return loss, {name: tf.convert_to_tensor(gradient) for name, gradient in gradients.items()}

    def _replica_step(self, *arguments: Any) -> tf.Tensor:
        *inputs, rate = arguments
        return self._reduce_and_apply(self._compiled(self._replica_gradients)(*inputs), rate)

    def _replica_accumulate(self, *arguments: Any) -> tf.Tensor:
        sums = self._with_earlier_parts(*arguments[:-1])
        tf.nest.map_structure(assign_on_replica, self._sums, sums)
        return tf.zeros([])

    def _replica_finish(self, *arguments: Any) -> tf.Tensor:
        sums = self._with_earlier_parts(*arguments[:-1])
        tf.nest.map_structure(lambda one: assign_on_replica(one, tf.zeros(one.shape)), self._sums)
        return self._reduce_and_apply(sums, arguments[-1])

    def _with_earlier_parts(self, *inputs: Any) -> Any:
        return tf.nest.map_structure(tf.add, self._compiled(self._replica_gradients)(*inputs), self._sums)

    def _reduce_and_apply(self, sums: Any, rate: tf.Tensor) -> tf.Tensor:
        # A compiled function's result has no device, and across machines `all_reduce` needs one.
        sums = tf.nest.map_structure(tf.identity, sums)
        loss, gradients = tf.distribute.get_replica_context().all_reduce("SUM", sums)
        self._compiled(self.optimizer.apply)(gradients, rate)
        return loss
