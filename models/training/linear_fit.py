"""Fits a linear head to fixed features by L-BFGS with an L2 penalty."""

from typing import Any

import numpy as np
import scipy.optimize
import tensorflow as tf
import threadpoolctl

from models.encoders.blocks import Weights, dense
from models.split import Split
from models.tasks.base import Objective
from models.tasks.head import HeadWeights, head_outputs

# These L2 penalties are tried in turn, each fit starting from the last, until validation loss stops falling.
_PENALTIES = (1e-1, 1e-2, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6)
_ITERATIONS, _QUICK_ITERATIONS = 60, 30


class LinearFit:
    def __init__(self, objective: Objective, standardization: HeadWeights) -> None:
        self._objective, self._scaling, self.width = objective, standardization, objective.width
        self._centre, self._gain = (standardization[f"{objective.scope}/{key}"] for key in ("centre", "gain"))
        self._layer, self._penalty = f"{objective.scope}/output", _PENALTIES[1]
        self._traced_loss = tf.function(self._loss_and_gradient, autograph=False, reduce_retracing=True)

    def fit_best_penalty(self, train: Split, validation: Split) -> HeadWeights:
        """Returns the head fitted with the penalty that gives the lowest validation loss."""
        best_loss, best = np.inf, self._zeros()
        for penalty in _PENALTIES:
            parameters = self._solve(train, best, penalty, _ITERATIONS)
            outputs = self.outputs(self._head(parameters), validation.rows)
            loss = self._objective.validate(*validation.averaged_by_example(outputs))["loss"]
            if loss >= best_loss:
                break
            best_loss, best, self._penalty = loss, parameters, penalty
        return {name: np.asarray(value) for name, value in self._head(best).items()}

    def fit_quickly(self, train: Split) -> Weights:
        """Returns a head fitted with the best penalty so far, from zero so that no other rows leak in."""
        return self._head(self._solve(train, self._zeros(), self._penalty, _QUICK_ITERATIONS))

    def outputs(self, head: Weights, features: np.ndarray) -> np.ndarray:
        return np.asarray(head_outputs(head, features, scope=self._objective.scope).numpy())

    def _zeros(self) -> np.ndarray:
        return np.zeros((len(self._centre) + 1) * self.width)

    def _head(self, parameters: Any) -> dict[str, Any]:
        matrix = tf.reshape(tf.cast(parameters, tf.float32), [-1, self.width])
        return {**self._scaling, f"{self._layer}/kernel": matrix[:-1], f"{self._layer}/bias": matrix[-1]}

    def _solve(self, train: Split, initial: np.ndarray, penalty: float, iterations: int) -> np.ndarray:
        weights = self._objective.loss_weights(train.targets)
        features = (train.rows - self._centre) * self._gain
        constants = list(map(tf.constant, (features, train.targets, weights / weights.sum(), penalty)))
        # Idle BLAS threads would busy-wait and compete with TensorFlow's.
        with threadpoolctl.threadpool_limits(1, "blas"):
            solution = scipy.optimize.minimize(
                lambda point: [value.numpy() for value in self._traced_loss(tf.constant(point), *constants)],
                initial,
                jac=True,
                method="L-BFGS-B",
                options={"maxiter": iterations, "ftol": 1e-5},
            )
        return np.asarray(solution.x)

    def _loss_and_gradient(
        self, point: tf.Tensor, inputs: tf.Tensor, targets: tf.Tensor, weights: tf.Tensor, penalty: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(point)
            head = self._head(point)
            losses = self._objective.losses(dense(head, self._layer, inputs), targets)
            loss = tf.reduce_sum(losses * weights) + penalty * tf.nn.l2_loss(head[f"{self._layer}/kernel"])
        return loss, tape.gradient(loss, point)
