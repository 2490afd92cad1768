"""Compares the time and test score of `bertline run` with those of two PyTorch recipes."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from benchmarks.common import ENCODERS, dataset_of, example_options, print_row, run_peer, settings_of
from benchmarks.other_sets import OTHER_SETS
from benchmarks.processes import BERTLINE, Finished, measure
from models.hardware import detect_hardware
from models.preparation import PreparedDataset, text_columns
from preprocessing.features import LABEL
from preprocessing.labels.spans import spans_in

SETS = ("banking77", "sst2", "stsb", "toxic", "sick", "emotion", "irony", "atis")
# The peer's learning rates and epochs: the defaults of transformers' Trainer, and its best on Banking77.
_RECIPES = ((5e-5, 3), (2e-4, 5))
_METRICS = {"classification": "accuracy", "regression": "pearson", "multilabel": "micro_f1", "tagging": "f1"}


def report(arguments: argparse.Namespace) -> None:
    recipes = (f"PyTorch, {epochs} epochs" for _, epochs in _RECIPES)
    columns = ("Bertline", *recipes, "Difference", "Ratio", "Fixed cost", "Peak GB: ours, theirs")
    print_row("Set, metric", *columns, heading=True)
    encoder = ENCODERS.get(arguments.encoder, arguments.encoder)
    for name in arguments.sets or SETS:
        runs = [
            run(name, arguments, f"{name}-{seed}", f"--encoder={encoder}", f"--set=seed={seed}")
            for seed in range(arguments.seeds)
        ]
        prepared = prepare(name, arguments, encoder)
        metric = _METRICS[prepared.settings.task]
        peers = [_run_recipe(prepared, arguments.peer, *recipe) for recipe in _RECIPES]
        best = max(peers, key=lambda peer: peer["score"])
        score = np.mean([summary["metrics"][metric] for _, summary in runs])
        seconds = np.mean([finished.seconds for finished, _ in runs])
        print_row(
            f"{name}, {metric}",
            f"{100 * score:.1f} in {seconds:.0f} s",
            *(f"{100 * peer['score']:.1f} in {peer['finished'].seconds:.0f} s" for peer in peers),
            f"{100 * (score - best['score']):+.1f}",
            f"{best['finished'].seconds / seconds:.2f}",
            f"{np.mean([_fixed_seconds(*item) for item in runs]):.0f} s",
            f"{max(finished.gigabytes for finished, _ in runs):.1f}, {best['finished'].gigabytes:.1f}",
        )
    print(f"\nThe peer is {best['versions']}.")


def prepare(name: str, arguments: argparse.Namespace, encoder: str) -> PreparedDataset:
    settings = settings_of(_options(name, arguments), encoder)
    return PreparedDataset(dataset_of(settings), settings)


def _options(name: str, arguments: argparse.Namespace) -> list[str]:
    if name not in OTHER_SETS:
        return example_options(name, arguments.data)
    config = Path(arguments.work, f"{name}-data", "settings.yaml").absolute()
    config.parent.mkdir(exist_ok=True)
    config.write_text(json.dumps(OTHER_SETS[name](arguments.data.absolute(), config.parent)))
    return [str(config)]


def run(
    name: str, arguments: argparse.Namespace, out: str, *options: str, again: bool = False
) -> tuple[Finished, dict[str, Any]]:
    folder = Path(arguments.work, out)
    if folder.exists() and not again:
        raise SystemExit(f"{folder} exists, and its cache would shorten the time. Give a new --work folder.")
    finished = measure([BERTLINE, "run", *_options(name, arguments), "--out", folder, "--json", *options])
    return finished, json.loads(finished.output)


def trained_model(name: str, arguments: argparse.Namespace) -> Path:
    """Returns the output folder of a set's first run on MiniLM, and does that run if it is missing."""
    out = Path(arguments.work, f"{name}-0").absolute()
    if not out.exists():
        run(name, arguments, out.name, f"--encoder={ENCODERS['MiniLM']}")
    return out


def _run_recipe(prepared: PreparedDataset, python: str, rate: float, epochs: int) -> dict[str, Any]:
    """Fine-tunes in PyTorch on the whole training file, including any rows that we hold out to validate."""
    splits, task, settings = prepared.dataset.splits, prepared.task, prepared.settings
    has_own_validation = any(file.role == "validation" for file in prepared.dataset.report.files)
    train = pa.concat_tables([splits["train"], *([] if has_own_validation else [splits["validation"]])])
    outputs = {"tagging": 2 * len(task.labels) + 1, "regression": 1}.get(settings.task, len(task.labels))
    job = {
        name: {"texts": text_columns(table), "targets": _targets(prepared, table[LABEL].to_pylist())}
        for name, table in (("train", train), ("test", splits["test"]))
    }
    precision = detect_hardware(settings, prepared.checkpoint.architecture.width).dtype.name
    recipe = {"outputs": outputs, "rate": rate, "epochs": epochs, "precision": precision}
    folder = prepared.checkpoint.folder
    return run_peer(python, settings.task, folder, script="peer_job.py", job=json.dumps(job | recipe))


def _targets(prepared: PreparedDataset, labels: list[str]) -> Any:
    if prepared.settings.task == "tagging":
        # A type that is only in the test file gets a number that no prediction has.
        numbers = {name: number for number, name in enumerate(prepared.task.labels)}
        return [
            [(start, end, numbers.get(name, len(numbers))) for start, end, name in spans_in(label)]
            for label in labels
        ]
    targets = prepared.task.objective.targets(labels)
    return (targets if prepared.settings.task == "classification" else targets.astype(float)).tolist()


def _fixed_seconds(finished: Finished, summary: dict[str, Any]) -> float:
    """Returns the seconds spent outside training and Predict. They include the export and the report."""
    return finished.seconds - float(summary["training"]["seconds"] + summary["seconds"]["predict"])
