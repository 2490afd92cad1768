"""The epochs, the rate and the frozen layers that a job gets when its settings do not say."""

from __future__ import annotations

import math

from models.encoders.families import Architecture
from models.settings import TrainingSettings
from models.tasks.base import Task
from models.training.backbones import EncoderBackbone
from models.training.loop import Schedule

# Larger steps and fewer epochs have been validated on no wider encoder.
_WIDEST_FOR_STEEP = 384


def plan(
    size: Architecture, task: Task, max_length: int, rows: int, settings: TrainingSettings, warm: bool = False
) -> tuple[EncoderBackbone, Schedule]:
    # Wider and deeper encoders need smaller steps: 1e-4 for MiniLM-L6, 3.5e-5 for base, 1.9e-5 for large.
    rate, frozen = 1e-4 * (384 / size.width) * math.sqrt(6 / size.layers), settings.frozen_layers
    # A small set needs more passes, the more so for a narrow encoder, and a large one is learnt in fewer.
    epochs = 5 if rows < 2_000 * 768 / size.width else 3 if rows < 100_000 else 2
    narrow = size.width <= _WIDEST_FOR_STEEP
    short = narrow and epochs == 3 and not (task.reads_pairs_together or task.reads_pairs_apart)
    if settings.teacher:
        # A student's steps are cheap, and lessons keep it from learning the labels by heart.
        epochs, rate = 2 * epochs, 2 * rate
    elif task.keeps_lowest_layers and not warm and (short or (task.reads_pairs_together and epochs > 2)):
        frozen = size.layers // 3 if frozen is None else frozen
        # With its lowest layers fixed, an encoder bears larger steps.
        rate *= 2 if frozen and narrow else 1
        if short:
            epochs, rate = 2, 1.5 * rate
    if warm:
        epochs, rate = math.ceil(epochs / 3), rate / 2
    schedule = Schedule(
        settings.epochs or epochs, settings.learning_rate or min(rate, 1e-3), settings.patience
    )
    return EncoderBackbone.of(size, task, settings, max_length, frozen or 0), schedule
