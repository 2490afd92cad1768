"""Calls a SavedModel."""

import functools
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
import tensorflow_text  # noqa: F401 - registers the tokenizer's op
from google.protobuf import json_format

from common.errors import InputError
from common.storage import read_file
from models.export.serving_check import meta_graph
from models.inference.chunks import TextColumns, predict_in_chunks
from models.inference.decoders import Predictions
from models.tasks import task_for
from models.tasks.base import LONG_TEXT_CHARACTERS
from models.tasks.serving_graph import to_numpy
from registry.records import JobProfile
from registry.versions import MANIFEST, DamagedVersion

_TIMED_CALLS = 51


class SavedModel:
    def __init__(self, folder: str) -> None:
        self._folder = folder
        try:
            self.module = tf.saved_model.load(folder)
        # Versions from release 0.3 have no checksums, and the loader's errors have no common base class.
        except Exception as error:
            cause = " ".join(str(error).split())[:200]
            raise DamagedVersion(
                Path(folder), f"The graph or the variables in {folder} cannot be loaded: {cause}."
            ) from error

    def inputs(self, signature: str) -> list[str] | None:
        function = self.module.signatures.get(signature)
        return sorted(function.structured_input_signature[1]) if function else None

    def predict(self, texts: TextColumns, signature: str) -> Predictions:
        function = self.module.signatures[signature]

        def call(rows: Mapping[str, Any]) -> Predictions:
            columns = {name: tf.constant(column, tf.string) for name, column in rows.items()}
            try:
                return to_numpy(function(**columns))
            # TensorFlow fails to decode its own message if that quotes an example that is not UTF-8.
            except (tf.errors.InvalidArgumentError, UnicodeDecodeError) as error:
                if "examples" not in rows:
                    raise
                raise InputError("examples: each must be a tf.Example with the model's inputs.") from error

        is_one_row = signature == "serving_default" and len(texts["text"]) == 1
        if is_one_row and len(texts["text"][0]) > LONG_TEXT_CHARACTERS:
            profile = JobProfile.model_validate_json(read_file(f"{self._folder}/{MANIFEST}"))
            return task_for(profile).head.predict_long_text(call, texts)
        return call(texts)


# Keeping one model at a time bounds the memory of a worker that scores several in turn.
_cached = functools.lru_cache(maxsize=1)(SavedModel)


def load(folder: str) -> tf.Module:
    return _cached(folder).module


def predict(folder: str, texts: TextColumns, signature: str = "serving_default") -> Predictions:
    return _cached(folder).predict(texts, signature)


def signature_definitions(folder: str) -> dict[str, Any]:
    """Returns the SignatureDefs as TF Serving prints them in a model's metadata."""
    options = {"preserving_proto_field_name": True, "always_print_fields_with_no_presence": True}
    signatures = meta_graph(folder).signature_def
    return {name: json_format.MessageToDict(signature, **options) for name, signature in signatures.items()}


def predict_many(folder: str, texts: TextColumns, signature: str = "serving_default") -> Predictions:
    """Returns the predictions for any number of rows, computed in chunks."""
    return predict_in_chunks(functools.partial(predict, folder, signature=signature), texts)


def latency_ms(folder: str, texts: TextColumns) -> float:
    """Returns the median time of a call with one row, over rows spaced evenly through `texts`."""
    seconds = []
    for row in np.linspace(0, len(texts["text"]) - 1, _TIMED_CALLS).astype(int):
        started = time.perf_counter()
        predict(folder, {name: [column[row]] for name, column in texts.items()})
        seconds.append(time.perf_counter() - started)
    return 1000 * float(np.median(seconds))
