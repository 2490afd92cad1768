"""A model's variables and its training step, under any distribution strategy."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from models.bodies import Body
from models.hardware import Hardware, from_chief
from models.head import head_outputs, is_head, is_learnt
from models.layers import Dropout
from models.optimizer import AdamW
from models.settings import TrainingSettings
from models.tasks.base import Task
from preprocessing.packing import filled
from preprocessing.progress import progress

# AutoGraph would only slow tracing down: no Python control flow here depends on a tensor.
_function = functools.partial(tf.function, autograph=False)
_ENCODING_ROWS = 32


class Split(NamedTuple):
    rows: Any  # what the body takes
    targets: np.ndarray


class Learner:
    def __init__(
        self,
        body: Body,
        task: Task,
        weights: Mapping[str, np.ndarray],
        hardware: Hardware,
        settings: TrainingSettings,
    ) -> None:
        self.body, self.task, self._hardware, self._settings = body, task, hardware, settings
        self._strategy = hardware.strategy
        self._replicas = self._strategy.num_replicas_in_sync
        self._static_rows = math.ceil(settings.batch_size / self._replicas) if hardware.xla else None
        with self._strategy.scope():
            self._variables = {name: tf.Variable(value) for name, value in weights.items()}
        self._learnt = {name: variable for name, variable in self._variables.items() if is_learnt(name)}

        self._features = self._on_each_replica(self._replica_features, [body.signature()], gather=True)
        vector = functools.partial(tf.TensorSpec, [None])
        targets = tf.TensorSpec.from_tensor(tf.constant(task.targets([])))
        targets = tf.TensorSpec([None, *targets.shape[1:]], targets.dtype)
        self._gradients = self._on_each_replica(
            self._replica_gradients,
            [body.signature(), targets, vector(tf.float32), tf.TensorSpec([2], tf.int64)],
        )
        self._add = _function(lambda *terms: self._strategy.run(_add_structures, terms))
        self._apply = _function(self._combine_and_apply)

    def weights(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self._variables.items()}

    def head(self) -> dict[str, np.ndarray]:
        return {name: variable.numpy() for name, variable in self._variables.items() if is_head(name)}

    def assign(self, weights: Mapping[str, np.ndarray]) -> None:
        for name, value in weights.items():
            self._variables[name].assign(value)

    def state(self) -> list[np.ndarray]:
        """All that the next step depends on."""
        return [variable.numpy() for variable in (*self._variables.values(), *self.optimizer.state())]

    def restore(self, state: list[np.ndarray]) -> None:
        for variable, value in zip((*self._variables.values(), *self.optimizer.state()), state, strict=True):
            variable.assign(value)

    @functools.cached_property
    def optimizer(self) -> AdamW:
        """Made on first use, since a frozen encoder needs none."""
        with self._strategy.scope():
            return AdamW(
                self._learnt,
                rate_factors={name: self.body.rate_factor(name) for name in self._learnt},
                weight_decay=self._settings.weight_decay,
                clip_norm=self._settings.clip_norm,
                scale_loss=self._hardware.dtype == tf.float16,
            )

    def step(self, split: Split, indices: np.ndarray, rate: float, number: int) -> float:
        """One update from the mean loss of the given rows, which it returns. `number` seeds the dropout."""
        self.optimizer  # noqa: B018 - its variables must exist before tracing
        parts = self.body.parts(self.body.lengths(split.rows, indices))
        parts = min(math.ceil(parts / self._replicas), len(indices))
        total = None
        for part, rows in enumerate(np.array_split(indices, parts)):
            shards = []
            for replica, own in enumerate(np.array_split(rows, self._replicas)):
                size = self._static_rows or max(len(own), 1)
                # Filler rows weigh nothing, so uneven shards add up to the mean over the whole batch.
                shares = filled(np.full(len(own), 1 / len(indices), np.float32), size)
                seed = np.array(
                    [self._settings.seed, (number << 24) + part * self._replicas + replica], np.int64
                )
                batch = self.body.batch(split.rows, own, self._static_rows)
                shards.append([batch, filled(split.targets[own], size), shares, seed])
            result = self._gradients(shards)
            total = result if total is None else self._add(total, result)
        return float(self._apply(total, np.array(rate, np.float32)))

    def features(self, rows: Any, indices: np.ndarray, activity: str | None = None) -> np.ndarray:
        """Feature vectors without dropout. Rows of like length share a batch."""
        order = np.argsort(self.body.lengths(rows, indices), kind="stable")
        size = self._settings.batch_size if self._static_rows else _ENCODING_ROWS * self._replicas
        vectors = []
        for start in range(0, len(order), size):
            shards = np.array_split(indices[order[start : start + size]], self._replicas)
            results = self._features([[self.body.batch(rows, own, self._static_rows)] for own in shards])
            ends = np.cumsum([self._static_rows or max(len(own), 1) for own in shards])
            for own, result in zip(shards, np.split(results.numpy(), ends[:-1]), strict=True):
                vectors.append(result[: len(own)])
            if activity:
                progress(activity, min(start + size, len(order)), len(order))
        return np.concatenate(vectors)[np.argsort(order)]

    def outputs(self, rows: Any) -> np.ndarray:
        features = self.features(rows, np.arange(len(rows)))
        return from_chief(self._strategy, lambda: head_outputs(self.head(), tf.constant(features)).numpy())

    def _on_each_replica(
        self, function: Callable[..., Any], signature: list[Any], gather: bool = False
    ) -> Callable[[list[Any]], Any]:
        """Wraps `function` to take a list of arguments for each replica. `gather` joins their results."""
        compiled = self._compiled(function)

        def run(shards: list[Any]) -> Any:
            arguments = self._strategy.experimental_distribute_values_from_function(
                lambda context: shards[context.replica_id_in_sync_group]
            )
            results = self._strategy.run(compiled, arguments)
            return self._strategy.gather(results, axis=0) if gather else results

        return _function(run, input_signature=[[signature] * self._replicas])

    def _compiled(self, function: Callable[..., Any]) -> Callable[..., Any]:
        if not self._hardware.xla:
            return function
        compiled = _function(function, jit_compile=True)
        # Given a tf.function itself, MirroredStrategy would wrap the whole `run` in XLA.
        return lambda *arguments: compiled(*arguments)

    def _replica_features(self, batch: Any) -> tf.Tensor:
        return self.body.features(self._variables, batch, None, self._hardware.dtype)

    def _replica_gradients(
        self, batch: Any, targets: tf.Tensor, shares: tf.Tensor, seed: tf.Tensor
    ) -> tuple[tf.Tensor, dict[str, tf.Tensor]]:
        dropout = Dropout(seed)
        with tf.GradientTape() as tape:
            features = self.body.features(self._variables, batch, dropout, self._hardware.dtype)
            outputs = head_outputs(self._variables, features, dropout)
            loss = tf.reduce_sum(self.task.losses(outputs, targets) * shares)
            scaled = loss * self.optimizer.loss_scale
        gradients = tape.gradient(scaled, self._learnt)
        return loss, {name: tf.convert_to_tensor(gradient) for name, gradient in gradients.items()}

    def _combine_and_apply(self, result: Any, rate: tf.Tensor) -> tf.Tensor:
        apply = self._compiled(self.optimizer.apply)

        def on_replica(own: Any) -> tf.Tensor:
            # A function's argument has no device, and across machines `all_reduce` needs one.
            own = tf.nest.map_structure(tf.identity, own)
            loss, gradients = tf.distribute.get_replica_context().all_reduce("SUM", own)
            apply(gradients, rate)
            return loss

        return self._strategy.experimental_local_results(self._strategy.run(on_replica, (result,)))[0]


def _add_structures(first: Any, second: Any) -> Any:
    return tf.nest.map_structure(tf.add, first, second)
