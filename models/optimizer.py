"""AdamW on TensorFlow's fused kernel, with gradient clipping and loss scaling."""

from __future__ import annotations

from collections.abc import Mapping

import tensorflow as tf

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8
# Decay is a pass over all weights, and one step's share is near float32's rounding, so it is saved up.
_DECAY_STEPS = 8
_FIRST_LOSS_SCALE = 2.0**15
_LOSS_SCALE_GROWTH = 2.0 ** (1 / 1000)


class AdamW:
    """Create it in the strategy's scope. Every replica applies the same summed gradients to its own copy."""

    def __init__(
        self,
        variables: Mapping[str, tf.Variable],
        *,
        rate_factors: Mapping[str, float],
        weight_decay: float,
        clip_norm: float,
        scale_loss: bool,
    ) -> None:
        self._variables, self._rate_factors = variables, rate_factors
        self._weight_decay, self._clip_norm, self._scale_loss = weight_decay, clip_norm, scale_loss
        self._moments = {
            name: [tf.Variable(tf.zeros(variable.shape), trainable=False) for _ in range(2)]
            for name, variable in variables.items()
        }
        self.updates = tf.Variable(0.0, trainable=False)
        self.loss_scale = tf.Variable(_FIRST_LOSS_SCALE if scale_loss else 1.0, trainable=False)

    def state(self) -> list[tf.Variable]:
        return [self.loss_scale, self.updates, *tf.nest.flatten(self._moments)]

    def reset(self) -> None:
        for variable in self.state()[1:]:
            variable.assign(tf.zeros(variable.shape))

    def apply(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor) -> None:
        """Takes the gradients of the loss times `loss_scale`."""
        scale = tf.identity(self.loss_scale)
        norm = tf.linalg.global_norm(list(gradients.values())) / scale
        factor = self._clip_norm / tf.maximum(norm, self._clip_norm) / scale
        if self._scale_loss:
            # float16 overflows now and then: such a step is skipped, and the scale halved.
            finite = tf.math.is_finite(norm)
            tf.cond(finite, lambda: self._update(gradients, factor, rate), lambda: None)
            _assign(self.loss_scale, scale * tf.where(finite, _LOSS_SCALE_GROWTH, 0.5))
        else:
            self._update(gradients, factor, rate)

    def _update(self, gradients: Mapping[str, tf.Tensor], factor: tf.Tensor, rate: tf.Tensor) -> None:
        updates = self.updates + 1.0
        _assign(self.updates, updates)
        if self._weight_decay:
            tf.cond(tf.equal(updates % _DECAY_STEPS, 0), lambda: self._decay(rate), lambda: None)
        for name, variable in self._variables.items():
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=self._moments[name][0].handle,
                v=self._moments[name][1].handle,
                beta1_power=_BETA_1**updates,
                beta2_power=_BETA_2**updates,
                lr=rate * self._rate_factors.get(name, 1.0),
                beta1=_BETA_1,
                beta2=_BETA_2,
                epsilon=_EPSILON,
                grad=gradients[name] * factor,
            )

    def _decay(self, rate: tf.Tensor) -> None:
        for name, variable in self._variables.items():
            # Biases and norms, the one-dimensional weights, do not decay.
            if variable.shape.rank > 1:
                share = rate * (_DECAY_STEPS * self._weight_decay * self._rate_factors.get(name, 1.0))
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=variable.handle, alpha=tf.minimum(share, 1.0), delta=variable
                )


def _assign(variable: tf.Variable, value: tf.Tensor) -> None:
    # Inside a replica, `handle` is that replica's copy, where `assign` would ask to combine them all.
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
