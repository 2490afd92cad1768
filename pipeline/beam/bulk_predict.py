"""Makes predictions for a file on Beam, keeping its columns and row order."""

import argparse
import functools
import heapq
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from common.errors import InputError
from common.progress import log, progress
from common.spreadsheet import write_rows
from common.storage import copy_folder, is_remote, scratch_folder
from models.inference.explanation import explain
from models.inference.model import LoadedModel, decoder_for, load_once, predict_with
from pipeline.beam.settings import listen_on_loopback_only
from pipeline.settings import PredictSettings, parse_assignments, validated
from preprocessing.labels.by_task import label_reader_for
from preprocessing.reading.columns import find_column, text_columns
from preprocessing.reading.rows import Table
from registry.records import Manifest

_DELIMITERS = {".csv": ",", ".tsv": "\t", ".jsonl": None}
_EXPLANATION_WORDS = 5

type Columns = dict[str, list[Any]]


def score_file(version: Path, manifest: Manifest, arguments: argparse.Namespace) -> int:
    """Writes the output file atomically, and returns the number of rows."""
    settings, output = validated(PredictSettings, parse_assignments(arguments.set)), Path(arguments.output)
    if output.suffix.lower() not in _DELIMITERS:
        raise InputError(f"--output {output}: the name must end in one of {', '.join(_DELIMITERS)}.")
    if output.resolve() == Path(arguments.input).resolve():
        raise InputError("--output names the input file. Give another name.")
    label_reader, text_count = label_reader_for(manifest.task), len(manifest.inputs)
    recorded_columns = manifest.data.columns.text[:text_count]
    training_columns = [name for name in recorded_columns if not name.isdecimal()]
    # A column called "text" is found anyway, and asking for it would make a .txt file parse as a table.
    expected_columns = [] if training_columns == ["text"] else training_columns
    table = label_reader.read(arguments.input, settings, arguments.text or expected_columns)
    if table.skipped:
        first = table.skipped[0]
        raise InputError(
            f"{first.file}, line {first.line}: {first.reason}. Nothing was scored; correct that row."
        )
    for note in table.notes:
        log.info("%s", note)
    has_training_columns = not arguments.text and all(find_column(table, name) for name in training_columns)
    column_names = arguments.text or (training_columns if has_training_columns else [])
    columns = text_columns(table, column_names, text_count)

    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=output.parent, prefix=".bertline-")
    except OSError as error:
        raise InputError(f"--output {output}: cannot write there: {error.strerror}.") from error
    with scratch:
        partial, delimiter = Path(scratch.name) / "output", _DELIMITERS[output.suffix.lower()]
        with partial.open("w", encoding="utf-8", newline="") as file:
            texts = {
                name: table.columns[column].to_pylist()
                for name, column in zip(manifest.inputs, columns, strict=True)
            }
            predictions = _predict_on_beam(version, arguments.runtime, texts, settings, scratch.name)
            outputs: Iterator[Columns] = map(decoder_for(manifest).to_columns, predictions)
            if arguments.explain:
                outputs = _with_explanations(outputs, load_once(str(version), arguments.runtime), texts)
            for chunk_index, chunk in enumerate(_join_input_columns(table, outputs)):
                rows = zip(*chunk.values(), strict=True)
                if delimiter:
                    write_rows(file, rows if chunk_index else [chunk, *rows], delimiter)
                else:
                    file.writelines(
                        json.dumps(dict(zip(chunk, row, strict=True)), ensure_ascii=False) + "\n"
                        for row in rows
                    )
        os.replace(partial, output)
    return len(table.columns)


def _join_input_columns(table: Table, chunks: Iterator[Columns]) -> Iterator[Columns]:
    """Yields each chunk of predictions together with the input's columns for the same rows."""
    start = 0
    for outputs in chunks:
        count = len(next(iter(outputs.values())))
        chunk = table.columns.slice(start, count).to_pydict()
        for name, values in outputs.items():
            # A file that was scored before keeps its earlier predictions.
            while name in chunk:
                name += "_new"
            chunk[name] = values
        start += count
        yield chunk


def _with_explanations(chunks: Iterator[Columns], model: LoadedModel, texts: Columns) -> Iterator[Columns]:
    total = len(texts["text"])

    def top_words(row: int) -> list[dict[str, Any]]:
        progress("explaining", row + 1, total)
        row_texts = {name: column[row] for name, column in texts.items()}
        return explain(model, row_texts)[:_EXPLANATION_WORDS]

    def longest_text(row: int) -> int:
        return max(len(column[row]) for column in texts.values())

    # The longest row is tried first, so that a text too long to explain fails before any scoring.
    for row in heapq.nlargest(1, range(total), longest_text):
        try:
            top_words(row)
        except InputError as error:
            raise InputError(
                f"Row {row + 1:,} cannot be explained, so nothing was scored: {error}"
            ) from error
    explanations = map(top_words, range(total))
    for chunk in chunks:
        yield chunk | {"explanation": list(itertools.islice(explanations, len(next(iter(chunk.values())))))}


def _predict_on_beam(
    version: Path, runtime: str, texts: Columns, settings: PredictSettings, scratch: str
) -> Iterator[Any]:
    from components.scoring import score_on_beam

    def score(model: str, folder: str) -> Iterator[Any]:
        predict = functools.partial(predict_with, model, runtime)
        return score_on_beam(predict, texts, settings.beam_options(), folder)

    listen_on_loopback_only()
    if not settings.scratch:
        yield from score(str(version), os.path.abspath(scratch))
        return
    # Workers on other machines read the model and the rows from this folder.
    parent = settings.scratch if is_remote(settings.scratch) else os.path.abspath(settings.scratch)
    with scratch_folder(parent) as shared_folder:
        model = os.path.join(shared_folder, "model")
        copy_folder(str(version), model)
        yield from score(model, shared_folder)
