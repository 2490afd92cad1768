"""All that training needs, in a form that can be sent to another machine."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from models.bodies import EncoderBody
from models.hardware import detect_hardware
from models.recipe import Trained, fit
from models.settings import TrainingSettings
from models.snapshots import Snapshots
from models.split import Split
from preprocessing.progress import log


@dataclass(frozen=True)
class Records:
    """Where the chief keeps its checkpoint and its TensorBoard logs."""

    checkpoint: str
    logs: str


@dataclass(frozen=True)
class Job:
    body: EncoderBody
    encoder: dict[str, np.ndarray]
    splits: tuple[Split, Split]
    settings: TrainingSettings
    warm: bool = False
    fresh_head: bool = False

    def run(self, records: Records | None, strategy: tf.distribute.Strategy | None = None) -> Trained:
        hardware = detect_hardware(self.settings, self.body.architecture.width, strategy)
        log.info("training on %s", hardware)
        snapshots = Snapshots(records.checkpoint if records else None, self.settings.checkpoint_seconds)
        writer = tf.summary.create_file_writer(records.logs) if records else tf.summary.create_noop_writer()
        with writer.as_default():
            trained = fit(
                self.body,
                self.encoder,
                self.splits,
                hardware,
                self.settings,
                snapshots,
                warm=self.warm,
                fresh_head=self.fresh_head,
            )
        writer.close()
        return trained
