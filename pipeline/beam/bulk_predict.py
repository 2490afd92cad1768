"""Scores a table on Beam, keeping its columns and its order."""

from __future__ import annotations

import argparse
import heapq
import itertools
import json
import os
import tempfile
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.errors import InputError
from common.progress import log, progress
from common.spreadsheet import write_rows
from pipeline.beam.settings import listen_on_loopback_only
from pipeline.settings import PredictSettings, parse_assignments, validated
from preprocessing.reading.columns import find_column, text_columns
from preprocessing.reading.tables import Table
from registry.versions import Manifest

_SEPARATORS = {".csv": ",", ".tsv": "\t", ".jsonl": None}
_EXPLAINING_WORDS = 5


def score_file(version: Path, manifest: Manifest, arguments: argparse.Namespace) -> int:
    """Returns the number of rows. The output appears whole or not at all."""
    settings, output = validated(PredictSettings, parse_assignments(arguments.set)), Path(arguments.output)
    if output.suffix.lower() not in _SEPARATORS:
        raise InputError(f"--output {output}: the name must end in one of {', '.join(_SEPARATORS)}.")
    if output.resolve() == Path(arguments.input).resolve():
        raise InputError("--output names the input file. Give another name.")
    from models.tasks import task_for

    task, count = task_for(manifest), len(manifest["inputs"])
    trained_on = [name for name in manifest["data"]["columns"]["text"][:count] if not name.isdecimal()]
    # "text" needs no naming, and naming it would have a .txt file taken for a table.
    table = task.label_reader.read(
        arguments.input, settings, arguments.text or trained_on * (trained_on != ["text"])
    )
    if table.skipped:
        first = table.skipped[0]
        raise InputError(
            f"{first.file}, line {first.line}: {first.reason}. Nothing was scored; correct that row."
        )
    for note in table.notes:
        log.info("%s", note)
    named = arguments.text or (trained_on if all(find_column(table, name) for name in trained_on) else [])
    columns = text_columns(table, named, count)

    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=output.parent, prefix=".bertline-")
    except OSError as error:
        raise InputError(f"--output {output}: cannot write there: {error.strerror}.") from error
    with scratch:
        partial, separator = Path(scratch.name) / "output", _SEPARATORS[output.suffix.lower()]
        with partial.open("w", encoding="utf-8", newline="") as file:
            texts = {
                name: table.columns[column].to_pylist()
                for name, column in zip(manifest["inputs"], columns, strict=True)
            }
            added: Iterator[dict[str, list[Any]]] = map(
                task.columns, _predictions(version, texts, settings, scratch.name)
            )
            if arguments.explain:
                added = _explained(added, version, manifest, texts)
            for number, chunk in enumerate(_beside(table, added)):
                rows = zip(*chunk.values(), strict=True)
                if separator:
                    write_rows(file, rows if number else [chunk, *rows], separator)
                else:
                    file.writelines(
                        json.dumps(dict(zip(chunk, row, strict=True)), ensure_ascii=False) + "\n"
                        for row in rows
                    )
        os.replace(partial, output)
    return table.columns.num_rows


def _beside(table: Table, chunks: Iterator[dict[str, list[Any]]]) -> Iterator[dict[str, list[Any]]]:
    """The table's columns and the task's, a chunk of rows at a time."""
    start = 0
    for added in chunks:
        count = len(next(iter(added.values())))
        chunk = table.columns.slice(start, count).to_pydict()
        for name, values in added.items():
            # A file that was scored before keeps its earlier answers.
            while name in chunk:
                name += "_new"
            chunk[name] = values
        start += count
        yield chunk


def _explained(
    chunks: Iterator[dict[str, list[Any]]], version: Path, manifest: Manifest, texts: dict[str, list[str]]
) -> Iterator[dict[str, list[Any]]]:
    from models.inference.explanation import explain
    from models.tasks import task_for

    task, total = task_for(manifest), len(texts["text"])

    def strongest(row: int) -> list[dict[str, Any]]:
        progress("explaining", row + 1, total)
        own = {name: column[row] for name, column in texts.items()}
        return explain(task, str(version), own, manifest["tokens"]["max_length"])[:_EXPLAINING_WORDS]

    # The longest row comes before any scoring, so that whatever cannot be explained is refused at once.
    for row in heapq.nlargest(
        1, range(total), lambda row: max(len(column[row]) for column in texts.values())
    ):
        try:
            strongest(row)
        except InputError as error:
            raise InputError(
                f"Row {row + 1:,} cannot be explained, so nothing was scored: {error}"
            ) from error
    explanations = map(strongest, range(total))
    for chunk in chunks:
        yield chunk | {"explanation": list(itertools.islice(explanations, len(next(iter(chunk.values())))))}


def _predictions(version: Path, texts: Any, settings: PredictSettings, scratch: str) -> Iterator[Any]:
    from components.scoring import score_on_beam

    listen_on_loopback_only()
    if not settings.scratch:
        yield from score_on_beam(str(version), texts, settings.beam_options(), os.path.abspath(scratch))
        return
    from tfx.utils import io_utils

    # Workers on other machines find the model and the rows there.
    shared = os.path.join(
        settings.scratch if "://" in settings.scratch else os.path.abspath(settings.scratch),
        f"bertline-{uuid.uuid4().hex}",
    )
    model = os.path.join(shared, "model")
    io_utils.copy_dir(str(version), model)
    try:
        yield from score_on_beam(model, texts, settings.beam_options(), shared)
    finally:
        io_utils.delete_dir(shared)
