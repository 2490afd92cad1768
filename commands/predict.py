"""`bertline predict`: makes predictions for texts on the command line or standard input, or for a file."""

import argparse
import itertools
import json
import os
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from common.console import Console
from common.errors import InputError
from common.storage import local_folder
from models.inference.chunks import split_into_chunks
from models.inference.explanation import explain
from models.inference.model import RUNTIME_FILES, LoadedModel
from registry.versions import find_version, read_verified

_BATCH_LINES = 256


def main(arguments: argparse.Namespace, console: Console) -> int:
    stored_version = find_version(arguments.model)
    manifest = read_verified(stored_version, RUNTIME_FILES)
    if bool(arguments.input) != bool(arguments.output) or (arguments.input and arguments.texts):
        raise InputError("Give either texts, or both --input FILE and --output FILE.")
    with console.temporary_log(), local_folder(stored_version) as version:
        if arguments.input:
            from pipeline.beam.bulk_predict import score_file

            count = score_file(version, manifest, arguments)
            console.say(f"Scored {count:,} rows into {arguments.output}")
        elif arguments.json_requests:
            model = LoadedModel(str(version), manifest, arguments.runtime)
            _serve_requests(str(stored_version), model, console)
        else:
            rows = _input_rows(arguments.texts, len(manifest.inputs))
            model = LoadedModel(str(version), manifest, arguments.runtime)
            for prediction in _predictions(model, rows, arguments.explain):
                console.result(json.dumps(prediction, ensure_ascii=False))
    return 0


def _serve_requests(name: str, model: LoadedModel, console: Console) -> None:
    """Serves `bertline.load`: describes the model, and then prints predictions for each line of JSON."""
    console.result(json.dumps({"version": name, "inputs": model.manifest.inputs}))
    for request in map(json.loads, sys.stdin):
        rows = ([text.encode(errors="replace") for text in row] for row in request["rows"])
        for prediction in _predictions(model, rows, request["explain"]):
            console.result(json.dumps(prediction))


def _input_rows(texts: list[str], row_size: int) -> Iterator[Sequence[bytes]]:
    if len(texts) % row_size:
        raise InputError(f"This model reads pairs, so give texts two at a time, not {len(texts)}.")
    if texts:
        return itertools.batched(map(os.fsencode, texts), row_size, strict=True)
    if sys.stdin.isatty():
        raise InputError("Give some texts, pipe lines in, or use --input FILE --output FILE.")
    return (_split_line(number, line, row_size) for number, line in enumerate(sys.stdin.buffer, 1))


def _split_line(number: int, line: bytes, row_size: int) -> list[bytes]:
    line = line.rstrip(b"\r\n")
    texts = line.split(b"\t") if row_size > 1 else [line]
    if len(texts) != row_size:
        raise InputError(
            f"Standard input, line {number}: this model reads pairs, so give two tab-separated texts."
        )
    return texts


def _predictions(
    model: LoadedModel, rows: Iterator[Sequence[bytes]], with_explanations: bool
) -> Iterator[dict[str, Any]]:
    inputs = model.manifest.inputs
    for batch in itertools.batched(rows, _BATCH_LINES, strict=False):
        chunks = split_into_chunks(dict(zip(inputs, zip(*batch, strict=True), strict=True)))
        outputs = (model.predict(chunk) for chunk, _ in chunks)
        predictions = itertools.chain.from_iterable(map(model.decoder.to_json_rows, outputs))
        for row, prediction in zip(batch, predictions, strict=True):
            texts = {name: text.decode(errors="replace") for name, text in zip(inputs, row, strict=True)}
            if with_explanations:
                prediction["explanation"] = explain(model, texts)
            yield {**texts, **prediction}
