"""Where the training loop gets its batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from models.split import Split

# A split, and the indices of the batch's rows in it.
type Batch = tuple[Split, np.ndarray]


class BatchSource(Protocol):
    @property
    def steps_per_epoch(self) -> int: ...

    def batches(self, epoch: int, start: int) -> Iterator[Batch]:
        """Yields an epoch's batches from number `start` on. Epochs and batches both count from 0.

        An epoch must have the same batches on every call and on every machine, or training cannot resume
        exactly. The iterator is read in a background thread.
        """


@dataclass(frozen=True)
class InMemoryBatches:
    """The batches of a split that is held in memory, shuffled anew in each epoch."""

    split: Split
    batch_size: int
    seed: int

    @property
    def steps_per_epoch(self) -> int:
        return math.ceil(len(self.split.rows) / self.batch_size)

    def batches(self, epoch: int, start: int) -> Iterator[Batch]:
        rng = np.random.default_rng([self.seed, epoch])
        order = rng.permutation(len(self.split.rows))
        split = self.split.resample(rng) if self.split.resample else self.split
        for offset in range(start * self.batch_size, len(order), self.batch_size):
            yield split, order[offset : offset + self.batch_size]
