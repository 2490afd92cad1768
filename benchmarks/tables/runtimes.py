"""Serves raw text in each runtime. Each imports only its own libraries, so that peak memory is comparable."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from preprocessing.features import TEXT_COLUMNS

type Rows = Sequence[tuple[str, ...]]


def onnx_runtime(path: Path, tokenizer_file: Path, is_bi_encoder: bool = False) -> Callable[[Rows], Any]:
    import onnxruntime
    import tokenizers

    options = onnxruntime.SessionOptions()
    # Otherwise its idle threads would keep spinning while the next implementation runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    tokenizer = tokenizers.Tokenizer.from_file(tokenizer_file).compile()
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

    def encode(texts: Sequence[Any]) -> Any:
        encodings = tokenizer.encode_batch(texts)
        return session.run(
            None, {name: np.array([getattr(item, key) for item in encodings]) for name, key in fields.items()}
        )

    def run(rows: Rows) -> Any:
        columns = list(zip(*rows, strict=True))
        return [encode(list(texts)) for texts in (columns if is_bi_encoder or len(columns) == 1 else [rows])]

    return run


def saved_model(path: Path) -> Callable[[Rows], Any]:
    import tensorflow as tf
    import tensorflow_text  # noqa: F401 - registers the tokenizer's op

    model = tf.saved_model.load(str(path))

    def run(rows: Rows) -> Any:
        columns = map(tf.constant, zip(*rows, strict=True))
        return model.signatures["serving_default"](**dict(zip(TEXT_COLUMNS, columns, strict=False)))

    return run


def stored_runtime(path: Path) -> Callable[[Rows], Any]:
    from models.inference.model import load_once

    model = load_once(str(path), "auto")
    return lambda rows: model.predict(_columns(rows))


def over_http(url: str) -> Callable[[Rows], Any]:
    import http.client
    import urllib.parse

    import orjson

    address = urllib.parse.urlsplit(url)
    connection = http.client.HTTPConnection(address.netloc)

    def run(rows: Rows) -> Any:
        connection.request("POST", f"{address.path}:predict", orjson.dumps({"inputs": _columns(rows)}))
        return orjson.loads(connection.getresponse().read())["outputs"]

    return run


def _columns(rows: Rows) -> dict[str, Sequence[str]]:
    return dict(zip(TEXT_COLUMNS, zip(*rows, strict=True), strict=False))
