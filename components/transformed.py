"""Loads Transform's output examples into memory for training."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import tensorflow as tf

from components import artifacts
from models.split import Split
from models.tasks.base import Task
from preprocessing.features import KEY, LABEL, ROW
from preprocessing.tokenization.sequences import Layout
from preprocessing.transform import tokens_from_features

type Digests = tuple[list[str], list[str]]


@dataclass(frozen=True)
class TransformedSplit:
    """A split's features in row order."""

    features: dict[str, Any]

    @classmethod
    def read(cls, patterns: Sequence[str], spec: dict[str, Any]) -> Self:
        batches = list(artifacts.read_example_batches(patterns, spec))
        order = np.argsort(np.concatenate([batch[ROW].numpy()[:, 0] for batch in batches]))
        # `pop` frees each feature's batches as soon as they are concatenated.
        return cls({key: tf.gather(tf.concat([part.pop(key) for part in batches], 0), order) for key in spec})

    def __len__(self) -> int:
        return len(self.features[ROW])

    def __getitem__(self, rows: slice) -> Self:
        return type(self)({name: values[rows] for name, values in self.features.items()})

    def take(self, rows: np.ndarray) -> Self:
        return type(self)({name: tf.gather(values, rows) for name, values in self.features.items()})

    def column(self, name: str) -> np.ndarray:
        return np.asarray(self.features[name].numpy())[:, 0]

    @property
    def labels(self) -> list[str]:
        return [label.decode() for label in self.column(LABEL)]

    def examples(self, task: Task, layout: Layout, labels: Sequence[str] | None = None) -> Split:
        return task.objective.examples(layout, tokens_from_features(self.features), labels or self.labels)

    def digests(self) -> Digests:
        """Returns hashes of the texts and labels in any row order, and of the tokens in this order."""
        hash_label = functools.cache(lambda label: hashlib.blake2b(label.encode(), digest_size=8).digest())
        keys, labels = self.column(KEY), np.frombuffer(b"".join(map(hash_label, self.labels)), "<u8")
        order = np.lexsort((labels, keys))
        ragged = [value for _, value in sorted(self.features.items()) if isinstance(value, tf.RaggedTensor)]
        tokens = [part.numpy() for value in ragged for part in (value.values, value.row_splits)]
        return _digests(keys[order], labels[order]), _digests(labels, *tokens)


def _digests(*arrays: np.ndarray) -> list[str]:
    return [hashlib.sha256(np.ascontiguousarray(array).data).hexdigest() for array in arrays]
