"""The head, which maps the encoder's vectors to a task's outputs, and a solver for linear heads."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import scipy.optimize
import tensorflow as tf
import threadpoolctl

from models.encoders.blocks import Dropout, Weights, dense, gelu
from models.split import Split

_HIDDEN_DROPOUT = 0.1
INITIAL_STDDEV = 0.02
# These L2 penalties are tried in turn, each fit starting from the last, until validation loss stops falling.
_PENALTIES = (1e-1, 1e-2, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6)
_ITERATIONS, _QUICK_ITERATIONS = 60, 30
# Caps the gain, which would otherwise magnify fine-tuning's first changes to a nearly constant feature.
_MIN_FEATURE_STDDEV = 0.1

type HeadWeights = dict[str, np.ndarray]


class Objective(Protocol):
    """The part of a `Task` that fitting a head needs."""

    @property
    def width(self) -> int: ...
    def losses(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor: ...
    def loss_weights(self, targets: np.ndarray) -> np.ndarray: ...
    def validate(self, outputs: np.ndarray, targets: np.ndarray) -> Mapping[str, Any]: ...


def head_outputs(weights: Weights, features: tf.Tensor, dropout: Dropout | None = None) -> tf.Tensor:
    hidden = (features - weights["head/centre"]) * weights["head/gain"]
    dropout, layer = dropout or Dropout(None), 0
    while f"head/{layer}/kernel" in weights:
        hidden = dropout(gelu(dense(weights, f"head/{layer}", hidden)), _HIDDEN_DROPOUT)
        layer += 1
    return dense(weights, "head/output", hidden)


def new_head(width: int, hidden_layers: Sequence[int], output_width: int, seed: int) -> HeadWeights:
    rng = np.random.default_rng(seed)
    head = {"head/centre": np.zeros(width), "head/gain": np.ones(())}
    for layer, units in enumerate(hidden_layers):
        head[f"head/{layer}/kernel"] = rng.normal(0, np.sqrt(1 / width), (width, units))
        head[f"head/{layer}/bias"] = np.zeros(units)
        width = units
    head["head/output/kernel"] = rng.normal(0, INITIAL_STDDEV, (width, output_width))
    head["head/output/bias"] = np.zeros(output_width)
    return {name: value.astype(np.float32) for name, value in head.items()}


def standardizing_weights(features: np.ndarray) -> HeadWeights:
    """Returns weights that give the head's inputs mean 0 and variance 1, so its settings suit any encoder."""
    mean = features.mean(axis=0)
    gain = 1 / max((features - mean).std(), _MIN_FEATURE_STDDEV)
    return {"head/centre": mean, "head/gain": np.array(gain, np.float32)}


def is_head(name: str) -> bool:
    return name.startswith("head/")


def is_trainable(name: str) -> bool:
    return name not in ("head/centre", "head/gain")


class LinearFit:
    """Fits a linear head to fixed features by L-BFGS with an L2 penalty, after standardizing them."""

    def __init__(self, objective: Objective, standardization: HeadWeights) -> None:
        self._objective, self._scaling, self.width = objective, standardization, objective.width
        self._penalty = _PENALTIES[1]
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
        return np.asarray(head_outputs(head, features).numpy())

    def _zeros(self) -> np.ndarray:
        return np.zeros((len(self._scaling["head/centre"]) + 1) * self.width)

    def _head(self, parameters: Any) -> dict[str, Any]:
        matrix = tf.reshape(tf.cast(parameters, tf.float32), [-1, self.width])
        return {**self._scaling, "head/output/kernel": matrix[:-1], "head/output/bias": matrix[-1]}

    def _solve(self, train: Split, initial: np.ndarray, penalty: float, iterations: int) -> np.ndarray:
        weights = self._objective.loss_weights(train.targets)
        features = (train.rows - self._scaling["head/centre"]) * self._scaling["head/gain"]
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
            losses = self._objective.losses(dense(head, "head/output", inputs), targets)
            loss = tf.reduce_sum(losses * weights) + penalty * tf.nn.l2_loss(head["head/output/kernel"])
        return loss, tape.gradient(loss, point)
