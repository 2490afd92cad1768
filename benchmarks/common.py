"""What the benchmarks share: the public sets, and the way to call PyTorch."""

from __future__ import annotations

import argparse
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from models.checkpoint import Checkpoint
from models.settings import ModelSettings
from preprocessing.dataset import read_dataset
from preprocessing.features import LABEL, TEXTS
from preprocessing.labels.plain import OneClass
from preprocessing.packing import TokenRows
from preprocessing.settings import DataSettings
from preprocessing.tokenizer import Tokenizer

MAX_LENGTH = 128
SETS = {
    "banking77": ("banking77/train.csv", ("text",), "category"),
    "mrpc": ("mrpc/train.tsv", ("#1 String", "#2 String"), "Quality"),
}


def parser_with_peer(description: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="the folder that holds banking77/ and the others")
    parser.add_argument("--peer", required=True, help="a Python that has PyTorch and transformers")
    parser.add_argument("--encoder", default=ModelSettings().encoder)
    return parser


def training_rows(folder: Path, name: str, checkpoint: Checkpoint) -> tuple[TokenRows, list[str]]:
    file, text, label = SETS[name]
    table = read_dataset(DataSettings(data=str(folder / file), text=text, label=(label,)), OneClass()).splits[
        "train"
    ]
    texts = [tf.constant(table[column].to_pylist()) for column in TEXTS[: len(text)]]
    token_ids, segment_ids = Tokenizer(checkpoint.vocabulary).encode(texts, MAX_LENGTH)
    rows = TokenRows(token_ids.values.numpy(), segment_ids.values.numpy(), token_ids.row_splits.numpy())
    return rows, table[LABEL].to_pylist()


def ask_peer(
    python: str, command: str, encoder: Path, rows: TokenRows | None = None, **more: Any
) -> dict[str, Any]:
    if rows:
        more |= {name: getattr(rows, name) for name in ("token_ids", "segment_ids", "row_splits")}
    with tempfile.TemporaryDirectory() as folder:
        question, answer = f"{folder}/question.npz", f"{folder}/answer.npz"
        np.savez(question, **more)
        script = Path(__file__).with_name("peer.py")
        result = subprocess.run(
            [python, script, command, encoder, question, answer], capture_output=True, text=True
        )
        if result.returncode:
            raise SystemExit(result.stderr)
        return dict(np.load(answer))
