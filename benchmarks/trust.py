"""On Banking77: planted wrong labels, a target for precision, and explanations."""

from __future__ import annotations

import argparse
import csv
import random
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import race
from benchmarks.common import print_row
from models.inference import predictor
from models.inference.explanation import explain
from models.tasks import task_for
from registry.versions import find_version, read_manifest

_PLANTED_SHARE, _TOP_SUSPECTS = 0.05, 100
_EXPLAINED_TEXTS, _DELETED_WORDS = 200, 2


def report(arguments: argparse.Namespace) -> None:
    print_row("Trust", "Result", heading=True)
    print_row("Suspects", _suspects(arguments))
    # Only the target differs, so this takes the race's checkpoint and exports it again.
    out = race.banking_model(arguments)
    _, summary = race.run("banking77", arguments, out.name, "--set=target_precision=0.98", again=True)
    print_row("Abstaining", next(reason for reason in summary["reasons"] if "target" in reason))
    print_row(
        "Explanations",
        _explanations(str(find_version(str(out))), _read(arguments.data / "banking77" / "test.csv")),
    )


def _suspects(arguments: argparse.Namespace) -> str:
    rows, chance = _read(arguments.data / "banking77" / "train.csv"), random.Random(0)
    classes, planted = sorted({row["category"] for row in rows}), {}
    for row in chance.sample(rows, round(_PLANTED_SHARE * len(rows))):
        true = row["category"]
        row["category"] = chance.choice([name for name in classes if name != true])
        planted[row["text"].strip(), row["category"]] = true
    spoilt = Path(arguments.work, "planted.csv")
    with spoilt.open("w", newline="") as file:
        csv.writer(file).writerows([["text", "category"], *(row.values() for row in rows)])
    finished, summary = race.run("banking77", arguments, "planted", f"--set=data={spoilt}")
    suspects = _read(Path(summary["report"]).with_name("suspect-labels.csv"))
    truths = [planted.get((row["text"], row["given"])) for row in suspects]
    mended = sum(
        true == row["suggested"] for true, row in zip(truths[:_TOP_SUSPECTS], suspects, strict=False)
    )
    top, seconds = sum(map(bool, truths[:_TOP_SUSPECTS])), summary["training"]["second_opinion_seconds"]
    return (
        f"{top} of the first {_TOP_SUSPECTS} are planted, and {mended} have the true label suggested. "
        f"The list's {len(suspects):,} hold {sum(map(bool, truths))} of all {len(planted)}. "
        f"It took {seconds} of {finished.seconds:.0f} s."
    )


def _explanations(model: str, rows: list[dict[str, Any]]) -> str:
    manifest, chance, falls = read_manifest(Path(model)), random.Random(0), []
    for row in chance.sample(rows, _EXPLAINED_TEXTS):
        words = explain(task_for(manifest), model, {"text": row["text"]}, manifest["tokens"]["max_length"])
        variants = [row["text"]]
        for gone in (words[:_DELETED_WORDS], chance.sample(words, min(_DELETED_WORDS, len(words)))):
            deleted = {place for one in gone for place in range(one["start"], one["end"])}
            variants.append(
                "".join(" " if place in deleted else one for place, one in enumerate(row["text"]))
            )
        chances = predictor.predict(model, {"text": variants})["probabilities"]
        own = chances[:, chances[0].argmax()]
        falls.append(own[0] - own[1:])
    top, others = np.mean(falls, axis=0)
    return (
        f"Deleting the top {_DELETED_WORDS} words costs {top:.2f} of probability; random ones, {others:.2f}."
    )


def _read(path: Path) -> list[dict[str, Any]]:
    with path.open(newline="") as file:
        return list(csv.DictReader(file))
