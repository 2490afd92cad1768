"""`bertline predict`: texts from the command line or standard input, or a whole table."""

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
    stored = find_version(arguments.model)
    manifest = read_verified(stored, MODEL_FILES)
    if bool(arguments.input) != bool(arguments.output) or (arguments.input and arguments.texts):
        raise InputError("Give texts, or else both --input FILE and --output FILE.")
    with console.temporary_log(), on_disk(stored) as version:
        if arguments.input:
            from pipeline.beam.bulk_predict import score_file

            count = score_file(version, manifest, arguments)
            console.say(f"Scored {count:,} rows into {arguments.output}")
        else:
            rows = _rows(arguments.texts, len(manifest["inputs"]))
            _answer(version, manifest, rows, arguments.explain, console)
    return 0


def _rows(texts: list[str], width: int) -> Iterator[list[bytes]]:
    if len(texts) % width:
        raise InputError(f"This model reads pairs, so give texts two at a time, not {len(texts)}.")
    if texts:
        return ([*map(os.fsencode, texts[start : start + width])] for start in range(0, len(texts), width))
    if sys.stdin.isatty():
        raise InputError("Give some texts, pipe lines in, or use --input FILE --output FILE.")
    return (_split_line(number, line, width) for number, line in enumerate(sys.stdin.buffer, 1))


def _split_line(number: int, line: bytes, width: int) -> list[bytes]:
    line = line.rstrip(b"\r\n")
    texts = line.split(b"\t") if width > 1 else [line]
    if len(texts) != width:
        raise InputError(
            f"Standard input, line {number}: this model reads pairs, so give two texts with a tab between."
        )
    return texts


def _answer(
    version: Path, manifest: Manifest, rows: Iterator[list[bytes]], explained: bool, console: Console
) -> None:
    from models.inference.explanation import explain
    from models.inference.predictor import in_chunks, predict
    from models.tasks import task_for

    task, inputs = task_for(manifest), manifest["inputs"]
    for batch in itertools.batched(rows, _BATCH_LINES, strict=False):
        chunks = in_chunks(dict(zip(inputs, zip(*batch, strict=True), strict=True)))
        answers = (answer for chunk, _ in chunks for answer in task.answers(predict(str(version), chunk)))
        for row, answer in zip(batch, answers, strict=True):
            texts = {name: text.decode(errors="replace") for name, text in zip(inputs, row, strict=True)}
            if explained:
                answer["explanation"] = explain(task, str(version), texts, manifest["tokens"]["max_length"])
            console.result(json.dumps({**texts, **answer}, ensure_ascii=False))
