"""Transform's preprocessing_fn: the graph that both training and the export tokenize with."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from preprocessing.features import KEY, LABEL, ROW, SEGMENT_IDS, TEXTS, TOKEN_IDS
from preprocessing.tokenizer import Tokenizer
from preprocessing.vocabulary import Vocabulary


def preprocessing_fn(inputs: dict[str, tf.Tensor], custom_config: dict[str, Any]) -> dict[str, Any]:
    fields = custom_config["vocabulary"]
    tokenizer = Tokenizer(Vocabulary(**fields | {"tokens": tuple(fields["tokens"])}))
    texts = [tf.reshape(inputs[name], [-1]) for name in TEXTS if name in inputs]
    token_ids, segment_ids = tokenizer.encode(texts, custom_config["max_length"])
    return {
        TOKEN_IDS: token_ids.with_values(tf.cast(token_ids.values, tf.int64)),
        SEGMENT_IDS: segment_ids.with_values(tf.cast(segment_ids.values, tf.int64)),
        **{name: inputs[name] for name in (LABEL, ROW, KEY)},
    }


class SavedTransform(tf.Module):
    """The graph that Transform wrote, as a function of the texts alone."""

    def __init__(self, transform_graph: str) -> None:
        super().__init__()
        self.saved = tf.saved_model.load(os.path.join(transform_graph, "transform_fn"))

    def __call__(self, texts: Mapping[str, tf.Tensor]) -> dict[str, Any]:
        [specs], _ = self.saved.transform_fn.structured_input_signature
        # The other features only pass through, so they may be left empty.
        inputs = {name: tf.zeros([0, 1], spec.dtype) for name, spec in specs.items()}
        return self.saved.transform_fn(inputs | {name: column[:, None] for name, column in texts.items()})
