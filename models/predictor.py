"""Calls an exported model."""

from __future__ import annotations

import functools
import time
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
import tensorflow_text  # noqa: F401 - registers the tokenizer's op

from models.served import decoded
from models.tasks.base import Predictions

_TIMED_CALLS = 51


# Keeping one model at a time bounds the memory of a worker that scores several in turn.
@functools.lru_cache(maxsize=1)
def load(folder: str) -> tf.Module:
    return tf.saved_model.load(folder)


def predict(
    folder: str, texts: Mapping[str, Sequence[str | bytes]], signature: str = "serving_default"
) -> Predictions:
    outputs = load(folder).signatures[signature](
        **{name: tf.constant(column, tf.string) for name, column in texts.items()}
    )
    return decoded(outputs)


def latency_ms(folder: str, texts: Mapping[str, Sequence[str]]) -> float:
    """The median time of a call with one text, over texts from all parts of those given."""
    seconds = []
    for row in np.linspace(0, len(texts["text"]) - 1, _TIMED_CALLS).astype(int):
        started = time.perf_counter()
        predict(folder, {name: [column[row]] for name, column in texts.items()})
        seconds.append(time.perf_counter() - started)
    return 1000 * float(np.median(seconds))


def joined(chunks: Sequence[Predictions]) -> Predictions:
    """Outputs such as entities are as wide as their call's fullest row, so narrower ones are filled up."""
    results = {}
    for name in chunks[0]:
        parts = [chunk[name] for chunk in chunks]
        shape, filler = np.max([part.shape for part in parts], axis=0), "" if parts[0].dtype == object else 0
        gaps = ([(0, 0), *((0, gap) for gap in (shape - part.shape)[1:])] for part in parts)
        results[name] = np.concatenate(
            [np.pad(part, gap, constant_values=filler) for part, gap in zip(parts, gaps, strict=True)]
        )
    return results
