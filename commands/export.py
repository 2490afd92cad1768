"""`bertline export`: a version in another format, written only if it answers as the SavedModel does."""

from __future__ import annotations

import argparse
import functools
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common.console import Console
from common.errors import InputError
from common.storage import on_disk
from preprocessing.features import LABEL, NEAR_COPY_KEY
from preprocessing.settings import DataSettings
from registry.versions import find_version, read_verified, split_by

if TYPE_CHECKING:
    from models.export.portable import PortableModel

_MOST_ROWS = 4000
_TOLERANCE = 1e-3
# The tokenizers' stated differences touch about one line in 20,000.
_LEAST_TOKENIZED_ALIKE = 0.995


def main(arguments: argparse.Namespace, console: Console) -> int:
    stored, output = find_version(arguments.model), Path(arguments.output).absolute()
    read_verified(stored)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {output} exists already. Name a new or empty folder.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=output.parent, prefix=".bertline-")
    except OSError as error:
        raise InputError(f"--output {output}: cannot write there: {error.strerror}.") from error
    with console.temporary_log(), on_disk(stored) as version, scratch:
        from models.export.portable import PortableModel

        model, staged = PortableModel.of(version), Path(scratch.name, "export")
        description = model.task.transformers_config(model.validation)
        rows = _test_rows(model, arguments.test_data)
        runnable = _write(model, arguments.format, staged, description)
        findings, fault = _compare(model, runnable, staged, rows, arguments)
        if not fault:
            staged.rename(output)
    summary = {"status": "rejected" if fault else "written", "reasons": [fault] if fault else [], **findings}
    metric = model.task.primary_metric
    sentence = (
        f"On {findings['rows']:,} test rows its {metric} is {findings['exported'][metric]:.1%}, and the "
        f"SavedModel's {findings['saved_model'][metric]:.1%}."
    )
    heading = f"Nothing was written: {fault}" if fault else f"Wrote {output}"
    console.result(json.dumps(summary) if arguments.json else f"{heading}\n{sentence}")
    return 3 if fault else 0


def _test_rows(model: PortableModel, test_data: str | None) -> dict[str, list[Any]]:
    """The test split of the files that the version names, as they are now, less what it was trained on."""
    from evaluation.judged_model import JudgedModel
    from preprocessing.datasets.dataset import read_dataset, read_held_out
    from preprocessing.datasets.near_copies import distinct_rows
    from preprocessing.labels.base import take

    recorded, label_reader = (
        model.manifest["settings"] | {"slices": (), "unlabelled_data": None},
        model.task.label_reader,
    )
    settings = DataSettings(
        **{name: recorded[name] for name in DataSettings.model_fields if name in recorded}
    )
    if test_data:
        table, _, _ = read_held_out(test_data, settings, label_reader)
    else:
        try:
            table = read_dataset(settings, label_reader, split_by=split_by(model.manifest)).splits["test"]
        except InputError as error:
            raise InputError(f"The model's data cannot be read, so give --test-data FILE. {error}") from error
    rows = table.to_pydict()
    unseen = take(
        rows, np.flatnonzero(~JudgedModel.on_disk(model.source.path, model.manifest).has_seen(rows))
    )
    if not unseen[LABEL]:
        raise InputError("The model was trained on every test row. Give other rows with --test-data FILE.")
    distinct = distinct_rows(np.array(unseen[NEAR_COPY_KEY]), label_reader.codes(unseen[LABEL]))
    return take(unseen, np.random.default_rng(0).permutation(distinct)[:_MOST_ROWS])


def _write(model: PortableModel, kind: str, folder: Path, description: dict[str, Any]) -> Path:
    """Returns an ONNX file that computes what the folder holds."""
    from models.export import huggingface, onnx_graph
    from models.export.tokenizer_files import write_json, write_tokenizer

    folder.mkdir()
    write_tokenizer(model, folder)
    aside, inside = folder.with_name("float32.onnx"), folder / "model.onnx"
    if kind == "huggingface":
        huggingface.write_weights(model, folder)
        onnx_graph.write_onnx(huggingface.read_back(model, folder), aside)
        huggingface.complete(model, folder)
        return aside
    write_json(folder / "config.json", description)
    onnx_graph.write_onnx(model, inside if kind == "onnx" else aside)
    if kind == "onnx-int8":
        onnx_graph.quantize(aside, inside)
    return inside


def _compare(
    model: PortableModel,
    runnable: Path,
    folder: Path,
    rows: dict[str, list[Any]],
    arguments: argparse.Namespace,
) -> tuple[dict[str, Any], str | None]:
    from models.export import parity
    from models.inference import predictor

    task = model.task.with_positive_class(model.manifest["settings"].get("positive_class"))
    version = str(model.source.path)
    saved = task.predict(functools.partial(predictor.predict_many, version), rows)
    exported = task.predict(parity.OnnxModel(model, runnable).ask, rows)
    texts = {name: rows[name] for name in model.manifest["inputs"]}
    alike = parity.share_tokenized_alike(version, folder / "tokenizer.json", texts)
    difference = parity.largest_difference(saved, exported)
    loss = float(np.mean(task.row_scores(saved, rows) - task.row_scores(exported, rows)))
    findings = {
        "rows": len(rows[LABEL]),
        "positive_class": task.positive_class,
        "saved_model": task.metrics(saved, rows),
        "exported": task.metrics(exported, rows),
        "largest_difference": difference,
    }
    if alike < _LEAST_TOKENIZED_ALIKE:
        return findings, f"its tokenizer gives other ids for {1 - alike:.1%} of the rows."
    rounded = (
        arguments.format == "onnx-int8" or model.manifest["settings"].get("serving_precision") == "bfloat16"
    )
    if not rounded and not difference <= _TOLERANCE:
        return findings, f"its outputs differ from the SavedModel's by up to {difference:.2g}."
    if not loss <= arguments.max_loss:
        return (
            findings,
            f"it loses {100 * loss:.1f} points, and --max-loss allows {100 * arguments.max_loss:g}.",
        )
    return findings, None
