"""Measures the peak memory of `check` on long texts, and of bulk tagging when one row is very long."""

import argparse
import csv
import random
import tempfile
from collections.abc import Iterable
from pathlib import Path

from benchmarks.common import example_options, print_row
from benchmarks.processes import BERTLINE, measure

_TEXTS, _TEXT_CHARACTERS = 300, 100_000
_ROWS, _LONG_ROW_CHARACTERS = 2_000, 499_000


def _write(path: Path, rows: Iterable[tuple[str, str]]) -> Path:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerow(["text", "label"])
        csv.writer(file).writerows(rows)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds bbc-news/ and wnut17/")
    data, rng = parser.parse_args().data, random.Random(0)
    with next((data / "bbc-news").glob("*.csv")).open(newline="", encoding="utf-8") as file:
        news = " ".join(row["Text"].title() for row in csv.DictReader(file))
    repeated = news * (3 + 10 * _LONG_ROW_CHARACTERS // len(news))

    def prose(characters: int) -> str:
        start = rng.randrange(len(news))
        return repeated[start : start + characters]

    def peak(*command: object) -> str:
        finished = measure([BERTLINE, *command])
        return f"{finished.gigabytes:.2f} GB in {finished.seconds:.0f} s"

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        table, tagger = folder / "rows.csv", folder / "tagger"
        peak("run", *example_options("wnut17", data), "--freeze-encoder", "--out", tagger)
        for size in (1, 10):
            for count, length in {(size * _TEXTS, _TEXT_CHARACTERS), (_TEXTS, size * _TEXT_CHARACTERS)}:
                _write(table, ((prose(length), rng.choice("ab")) for _ in range(count)))
                print_row(f"check, {count:,} texts of {length:,} characters", peak("check", "--data", table))
            lengths = [100] * (size * _ROWS)
            lengths[len(lengths) // 2] = size * _LONG_ROW_CHARACTERS
            _write(table, ((prose(length), "") for length in lengths))
            print_row(
                f"tagging, {len(lengths):,} rows, one of {max(lengths):,} characters",
                peak("predict", tagger, "--input", table, "--output", folder / "tagged.jsonl"),
            )


if __name__ == "__main__":
    main()
