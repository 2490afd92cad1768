"""Public sets that have no example settings.

Each function takes the data folder and a folder to write in, and returns the settings of `bertline run`.
"""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

_SPLIT_SETTINGS = ("data", "validation_data", "test_data")


def _sick(data: Path, _work: Path) -> dict[str, Any]:
    files = (data / "sick" / f"SICK_{split}.txt" for split in ("train", "trial", "test_annotated"))
    columns = {"text": ["sentence_A", "sentence_B"], "label": "entailment_judgment"}
    return dict(zip(_SPLIT_SETTINGS, map(str, files), strict=True)) | columns


def _tweeteval(name: str) -> Callable[[Path, Path], dict[str, Any]]:
    def rows(folder: Path, split: str) -> Iterable[dict[str, Any]]:
        lines = _parallel_lines(folder / f"{split}_text.txt", folder / f"{split}_labels.txt")
        return ({"text": text, "label": label} for text, label in lines)

    return lambda data, work: _write_splits(
        work, (rows(data / "tweeteval" / name, split) for split in ("train", "val", "test"))
    )


def _clinc150(data: Path, work: Path) -> dict[str, Any]:
    splits = json.loads((data / "clinc150" / "data_full.json").read_text())
    rows = (
        [{"text": text, "label": label} for text, label in splits[key]] for key in ("train", "val", "test")
    )
    return _write_splits(work, rows)


def _snips(data: Path, work: Path) -> dict[str, Any]:
    def rows(folder: Path) -> Iterable[dict[str, Any]]:
        lines = _parallel_lines(folder / "seq.in", folder / "label")
        return ({"text": text, "label": label} for text, label in lines)

    return _write_splits(work, (rows(data / "snips" / split) for split in ("train", "valid", "test")))


def _atis(data: Path, work: Path) -> dict[str, Any]:
    def rows(folder: Path) -> Iterable[dict[str, Any]]:
        lines = _parallel_lines(folder / "seq.in", folder / "seq.out")
        return ({"tokens": words.split(), "ner_tags": tags.split()} for words, tags in lines)

    splits = (rows(data / "atis" / split) for split in ("train", "valid", "test"))
    return _write_splits(work, splits) | {"task": "tagging"}


def _parallel_lines(*files: Path) -> Iterable[tuple[str, ...]]:
    return zip(*(file.read_text("utf-8").rstrip("\n").split("\n") for file in files), strict=True)


def _write_splits(work: Path, splits: Iterable[Iterable[dict[str, Any]]]) -> dict[str, Any]:
    paths = {setting: work / f"{setting}.jsonl" for setting in _SPLIT_SETTINGS}
    for path, rows in zip(paths.values(), splits, strict=True):
        path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return {setting: str(path) for setting, path in paths.items()}


OTHER_SETS = {
    "sick": _sick,
    "emotion": _tweeteval("emotion"),
    "irony": _tweeteval("irony"),
    "atis": _atis,
    "snips": _snips,
    "clinc150": _clinc150,
}
