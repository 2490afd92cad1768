"""Compares the time and accuracy of `bertline run`, with defaults, with a tuned PyTorch script's."""

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import Case, example_options, print_row, run_peer
from benchmarks.processes import BERTLINE, Finished, measure
from models.hardware import detect_hardware
from preprocessing.features import LABEL

# The peer's learning rate and epochs. docs/benchmarks.md says how they were found.
TUNED = {"banking77": (2e-4, 5), "sst2": (1e-4, 4)}


def report(arguments: argparse.Namespace) -> None:
    columns = ("Test accuracy", "Seconds (ratio)", "Of which fixed", "Calibration error", "Peak GB")
    print_row("Whole job", *columns, heading=True)
    for name, (rate, epochs) in TUNED.items():
        runs = [run(name, arguments, f"{name}-0")]
        peer = tune_peer(name, arguments, rate, epochs)
        seeds = range(1, arguments.seeds if name == "banking77" else 1)
        runs += [run(name, arguments, f"{name}-{seed}", f"--set=seed={seed}") for seed in seeds]
        seconds = np.mean([finished.seconds for finished, _ in runs])
        print_row(
            f"{name}, Bertline",
            ", ".join(f"{summary['metrics']['accuracy']:.2%}" for _, summary in runs),
            f"{seconds:.0f} ({peer['finished'].seconds / seconds:.2f})",
            f"{np.mean([_fixed_seconds(*item) for item in runs]):.1f}",
            ", ".join(f"{summary['metrics']['ece']:.3f}" for _, summary in runs),
            f"{max(finished.gigabytes for finished, _ in runs):.1f}",
        )
        theirs = peer["finished"]
        cells = (f"{peer['test']:.2%}", f"{theirs.seconds:.0f}", "", "", f"{theirs.gigabytes:.1f}")
        print_row(f"{name}, {peer['versions']}", *cells)


def run(
    name: str, arguments: argparse.Namespace, out: str, *options: str, again: bool = False
) -> tuple[Finished, dict[str, Any]]:
    folder = Path(arguments.work, out)
    if folder.exists() and not again:
        raise SystemExit(f"{folder} exists, and its cache would shorten the time. Give a new --work folder.")
    command = [BERTLINE, "run", *example_options(name, arguments.data), "--out", folder, "--json", *options]
    finished = measure(command)
    return finished, json.loads(finished.output)


def banking_model(arguments: argparse.Namespace) -> Path:
    """Returns the output folder of the first Banking77 run, and does that run if it is missing."""
    out = Path(arguments.work, "banking77-0").absolute()
    if not out.exists():
        run("banking77", arguments, out.name)
    return out


def tune_peer(name: str, arguments: argparse.Namespace, rate: float, epochs: int) -> dict[str, Any]:
    """Fine-tunes in PyTorch on the whole training file, including any rows that we hold out to validate."""
    case = Case(name, arguments.data)
    splits = {split: table.to_pydict() for split, table in case.dataset.splits.items()}
    if not case.settings.validation_data:
        held_out = splits.pop("validation")
        splits["train"] = {key: values + held_out[key] for key, values in splits["train"].items()}
    data = {split: rows["text"] for split, rows in splits.items()}
    data |= {
        f"{split}_targets": np.searchsorted(case.task.labels, rows[LABEL]) for split, rows in splits.items()
    }
    precision = detect_hardware(case.settings, case.checkpoint.architecture.width).dtype.name
    return run_peer(
        arguments.peer,
        "fine_tune",
        case.checkpoint.folder,
        rate=rate,
        epochs=epochs,
        precision=precision,
        **data,
    )


def _fixed_seconds(finished: Finished, summary: dict[str, Any]) -> float:
    """Returns the seconds spent outside training and Predict. They include the export and the report."""
    return finished.seconds - float(summary["training"]["seconds"] + summary["seconds"]["predict"])
