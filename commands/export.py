"""`bertline export`: writes a version in another format, if its predictions match the SavedModel's."""

from __future__ import annotations

import argparse
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from common.console import Console
from common.errors import InputError
from common.storage import local_folder
from models.inference.decoders import Predictions
from models.inference.model import DEFAULT_SIGNATURE, all_layers_signature
from preprocessing.datasets.dataset import read_dataset, read_held_out
from preprocessing.datasets.near_copies import distinct_rows
from preprocessing.features import LABEL, NEAR_COPY_KEY
from preprocessing.labels.base import Rows, take_rows
from preprocessing.settings import DataSettings
from registry.records import Manifest
from registry.versions import find_version, read_verified

if TYPE_CHECKING:
    from models.export.portable import PortableModel

_MAX_TEST_ROWS = 4000
_TOLERANCE = 1e-3
# The documented differences between the two tokenizers affect about one text in 20,000.
_MIN_TOKENIZER_AGREEMENT = 0.995


def main(arguments: argparse.Namespace, console: Console) -> int:
    source, output = find_version(arguments.model), Path(arguments.output).absolute()
    manifest = read_verified(source)
    if output.exists() and (not output.is_dir() or any(output.iterdir())):
        raise InputError(f"--output {output} exists already. Name a new or empty folder.")
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=output.parent, prefix=".bertline-")
    except OSError as error:
        raise InputError(f"--output {output}: cannot write there: {error.strerror}.") from error
    with console.temporary_log(), local_folder(source) as version, scratch:
        from models.export.portable import PortableModel

        model, staged = PortableModel.from_version(version), Path(scratch.name, "export")
        config = model.task.head.transformers_config(model.validation)
        rows = _test_rows(model, manifest, arguments.test_data)
        onnx_file = _write(model, arguments.format, staged, config)
        findings, reason = _compare(model, manifest.settings, onnx_file, staged, rows, arguments)
        if not reason:
            staged.rename(output)
    summary = {"status": "rejected" if reason else "written", "reasons": [reason] if reason else []}
    metric = model.task.metrics.primary_metric
    sentence = (
        f"On {findings['rows']:,} test rows its {metric} is {findings['exported'][metric]:.1%}, and the "
        f"SavedModel's is {findings['saved_model'][metric]:.1%}."
    )
    heading = f"Nothing was written: {reason}" if reason else f"Wrote {output}"
    console.result(json.dumps(summary | findings) if arguments.json else f"{heading}\n{sentence}")
    return 3 if reason else 0


def _test_rows(model: PortableModel, manifest: Manifest, test_data: str | None) -> Rows:
    """Returns a sample of the test rows that the model was not trained on, read from the current files."""
    from evaluation.evaluated_model import EvaluatedModel

    recorded = manifest.settings | {"slices": (), "unlabelled_data": None}
    label_reader = model.task.label_reader
    names = [name for name in DataSettings.model_fields if name in recorded]
    settings = DataSettings(**{name: recorded[name] for name in names})
    if test_data:
        table, _, _ = read_held_out(test_data, settings, label_reader)
    else:
        try:
            table = read_dataset(settings, label_reader, split_by=model.manifest.data.split_by).splits["test"]
        except InputError as error:
            raise InputError(f"The model's data cannot be read, so give --test-data FILE. {error}") from error
    rows = table.to_pydict()
    is_seen = EvaluatedModel.on_disk(model.source.path, manifest).has_seen(rows)
    unseen = take_rows(rows, np.flatnonzero(~is_seen))
    if not unseen[LABEL]:
        raise InputError("The model was trained on every test row. Give other rows with --test-data FILE.")
    distinct = distinct_rows(np.array(unseen[NEAR_COPY_KEY]), label_reader.label_codes(unseen[LABEL]))
    return take_rows(unseen, np.random.default_rng(0).permutation(distinct)[:_MAX_TEST_ROWS])


def _write(model: PortableModel, export_format: str, folder: Path, config: dict[str, Any]) -> Path:
    """Writes the export to `folder`, and returns an ONNX file that computes the same outputs."""
    from models.export import huggingface, onnx_graph
    from models.export.tokenizer_files import write_json, write_tokenizer

    folder.mkdir()
    write_tokenizer(model, folder)
    temporary_file, exported_file = folder.with_name("float32.onnx"), folder / "model.onnx"
    if export_format == "huggingface":
        # PyTorch is not installed, so the written weights are checked by running them as ONNX.
        huggingface.write_weights(model, folder)
        onnx_graph.write_onnx(huggingface.read_back(model, folder), temporary_file)
        huggingface.write_head_config(model, folder)
        return temporary_file
    write_json(folder / "config.json", config)
    onnx_graph.write_onnx(model, exported_file if export_format == "onnx" else temporary_file)
    if export_format == "onnx-int8":
        onnx_graph.quantize(temporary_file, exported_file)
    return exported_file


def _compare(
    model: PortableModel,
    settings: dict[str, Any],
    onnx_file: Path,
    folder: Path,
    rows: Rows,
    arguments: argparse.Namespace,
) -> tuple[dict[str, Any], str | None]:
    """Returns the metrics of the export and of the SavedModel, and any reason to reject the export."""
    from models.export import parity
    from models.inference import predictor

    version = str(model.source.path)

    def call_all_layers(texts: Rows, signature: str) -> Predictions:
        # An export has no early exits.
        name = all_layers_signature(model.manifest) if signature == DEFAULT_SIGNATURE else signature
        return predictor.predict_many(version, texts, name)

    metrics = model.task.with_positive_class(settings.get("positive_class")).metrics
    expected = metrics.predict(call_all_layers, rows)
    exported = metrics.predict(parity.OnnxServingGraph(model, onnx_file).predict, rows)
    texts = {name: rows[name] for name in model.manifest.inputs}
    prompt = model.task.objective.subword_options.prompt
    agreement = parity.tokenizer_agreement(version, folder / "tokenizer.json", texts, prompt)
    difference = parity.largest_difference(expected, exported)
    score_drop = float(np.mean(metrics.row_scores(expected, rows) - metrics.row_scores(exported, rows)))
    findings = {
        "rows": len(rows[LABEL]),
        "positive_class": metrics.positive_class,
        "saved_model": metrics.compute(expected, rows),
        "exported": metrics.compute(exported, rows),
        "largest_difference": difference,
    }
    if agreement < _MIN_TOKENIZER_AGREEMENT:
        return findings, f"its tokenizer gives different token ids for {1 - agreement:.1%} of the rows."
    is_low_precision = arguments.format == "onnx-int8" or settings.get("serving_precision") == "bfloat16"
    # The comparisons are negated so that a NaN is rejected too.
    if not is_low_precision and not difference <= _TOLERANCE:
        return findings, f"its outputs differ from the SavedModel's by up to {difference:.2g}."
    if not score_drop <= arguments.max_loss:
        allowed = 100 * arguments.max_loss
        return findings, f"it loses {100 * score_drop:.1f} points, and --max-loss allows {allowed:g}."
    return findings, None
