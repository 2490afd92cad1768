"""Measures on Banking77 how well suspect labels, abstention and explanations work."""

import argparse
import csv
import random
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common import print_row
from benchmarks.tables import whole_job
from models.inference import predictor
from models.inference.explanation import explain
from models.inference.model import load_once
from registry.versions import find_version

_PLANTED_FRACTION, _TOP_SUSPECTS = 0.05, 100
_EXPLAINED_TEXTS, _DELETED_WORDS = 200, 2


def report(arguments: argparse.Namespace) -> None:
    print_row("Trust", "Result", heading=True)
    print_row("Suspects", _suspects(arguments))
    # Only the target differs, so this run reuses the earlier training checkpoint and only exports again.
    out = whole_job.trained_model("banking77", arguments)
    _, summary = whole_job.run("banking77", arguments, out.name, "--set=target_precision=0.98", again=True)
    print_row("Abstaining", next(reason for reason in summary["reasons"] if "target" in reason))
    print_row(
        "Explanations",
        _explanations(str(find_version(str(out))), _read(arguments.data / "banking77" / "test.csv")),
    )


def _suspects(arguments: argparse.Namespace) -> str:
    rows, rng = _read(arguments.data / "banking77" / "train.csv"), random.Random(0)
    classes, planted = sorted({row["category"] for row in rows}), {}
    for row in rng.sample(rows, round(_PLANTED_FRACTION * len(rows))):
        true_label = row["category"]
        row["category"] = rng.choice([name for name in classes if name != true_label])
        planted[row["text"].strip(), row["category"]] = true_label
    noisy_file = Path(arguments.work, "planted.csv")
    with noisy_file.open("w", newline="") as file:
        csv.writer(file).writerows([["text", "category"], *(row.values() for row in rows)])
    finished, summary = whole_job.run("banking77", arguments, "planted", f"--set=data={noisy_file}")
    suspects = _read(Path(summary["report"]).with_name("suspect-labels.csv"))
    true_labels = [planted.get((row["text"], row["given"])) for row in suspects]
    corrected = sum(
        true_label == row["suggested"]
        for true_label, row in zip(true_labels[:_TOP_SUSPECTS], suspects, strict=False)
    )
    top, seconds = sum(map(bool, true_labels[:_TOP_SUSPECTS])), summary["training"]["second_opinion_seconds"]
    return (
        f"{top} of the first {_TOP_SUSPECTS} are planted, and {corrected} have the true label suggested. "
        f"The {len(suspects):,} suspects include {sum(map(bool, true_labels))} of all {len(planted)}. "
        f"It took {seconds} of {finished.seconds:.0f} s."
    )


def _explanations(model: str, rows: list[dict[str, Any]]) -> str:
    rng, drops = random.Random(0), []
    for row in rng.sample(rows, _EXPLAINED_TEXTS):
        words = explain(load_once(model, "auto"), {"text": row["text"]})
        variants = [row["text"]]
        for chosen in (words[:_DELETED_WORDS], rng.sample(words, min(_DELETED_WORDS, len(words)))):
            deleted = {offset for word in chosen for offset in range(word["start"], word["end"])}
            variants.append(
                "".join(" " if offset in deleted else char for offset, char in enumerate(row["text"]))
            )
        probabilities = predictor.predict(model, {"text": variants})["probabilities"]
        top_class = probabilities[:, probabilities[0].argmax()]
        drops.append(top_class[0] - top_class[1:])
    top, others = np.mean(drops, axis=0)
    return (
        f"Deleting the top {_DELETED_WORDS} words costs {top:.2f} of probability; random ones, {others:.2f}."
    )


def _read(path: Path) -> list[dict[str, Any]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
