"""Transform's preprocessing_fn: the graph that both training and the export tokenize with."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from preprocessing.features import KEY, LABEL, NEAR_COPY_KEY, ROW, TEXTS
from preprocessing.tokenization.sequences import Pieces
from preprocessing.tokenization.tokenizer import Tokenizer
from preprocessing.tokenization.vocabulary import Vocabulary


def preprocessing_fn(inputs: dict[str, tf.Tensor], custom_config: dict[str, Any]) -> dict[str, Any]:
    """Gives `text_ids` and so on. `most_pieces` is None for a task that reads whole texts."""
    tokenizer, most = (
        Tokenizer(Vocabulary.from_json(custom_config["vocabulary"])),
        custom_config["most_pieces"],
    )
    parts = {
        name: tokenizer.pieces(
            tf.reshape(inputs[name], [-1]), whole=not most, offsets=custom_config["offsets"]
        )
        for name in TEXTS
        if name in inputs
    }
    outputs = {name: inputs[name] for name in (LABEL, ROW, KEY, NEAR_COPY_KEY)}
    for name, part in parts.items():
        fields = {field: value for field, value in part._asdict().items() if value is not None}
        fields["ids"], splits = part.ids.values, part.ids.row_splits
        if most:
            # The longer text of a pair stays the longer, since cutting the pair depends on that.
            lengths, other = part.ids.row_lengths(), list(parts.values())[-1].ids.row_lengths()
            kept = tf.minimum(lengths, most + tf.cast(lengths > other, tf.int64))
            places = tf.ragged.range(splits[:-1], splits[:-1] + kept)
            fields = {field: tf.gather(value, places.values) for field, value in fields.items()}
            splits = places.row_splits
        for field, value in fields.items():
            outputs[f"{name}_{field}"] = tf.RaggedTensor.from_row_splits(
                tf.cast(value, tf.int64), splits, validate=False
            )
    return outputs


def pieces_in(features: Mapping[str, Any]) -> list[Pieces]:
    """Each column's pieces, from the features that `preprocessing_fn` gave."""
    parts = []
    for name in (name for name in TEXTS if f"{name}_ids" in features):
        ids, *offsets = (features[key] for field in Pieces._fields if (key := f"{name}_{field}") in features)
        if offsets:
            starts, ends, opens = (ragged.values for ragged in offsets)
            parts.append(Pieces(ids, starts, ends, opens > 0))
        else:
            parts.append(Pieces(ids))
    return parts


class SavedTransform(tf.Module):
    """The graph that Transform wrote, as a function of the texts alone."""

    def __init__(self, transform_graph: str) -> None:
        super().__init__()
        self.saved = tf.saved_model.load(os.path.join(transform_graph, "transform_fn"))

    def __call__(self, texts: Mapping[str, tf.Tensor]) -> list[Pieces]:
        [specs], _ = self.saved.transform_fn.structured_input_signature
        # The other features only pass through, so they may be left empty.
        inputs = {name: tf.zeros([0, 1], spec.dtype) for name, spec in specs.items()}
        inputs |= {
            name: texts.get(name, tf.zeros_like(texts[TEXTS[0]]))[:, None] for name in TEXTS if name in specs
        }
        return pieces_in(self.saved.transform_fn(inputs))[: len(texts)]
