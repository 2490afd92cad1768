"""`bertline predict`: makes predictions for texts on the command line or standard input, or for a file."""

from __future__ import annotations

import argparse
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

from common.console import Console
from common.errors import InputError
from common.storage import on_disk
from registry.versions import MODEL_FILES, Manifest, find_version, read_verified

_BATCH_LINES = 256


def main(arguments: argparse.Namespace, console: Console) -> int:
    stored_version = find_version(arguments.model)
    manifest = read_verified(stored_version, MODEL_FILES)
    if bool(arguments.input) != bool(arguments.output) or (arguments.input and arguments.texts):
        raise InputError("Give either texts, or both --input FILE and --output FILE.")
    with console.temporary_log(), on_disk(stored_version) as version:
        if arguments.input:
            from pipeline.beam.bulk_predict import score_file

            count = score_file(version, manifest, arguments)
            console.say(f"Scored {count:,} rows into {arguments.output}")
        else:
            rows = _input_rows(arguments.texts, len(manifest["inputs"]))
            _print_predictions(version, manifest, rows, arguments.explain, console)
    return 0


def _input_rows(texts: list[str], texts_per_row: int) -> Iterator[list[bytes]]:
    if len(texts) % texts_per_row:
        raise InputError(f"This model reads pairs, so give texts two at a time, not {len(texts)}.")
    if texts:
        return (
            [*map(os.fsencode, texts[start : start + texts_per_row])]
            for start in range(0, len(texts), texts_per_row)
        )
    if sys.stdin.isatty():
        raise InputError("Give some texts, pipe lines in, or use --input FILE --output FILE.")
    return (_split_line(number, line, texts_per_row) for number, line in enumerate(sys.stdin.buffer, 1))


def _split_line(number: int, line: bytes, texts_per_row: int) -> list[bytes]:
    line = line.rstrip(b"\r\n")
    texts = line.split(b"\t") if texts_per_row > 1 else [line]
    if len(texts) != texts_per_row:
        raise InputError(
            f"Standard input, line {number}: this model reads pairs, so give two tab-separated texts."
        )
    return texts


def _print_predictions(
    version: Path, manifest: Manifest, rows: Iterator[list[bytes]], with_explanations: bool, console: Console
) -> None:
    from models.inference.explanation import explain
    from models.inference.predictor import in_chunks, predict
    from models.tasks import task_for

    task, inputs = task_for(manifest), manifest["inputs"]
    for batch in itertools.batched(rows, _BATCH_LINES, strict=False):
        chunks = in_chunks(dict(zip(inputs, zip(*batch, strict=True), strict=True)))
        predictions = (
            prediction for chunk, _ in chunks for prediction in task.answers(predict(str(version), chunk))
        )
        for row, prediction in zip(batch, predictions, strict=True):
            texts = {name: text.decode(errors="replace") for name, text in zip(inputs, row, strict=True)}
            if with_explanations:
                prediction["explanation"] = explain(
                    task, str(version), texts, manifest["tokens"]["max_length"]
                )
            console.result(json.dumps({**texts, **prediction}, ensure_ascii=False))
