"""The layers between the encoder's vectors and a task's outputs, and the fit of a linear head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import scipy.optimize
import tensorflow as tf
import threadpoolctl

from models.encoders.blocks import Dropout, Weights, dense, gelu
from models.split import Split

if TYPE_CHECKING:
    from models.tasks.base import Task

_HIDDEN_DROPOUT = 0.1
_FRESH_SPREAD = 0.02
# Tried in turn, each fit starting from the one before, until validation gets worse.
_PENALTIES = (1e-1, 1e-2, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6)
_ITERATIONS, _QUICK_ITERATIONS = 60, 30
# Features that barely vary are not magnified further, or the first steps of fine-tuning would swamp them.
_LEAST_SPREAD = 0.1


def head_outputs(weights: Weights, features: tf.Tensor, dropout: Dropout | None = None) -> tf.Tensor:
    hidden = (features - weights["head/centre"]) * weights["head/gain"]
    drop, layer = dropout or Dropout(None), 0
    while f"head/{layer}/kernel" in weights:
        hidden = drop(gelu(dense(weights, f"head/{layer}", hidden)), _HIDDEN_DROPOUT)
        layer += 1
    return dense(weights, "head/output", hidden)


def new_head(width: int, hidden_layers: Sequence[int], outputs: int, seed: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(seed)
    head = {"head/centre": np.zeros(width), "head/gain": np.ones(())}
    for layer, units in enumerate(hidden_layers):
        head[f"head/{layer}/kernel"] = random.normal(0, np.sqrt(1 / width), (width, units))
        head[f"head/{layer}/bias"] = np.zeros(units)
        width = units
    head["head/output/kernel"] = random.normal(0, _FRESH_SPREAD, (width, outputs))
    head["head/output/bias"] = np.zeros(outputs)
    return {name: value.astype(np.float32) for name, value in head.items()}


def standardization(features: np.ndarray) -> dict[str, np.ndarray]:
    """Gives the head inputs of mean 0 and variance 1, so that its settings suit any encoder."""
    centre = features.mean(axis=0)
    return {
        "head/centre": centre,
        "head/gain": np.array(1 / max((features - centre).std(), _LEAST_SPREAD), np.float32),
    }


def is_head(name: str) -> bool:
    return name.startswith("head/")


def is_trainable(name: str) -> bool:
    return name not in ("head/centre", "head/gain")


class LinearFit:
    """Solves for an output layer on features by L-BFGS, with an L2 penalty."""

    def __init__(self, task: Task, scaling: dict[str, np.ndarray]) -> None:
        self._task, self._scaling, self.width = task, scaling, task.width
        self._penalty = _PENALTIES[1]
        self._objective = tf.function(self._loss_and_gradient, autograph=False, reduce_retracing=True)

    def best(self, train: Split, validation: Split) -> dict[str, np.ndarray]:
        """With the penalty that validates best."""
        best_loss, best = np.inf, self._zeros()
        flat = best
        for penalty in _PENALTIES:
            flat = self._solve(train, flat, penalty, _ITERATIONS)
            outputs = self.outputs(self._head(flat), validation.rows)
            loss = self._task.validate(*validation.merged(outputs))["loss"]
            if loss >= best_loss:
                break
            best_loss, best, self._penalty = loss, flat, penalty
        return {name: np.asarray(value) for name, value in self._head(best).items()}

    def quick(self, train: Split) -> Weights:
        """From zero, so that it knows no other rows, and with the penalty that `best` found."""
        return self._head(self._solve(train, self._zeros(), self._penalty, _QUICK_ITERATIONS))

    def outputs(self, head: Weights, features: np.ndarray) -> np.ndarray:
        return head_outputs(head, features).numpy()

    def _zeros(self) -> np.ndarray:
        return np.zeros((len(self._scaling["head/centre"]) + 1) * self.width)

    def _head(self, flat: Any) -> dict[str, Any]:
        matrix = tf.reshape(tf.cast(flat, tf.float32), [-1, self.width])
        return {**self._scaling, "head/output/kernel": matrix[:-1], "head/output/bias": matrix[-1]}

    def _solve(self, train: Split, flat: np.ndarray, penalty: float, iterations: int) -> np.ndarray:
        shares = self._task.weights(train.targets)
        standard = (train.rows - self._scaling["head/centre"]) * self._scaling["head/gain"]
        given = [tf.constant(one) for one in (standard, train.targets, shares / shares.sum(), penalty)]
        # BLAS's idle threads would spin beside TensorFlow's.
        with threadpoolctl.threadpool_limits(1, "blas"):
            return scipy.optimize.minimize(
                lambda point: [part.numpy() for part in self._objective(tf.constant(point), *given)],
                flat,
                jac=True,
                method="L-BFGS-B",
                options={"maxiter": iterations, "ftol": 1e-5},
            ).x

    def _loss_and_gradient(
        self, flat: tf.Tensor, standard: tf.Tensor, targets: tf.Tensor, shares: tf.Tensor, penalty: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(flat)
            head = self._head(flat)
            loss = tf.reduce_sum(self._task.losses(dense(head, "head/output", standard), targets) * shares)
            loss += penalty * tf.nn.l2_loss(head["head/output/kernel"])
        return loss, tape.gradient(loss, flat)
