"""The layers between the encoder's vectors and a task's outputs, and the fit of a linear head."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import scipy.optimize
import tensorflow as tf

from models.layers import Dropout, Weights, dense, gelu
from models.split import Split

if TYPE_CHECKING:
    from models.tasks.base import Task

_HIDDEN_DROPOUT = 0.1
_FRESH_SPREAD = 0.02
# Tried in turn, each fit starting from the one before, until validation gets worse.
_PENALTIES = (1e-1, 1e-2, 1e-3, 3e-4, 1e-4, 3e-5, 1e-5, 1e-6)
_ITERATIONS = 60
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


def is_learnt(name: str) -> bool:
    return name not in ("head/centre", "head/gain")


def fit_linear_head(
    task: Task, head: dict[str, np.ndarray], train: Split, validation: Split
) -> dict[str, np.ndarray]:
    """Solves for the output layer by L-BFGS, with the L2 penalty that validates best."""
    features, targets, shares = (
        tf.constant(train.rows),
        tf.constant(train.targets),
        task.weights(train.targets),
    )
    shares = tf.constant(shares / shares.sum())

    def with_output(flat: tf.Tensor) -> dict[str, tf.Tensor]:
        matrix = tf.reshape(tf.cast(flat, tf.float32), [-1, task.width])
        return {**head, "head/output/kernel": matrix[:-1], "head/output/bias": matrix[-1]}

    @tf.function(autograph=False)
    def objective(flat: tf.Tensor, penalty: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        with tf.GradientTape() as tape:
            tape.watch(flat)
            weights = with_output(flat)
            loss = tf.reduce_sum(task.losses(head_outputs(weights, features), targets) * shares)
            loss += penalty * tf.nn.l2_loss(weights["head/output/kernel"])
        return loss, tape.gradient(loss, flat)

    flat = np.zeros((features.shape[1] + 1) * task.width)
    best_loss, best = np.inf, flat
    for penalty in _PENALTIES:
        flat = scipy.optimize.minimize(
            lambda point, penalty: [part.numpy() for part in objective(tf.constant(point), penalty)],
            flat,
            args=(tf.constant(penalty),),
            jac=True,
            method="L-BFGS-B",
            options={"maxiter": _ITERATIONS, "ftol": 1e-5},
        ).x
        outputs = head_outputs(with_output(flat), validation.rows).numpy()
        loss = task.validate(*validation.merged(outputs))["loss"]
        if loss >= best_loss:
            break
        best_loss, best = loss, flat
    return {name: np.asarray(value) for name, value in with_output(best).items()}
