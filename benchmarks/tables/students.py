"""Times the Banking77 model, its distilled student, their ONNX exports, and bulk prediction."""

import argparse
import csv
import json
from pathlib import Path

from benchmarks.common import Case, print_row
from benchmarks.processes import BERTLINE, Contestant, measure
from benchmarks.scale import write_rows
from benchmarks.tables import runtimes, serving, whole_job
from registry.versions import find_version

_BULK_ROWS, _CALL_ROWS, _CALLS = 100_000, 2048, 5


def report_students(arguments: argparse.Namespace) -> None:
    case = Case("banking77", arguments.data)
    teacher, student = (Path(arguments.work, name).absolute() for name in ("teacher", "student"))
    # The exports have no early exits, so the SavedModels that they are compared with get none.
    for out, options in ((teacher, []), (student, [f"--teacher={teacher}"])):
        if not out.exists():
            whole_job.run("banking77", arguments, out.name, "--set=early_exit=false", *options)
    peer, tokenizer = serving.peer_files(case, "MiniLM", teacher, arguments.peer)
    builds = {
        "the peer": (runtimes.onnx_runtime, peer, tokenizer),
        "the peer, int8": (runtimes.onnx_runtime, serving.in_int8(peer), tokenizer),
    }
    accuracies = {}
    for name, out in (("teacher", teacher), ("student", student)):
        builds[f"{name}, SavedModel"] = (runtimes.saved_model, find_version(str(out)))  # type: ignore[assignment]
        for kind in ("onnx", "onnx-int8"):
            folder = out / kind
            export = [BERTLINE, "export", out, "--format", kind, "--output", folder, "--max-loss=1", "--json"]
            checked = json.loads(measure(export).output)
            builds[f"{name}, {kind}"] = (
                runtimes.onnx_runtime,
                folder / "model.onnx",
                folder / "tokenizer.json",
            )
            accuracies[f"{name}, {kind}"] = f"{checked['exported']['accuracy']:.2%}"
        accuracies[f"{name}, SavedModel"] = f"{checked['saved_model']['accuracy']:.2%}"
    rates, peaks = serving.compare(
        {name: Contestant(*build) for name, build in builds.items()}, serving.sample(case)
    )
    print_row("Banking77, texts/s (ratio)", "Test accuracy", *serving.MODES, "Peak GB", heading=True)
    for name, values in rates.items():
        cells = (
            f"{rate:.0f} ({rate / peer:.2f})" for rate, peer in zip(values, rates["the peer"], strict=True)
        )
        print_row(name, accuracies.get(name, ""), *cells, f"{peaks[name]:.1f}")


def report_bulk(arguments: argparse.Namespace) -> None:
    """Compares bulk `predict` with large direct calls to the SavedModel, timed before and after it."""
    teacher, table = whole_job.trained_model("banking77", arguments), Path(arguments.work, "bulk.csv")
    write_rows(arguments.data / "banking77" / "train.csv", table, _BULK_ROWS)
    with table.open(newline="") as file:
        rows = [(row["text"],) for row in csv.DictReader(file)][: _CALLS * _CALL_ROWS]
    calls = [rows[start : start + _CALL_ROWS] for start in range(0, len(rows), _CALL_ROWS)]
    signature = Contestant(runtimes.saved_model, find_version(str(teacher)))
    signature.seconds([rows[:64]])
    before = signature.seconds(calls)
    files = ["--input", table, "--output", table.with_stem("scored")]
    bulk = measure([BERTLINE, "predict", teacher, "--runtime=saved-model", *files])
    rates = _BULK_ROWS / bulk.seconds, 2 * len(rows) / (before + signature.seconds(calls))
    print_row("Bulk scoring", "Whole command, rows/s", "The signature", "Share", "Peak GB", heading=True)
    cells = (*(f"{rate:.0f}" for rate in rates), f"{rates[0] / rates[1]:.0%}", f"{bulk.gigabytes:.1f}")
    print_row(f"{_BULK_ROWS:,} rows", *cells)
    signature.finish()
