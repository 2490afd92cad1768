"""Serving speed from raw text: the SavedModel and its ONNX exports beside a peer in ONNX Runtime.

The peer is a transformers export of the same encoder, after ONNX Runtime's own optimizer for BERT. It is
given `tokenizers` and no head.
"""

from __future__ import annotations

import argparse
import collections
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from pipeline.cli import ENVIRONMENT

_BATCH = 32
_SINGLE_TEXTS = 128

Rows = Sequence[tuple[str, ...]]


def onnx_runner(path: Path, tokenizer_file: Path) -> Callable[[Rows], Any]:
    import onnxruntime
    import tokenizers

    options = onnxruntime.SessionOptions()
    # Or its idle threads would spin on while the next contestant runs.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session, tokenizer = (
        onnxruntime.InferenceSession(path, options),
        tokenizers.Tokenizer.from_file(str(tokenizer_file)),
    )
    fields = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}

    def run(rows: Rows) -> Any:
        encodings = tokenizer.encode_batch_fast([row if len(row) > 1 else row[0] for row in rows])
        return session.run(
            None, {name: np.array([getattr(one, key) for one in encodings]) for name, key in fields.items()}
        )

    return run


def contestants(name: str, out: str, folder: Path) -> dict[str, Callable[[Rows], Any]]:
    import tensorflow as tf

    from components.serving_folder import find_version
    from models.portable import onnx_graph
    from models.portable.model import Portable
    from models.portable.tokenizer import write_tokenizer

    model = Portable.of(Path(str(find_version(out))))
    write_tokenizer(model, folder)
    files = [folder / f"{name}.onnx", folder / f"{name}-int8.onnx"]
    onnx_graph.write_onnx(model, files[0])
    onnx_graph.quantize(*files)
    import tensorflow_text  # noqa: F401 - registers the tokenizer's op

    loaded, inputs = tf.saved_model.load(str(model.source.path)), model.manifest["inputs"]

    def saved(rows: Rows) -> Any:
        columns = map(tf.constant, zip(*rows, strict=True))
        return loaded.signatures["serving_default"](**dict(zip(inputs, columns, strict=True)))

    runners = [saved, *(onnx_runner(file, folder / "tokenizer.json") for file in files)]
    return dict(
        zip((f"{name}, {kind}" for kind in ("SavedModel", "ONNX", "ONNX int8")), runners, strict=True)
    )


def main() -> None:
    os.environ.update(ENVIRONMENT)  # before TensorFlow is imported, as in the command line
    import huggingface_hub
    from onnxruntime.transformers.optimizer import optimize_model

    from benchmarks.common import SETS
    from preprocessing.reading.tables import read_table
    from preprocessing.settings import FormatSettings

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds banking77/ and the others")
    parser.add_argument("set", choices=SETS)
    parser.add_argument("model", help="the output folder of a run on that set")
    parser.add_argument("--student", help="that of its student")
    parser.add_argument("--peer-model", default="Xenova/all-MiniLM-L6-v2", help="it has onnx/model.onnx")
    parser.add_argument("--texts", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    file, names, _ = SETS[arguments.set]
    table = read_table(str(arguments.data / file), FormatSettings()).columns
    table = table.take(np.random.default_rng(0).permutation(len(table))[: arguments.texts])
    rows = list(zip(*(table[name].to_pylist() for name in names), strict=True))
    ways = {
        "batches of 32": (rows, _BATCH),
        "sorted by length": (sorted(rows, key=lambda row: len("".join(row))), _BATCH),
        "one at a time": (rows[:_SINGLE_TEXTS], 1),
    }

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        runners = contestants("Bertline", arguments.model, folder)
        runners |= contestants("student", arguments.student, folder) if arguments.student else {}
        plain = huggingface_hub.hf_hub_download(arguments.peer_model, "onnx/model.onnx")
        optimize_model(plain, opt_level=0).save_model_to_file(str(folder / "peer.onnx"))
        runners = {"peer": onnx_runner(folder / "peer.onnx", folder / "tokenizer.json")} | runners

    seconds: dict[tuple[str, str], float] = collections.defaultdict(float)
    for _ in range(arguments.rounds):
        for way, (chosen, size) in ways.items():
            for who, run in runners.items():
                run(chosen[:size])
                started = time.perf_counter()
                for start in range(0, len(chosen), size):
                    run(chosen[start : start + size])
                seconds[who, way] += (time.perf_counter() - started) / len(chosen) / arguments.rounds
    print(f"| {arguments.set}: texts/s (ratio) | {' | '.join(ways)} |")
    for who in runners:
        cells = (
            f"{1 / seconds[who, way]:,.0f} ({seconds['peer', way] / seconds[who, way]:.2f})" for way in ways
        )
        print(f"| {who} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
