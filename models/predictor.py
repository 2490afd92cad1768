"""Calls an exported model."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
import tensorflow_text  # noqa: F401 - registers the tokenizer's op

from models.tasks.base import Predictions


# Keeping one model at a time bounds the memory of a worker that scores several in turn.
@functools.lru_cache(maxsize=1)
def load(folder: str) -> tf.Module:
    return tf.saved_model.load(folder)


def predict(folder: str, texts: Mapping[str, Sequence[str | bytes]]) -> Predictions:
    signature = load(folder).signatures["serving_default"]
    outputs = signature(**{name: tf.constant(column, tf.string) for name, column in texts.items()})
    decode = np.vectorize(functools.cache(bytes.decode), otypes=[object])
    return {
        name: decode(value.numpy()) if value.dtype == tf.string else value.numpy()
        for name, value in outputs.items()
    }
