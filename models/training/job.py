"""All that training needs, in a form that can be sent to another machine."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from common.progress import log
from models.encoders.checkpoint import Checkpoint
from models.hardware import detect_hardware
from models.settings import TrainingSettings
from models.split import Split
from models.tasks.base import Task
from models.tasks.head import is_head
from models.training.backbones import EncoderBackbone
from models.training.checkpointing import TrainingCheckpoints
from models.training.distillation import Teacher, student_size
from models.training.loop import Attempt, Schedule
from models.training.recipe import TrainingResult, fit
from models.training.schedule import plan


@dataclass(frozen=True)
class JobFolders:
    """Where the chief keeps its checkpoint and its TensorBoard logs."""

    checkpoint: str
    logs: str | None = None
    start: str | None = None  # as `fit` takes it


@dataclass(frozen=True)
class Job:
    backbone: EncoderBackbone
    encoder: dict[str, np.ndarray]
    splits: tuple[Split, Split]
    settings: TrainingSettings
    schedule: Schedule
    fresh_head: bool = False

    @classmethod
    def of(
        cls,
        checkpoint: Checkpoint,
        task: Task,
        max_length: int,
        splits: Sequence[Split],
        settings: TrainingSettings,
        parent: Mapping[str, np.ndarray] | None = None,
    ) -> Job:
        """`splits` are training, validation and any unlabelled rows. `parent` is for a warm start."""
        backbone, schedule = plan(
            student_size(checkpoint, settings),
            task,
            max_length,
            training_rows(splits),
            settings,
            bool(parent),
        )
        weights, (data, validation, *unlabelled) = (
            dict(parent or checkpoint.weights(task.pretrained_head)),
            splits,
        )
        if task.pretrained_head and not any(map(is_head, weights)):
            log.info("the encoder has no trained head for this task, so a new one is trained")
        if settings.teacher:
            data = Teacher(settings.teacher).with_teacher_logits(
                backbone, data, unlabelled[0] if unlabelled else None, settings
            )
        # An encoder that has only guessed words cannot compare texts, and a head fitted to it holds it back.
        fresh_head = task.reads_pairs_together and not (parent or settings.teacher or checkpoint.embeds_texts)
        return cls(backbone, weights, (data, validation), settings, schedule, fresh_head)

    def run(
        self,
        records: JobFolders | None,
        strategy: tf.distribute.Strategy | None = None,
        watch: Callable[[Attempt], None] = lambda attempt: None,
    ) -> TrainingResult:
        hardware = detect_hardware(self.settings, self.backbone.architecture.width, strategy)
        log.info("training on %s", hardware)
        snapshots = TrainingCheckpoints(
            records.checkpoint if records else None, self.settings.checkpoint_seconds
        )
        writer = (
            tf.summary.create_file_writer(records.logs)
            if records and records.logs
            else tf.summary.create_noop_writer()
        )
        with writer.as_default():
            trained = fit(
                self.backbone,
                self.encoder,
                self.splits,
                hardware,
                self.settings,
                self.schedule,
                snapshots,
                fresh_head=self.fresh_head,
                start_file=records.start if records else None,
                watch=watch,
            )
        writer.close()
        return trained


def training_rows(splits: Sequence[Split]) -> int:
    """Of splits as `Job.of` takes them. Windows and unlabelled rows count."""
    return sum(len(split.rows) for split in (splits[0], *splits[2:]))
