"""Chooses the default number of epochs, learning rate and frozen layers."""

import math

from models.encoders.architecture import Architecture
from models.settings import TrainingSettings
from models.tasks.base import Task
from models.training.backbones import EncoderBackbone
from models.training.loop import Schedule

# Higher learning rates with fewer epochs have only been validated up to this encoder width.
_MAX_NARROW_WIDTH = 384
# From this depth on, a narrow encoder learns to classify pairs in as few epochs as a base-sized one.
_DEEP_LAYERS = 12
# Restarts are for small data sets, whose epochs have too few steps to converge.
_MAX_RESTARTS, _MAX_STEPS_WITH_RESTARTS = 3, 500


def plan_training(
    architecture: Architecture,
    task: Task,
    max_length: int,
    rows: int,
    settings: TrainingSettings,
    warm_start: bool = False,
) -> tuple[EncoderBackbone, Schedule]:
    """Returns the backbone, with its frozen layers, and the schedule. Explicit settings take precedence."""
    width, layers, frozen_layers = architecture.width, architecture.layers, settings.frozen_layers
    can_freeze = task.objective.can_freeze_lowest_layers
    # Larger encoders need lower rates: 1e-4 for MiniLM-L6, 3.5e-5 for base and 1.9e-5 for large.
    rate = 1e-4 * (384 / width) * math.sqrt(6 / layers)
    # Small data sets need more epochs, especially with a narrow encoder, and large ones need fewer.
    is_deep_pair_classifier = layers >= _DEEP_LAYERS and task.is_cross_encoder and can_freeze
    few_rows = 2_000 * (min(768 / width, 1) if is_deep_pair_classifier else 768 / width)
    epochs = 5 if rows < few_rows else 3 if rows < 100_000 else 2
    is_narrow = width <= _MAX_NARROW_WIDTH
    can_shorten = is_narrow and epochs == 3 and not (task.is_cross_encoder or task.is_bi_encoder)
    gains_from_freezing = can_shorten or (task.is_cross_encoder and epochs > 2)
    if settings.teacher:
        # A student's steps are cheap, and the teacher's logits keep it from overfitting the labels.
        epochs, rate = 2 * epochs, 2 * rate
    elif can_freeze and gains_from_freezing and not warm_start:
        frozen_layers = layers // 3 if frozen_layers is None else frozen_layers
        # An encoder tolerates a higher learning rate when its lowest layers are frozen.
        rate *= 2 if frozen_layers and is_narrow else 1
        if can_shorten:
            epochs, rate = 2, 1.5 * rate
    if warm_start:
        epochs, rate = math.ceil(epochs / 3), rate / 2
    rate = settings.learning_rate or min(rate, 1e-3)
    restarts = 0
    if task.objective.gains_from_restarts and not (settings.epochs or settings.teacher or warm_start):
        steps = epochs * math.ceil(rows / settings.batch_size)
        restarts = min(max(_MAX_STEPS_WITH_RESTARTS // steps - 1, 0), _MAX_RESTARTS)
    schedule = Schedule(settings.epochs or epochs, rate, settings.patience, restarts)
    return EncoderBackbone.of(architecture, task, settings, max_length, frozen_layers or 0), schedule
