"""Time and peak memory from ExampleGen through Transform, and of `check`, as the rows grow."""

from __future__ import annotations

import argparse
import csv
import os
import random
import subprocess
import sys
import sysconfig
import tempfile
import time
from pathlib import Path

import psutil

_COMMAND = str(Path(sysconfig.get_path("scripts")) / "bertline")


def write_rows(source: Path, destination: Path, count: int) -> None:
    """Distinct rows, each the start of one Banking77 text and the end of another of its class."""
    by_class: dict[str, list[list[str]]] = {}
    with source.open(newline="") as file:
        for row in csv.DictReader(file):
            by_class.setdefault(row["category"], []).append(row["text"].split())
    chance, classes = random.Random(0), sorted(by_class)
    with destination.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["text", "label"])
        for number in range(count):
            label = chance.choice(classes)
            first, second = chance.choices(by_class[label], k=2)
            writer.writerow(
                [" ".join([*first[: len(first) // 2], f"#{number}", *second[len(second) // 2 :]]), label]
            )


def measure(arguments: list[str], errors: Path, until: str | None = None) -> str:
    """Runs a command to its end, or until its progress shows `until`. Memory is that of all its processes."""
    started, peak, busy = time.monotonic(), 0, psutil.cpu_times().user
    with errors.open("w") as file:
        process = psutil.Popen([_COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=file)
    while process.poll() is None and not (until and until in errors.read_text()):
        try:
            peak = max(
                peak, sum(one.memory_info().rss for one in (process, *process.children(recursive=True)))
            )
        except psutil.NoSuchProcess:
            continue
        time.sleep(0.2)
    seconds = time.monotonic() - started
    if process.poll():
        sys.exit(errors.read_text())
    if until:
        process.kill()
    return (
        f"{seconds:.1f} s, {peak / 1e9:.2f} GB, {(psutil.cpu_times().user - busy) / seconds:.1f} cores busy"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds banking77/")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--set", action="append", default=[], help="passed on to the run")
    arguments = parser.parse_args()
    print(f"{os.cpu_count()} cores")
    for count in arguments.rows:
        with tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            write_rows(arguments.data / "banking77" / "train.csv", folder / "rows.csv", count)
            data, errors = ["--data", f"{folder}/rows.csv"], folder / "progress.txt"
            if count == min(arguments.rows):
                print(f"{count:,} rows, check: {measure(['check', *data], errors)}")
            run = ["run", *data, "--out", f"{folder}/out", *(f"--set={one}" for one in arguments.set)]
            print(f"{count:,} rows, through Transform: {measure(run, errors, until='] trainer')}")
            print(errors.read_text(), flush=True)


if __name__ == "__main__":
    main()
