"""A teacher's outputs, as lessons for a smaller student."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from common.errors import InputError
from common.progress import log
from models.encoders.checkpoint import Checkpoint, exported_weights, open_teacher
from models.encoders.families import Architecture
from models.hardware import detect_hardware
from models.settings import ModelSettings, TrainingSettings
from models.split import Split
from models.tasks import task_for
from models.tasks.base import Task
from models.training.backbones import EncoderBackbone
from models.training.learner import Learner
from preprocessing.batching.packing import TokenRows
from preprocessing.reading.rows import listed

# By default a student has this share of its teacher's layers.
_STUDENT_SHARE = 1 / 3


def student_size(checkpoint: Checkpoint, settings: ModelSettings) -> Architecture:
    """The encoder with only its lowest `layers`."""
    size = checkpoint.architecture
    own = max(round(size.layers * _STUDENT_SHARE), 1) if settings.teacher == settings.encoder else size.layers
    if (settings.layers or 0) > size.layers:
        raise InputError(f"layers = {settings.layers}: the encoder {checkpoint.name} has {size.layers}.")
    return dataclasses.replace(size, layers=settings.layers or own)


class Teacher:
    def __init__(self, name: str) -> None:
        self.version = open_teacher(name)
        self.manifest = self.version.manifest
        self.task = task_for(self.manifest)

    def require_fit(self, task: Task, student: Checkpoint, max_length: int) -> None:
        """Both must read the same sequences, and give outputs that mean the same."""
        name, size = self.version.name, self.version.architecture
        odd = sorted(set(task.labels) ^ set(self.task.labels))
        faults = {
            f"does {self.manifest['task']}; give that --task": type(task) is not type(self.task),
            "is an encoder rather than a model to imitate; give it as --encoder": task.scores_every_word,
            f"and this data differ in the labels {listed(odd)}": bool(odd),
            "reads its texts in another way; give its --text columns and `pairs`": (
                task.options.get("pairs") != self.task.options.get("pairs")
            ),
            f"has another vocabulary than {student.name}": student.vocabulary != self.version.vocabulary,
            f"reads at most {size.positions} tokens; lower max_length": max_length > size.positions,
            f"gives vectors of another width than {student.name}": (
                not task.width and size.width != student.architecture.width
            ),
        }
        for fault in (fault for fault, found in faults.items() if found):
            raise InputError(f"The teacher {name} {fault}.")

    def with_teacher_logits(
        self, backbone: EncoderBackbone, data: Split, unlabelled: Split | None, settings: TrainingSettings
    ) -> Split:
        """The training split with lessons, followed by the unlabelled rows."""
        both = data._replace(labelled_rows=len(data.rows))
        if unlabelled:
            rows = TokenRows.joined([data.rows, unlabelled.rows])
            both = both._replace(rows=rows, targets=np.concatenate([data.targets, unlabelled.targets]))
        pooling, size = self.manifest["settings"]["pooling"], self.version.architecture
        teacher = EncoderBackbone(size, self.task, pooling, backbone.max_length)
        weights = exported_weights(str(self.version.path))
        log.info("asking the teacher about %s rows", f"{len(both.rows):,}")
        outputs = Learner(
            teacher, self.task, weights, detect_hardware(settings, size.width), settings
        ).outputs(both)
        validation: Mapping[str, Any] = self.manifest["training"]["validation"]
        (scale, shift), (own_scale, own_shift) = self.task.scaling(validation), backbone.task.scaling({})
        return both._replace(
            teacher_logits=((outputs * scale + shift - own_shift) / own_scale).astype(np.float32)
        )
