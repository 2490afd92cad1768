"""AdamW on TensorFlow's fused kernel, with gradient clipping and loss scaling."""

from collections.abc import Mapping

import tensorflow as tf

_BETA_1, _BETA_2, _EPSILON = 0.9, 0.999, 1e-8
# Weight decay is applied once in this many steps, at that many times the strength. It costs a pass over all
# weights, and a single step's decay is close to float32's rounding error.
_DECAY_INTERVAL = 8
_INITIAL_LOSS_SCALE = 2.0**15
_LOSS_SCALE_GROWTH = 2.0 ** (1 / 1000)


class AdamW:
    """Create this in the strategy's scope. Each replica applies the summed gradients to its own weights."""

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
        """Pass `may_branch=False` on a GPU, where `tf.cond` makes the host wait for the condition."""
        self._variables, self._rate_factors, self._may_branch = variables, rate_factors, may_branch
        self._weight_decay, self._clip_norm, self._scale_loss = weight_decay, clip_norm, scale_loss
        self._moments = {
            name: [tf.Variable(tf.zeros(variable.shape), trainable=False) for _ in range(2)]
            for name, variable in variables.items()
        }
        self.updates = tf.Variable(0.0, trainable=False)
        self.loss_scale = tf.Variable(_INITIAL_LOSS_SCALE if scale_loss else 1.0, trainable=False)

    def state(self) -> list[tf.Variable]:
        return [self.loss_scale, self.updates, *tf.nest.flatten(self._moments)]

    def reset(self) -> None:
        for variable in self.state()[1:]:
            variable.assign(tf.zeros(variable.shape))
        self.loss_scale.assign(_INITIAL_LOSS_SCALE if self._scale_loss else 1.0)

    def apply(self, gradients: Mapping[str, tf.Tensor], rate: tf.Tensor) -> None:
        """Updates the weights. `gradients` are those of the loss multiplied by `loss_scale`."""
        scale = tf.identity(self.loss_scale)
        norm = tf.linalg.global_norm(list(gradients.values())) / scale
        factor = self._clip_norm / tf.maximum(norm, self._clip_norm) / scale
        # When float16 overflows, the step is skipped and the loss scale is halved.
        is_finite = tf.math.is_finite(norm) if self._scale_loss else tf.constant(True)
        if self._scale_loss:
            next_scale = scale * tf.where(is_finite, _LOSS_SCALE_GROWTH, 0.5)
            assign_on_replica(self.loss_scale, tf.maximum(next_scale, 1.0))
        updates, rate = self.updates + tf.cast(is_finite, tf.float32), tf.where(is_finite, rate, 0.0)
        assign_on_replica(self.updates, updates)
        if self._weight_decay:
            is_due = tf.equal(updates % _DECAY_INTERVAL, 0)
            if self._may_branch:
                tf.cond(is_due, lambda: self._decay(rate), lambda: None)
            else:
                self._decay(tf.where(is_due, rate, 0.0))
        betas = [tf.where(is_finite, beta, 1.0) for beta in (_BETA_1, _BETA_2)]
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
                grad=tf.where(is_finite, gradient, 0.0) if self._scale_loss else gradient,
            )

    def _decay(self, rate: tf.Tensor) -> None:
        for name, variable in self._variables.items():
            # Biases and norms, the one-dimensional weights, do not decay.
            if variable.shape.rank > 1:
                decay = rate * (_DECAY_INTERVAL * self._weight_decay * self._rate_factors.get(name, 1.0))
                tf.raw_ops.ResourceApplyGradientDescent(
                    var=variable.handle, alpha=tf.minimum(decay, 1.0), delta=variable
                )


def assign_on_replica(variable: tf.Variable, value: tf.Tensor) -> None:
    # Inside a replica, `handle` refers to its own copy, whereas `assign` would aggregate across replicas.
    tf.raw_ops.AssignVariableOp(resource=variable.handle, value=value)
