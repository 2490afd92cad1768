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
        may_branch: bool = True,
    ) -> None:
        """A GPU may not branch, since the host would have to wait for the condition's value."""
        self._may_branch = may_branch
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
        self.loss_scale.assign(_FIRST_LOSS_SCALE if self._scale_loss else 1.0)

    def apply(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor) -> None:
        """Takes the gradients of the loss times `loss_scale`."""
        scale = tf.identity(self.loss_scale)
        norm = tf.linalg.global_norm(list(gradients.values())) / scale
        factor = self._clip_norm / tf.maximum(norm, self._clip_norm) / scale
        # float16 overflows now and then: such a step changes nothing but the scale, which is halved.
        finite = tf.math.is_finite(norm) if self._scale_loss else tf.constant(True)
        if self._scale_loss:
            assign_on_replica(
                self.loss_scale, tf.maximum(scale * tf.where(finite, _LOSS_SCALE_GROWTH, 0.5), 1.0)
            )
        updates, rate = self.updates + tf.cast(finite, tf.float32), tf.where(finite, rate, 0.0)
        assign_on_replica(self.updates, updates)
        if self._weight_decay:
            due = tf.equal(updates % _DECAY_STEPS, 0)
            if self._may_branch:
                tf.cond(due, lambda: self._decay(rate), lambda: None)
            else:
                self._decay(tf.where(due, rate, 0.0))
        betas = [tf.where(finite, beta, 1.0) for beta in (_BETA_1, _BETA_2)]
        powers = [beta ** tf.maximum(updates, 1.0) for beta in (_BETA_1, _BETA_2)]
        for name, variable in self._variables.items():
            gradient = gradients[name] * factor
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=self._moments[name][0].handle,
                v=self._moments[name][1].handle,
                beta1_power=powers[0],
                beta2_power=powers[1],
                lr=rate * self._rate_factors.get(name, 1.0),
                beta1=betas[0],
                beta2=betas[1],
                epsilon=_EPSILON,
                grad=tf.where(finite, gradient, 0.0) if self._scale_loss else gradient,
            )

    def _decay(self, rate: tf.Tensor) -> None:
        for name, variable in self._variables.items():
            # Biases and norms, the one-dimensional weights, do not decay.
            if variable.shape.rank > 1:
                share = rate * (_DECAY_STEPS * self._weight_decay * self._rate_factors.get(name, 1.0))
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=variable.handle, alpha=tf.minimum(share, 1.0), delta=variable
                )


def assign_on_replica(variable: tf.Variable, value: tf.Tensor) -> None:
    # Inside a replica, `handle` is that replica's copy, where `assign` would ask to combine them all.
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
