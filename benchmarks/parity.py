"""The encoder's outputs, gradients and pretraining head beside transformers', on real texts and pairs.

`--encoder electra` generates random weights of that family.
"""

from __future__ import annotations

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf

from benchmarks.common import ENCODERS, Case, ask_peer, parser_with_peer
from models.encoders.blocks import Dropout
from models.encoders.checkpoint import Checkpoint, open_checkpoint
from models.encoders.forward import encode
from models.tasks.mlm import MaskedLanguageModeling
from preprocessing.batching.packing import TokenRows

_TOLERANCE = 1e-4
_ROWS = 4


def main() -> None:
    parser = parser_with_peer(__doc__)
    parser.add_argument("--encoder", default=ENCODERS["MiniLM"])
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if generated := arguments.encoder == "electra":
            ask_peer(arguments.peer, "generate_electra", Path(folder))
            shutil.copy(open_checkpoint("google-bert/bert-base-uncased").folder / "vocab.txt", folder)
        checkpoint = open_checkpoint(folder if generated else arguments.encoder)
        compare(checkpoint, arguments)


def compare(checkpoint: Checkpoint, arguments: argparse.Namespace) -> None:
    weights = {name: tf.Variable(value) for name, value in checkpoint.weights("words").items()}
    # Short texts and long pairs together, so that some rows share a line of the attention grid.
    parts = [
        Case(name, arguments.data, checkpoint.name).sample.rows.take(np.arange(_ROWS))
        for name in ("banking77", "mrpc")
    ]
    rows = TokenRows.joined(parts)
    shape = (len(rows.token_ids), checkpoint.architecture.width)
    probe = (np.random.default_rng(0).normal(size=shape) / shape[0]).astype(np.float32)
    expected = ask_peer(arguments.peer, "reference", checkpoint.folder, rows, probe=probe)

    with tf.GradientTape() as tape:
        outputs = encode(
            checkpoint.architecture, weights, rows.pack(np.arange(len(rows))), dropout=Dropout(None)
        )[: shape[0]]
        loss = tf.reduce_sum(outputs * probe)
    gradients = tape.gradient(loss, weights)
    alone = [
        encode(checkpoint.architecture, weights, rows.pack(row))[: rows.lengths(row)[0]]
        for row in np.arange(len(rows))[:, None]
    ]

    def gradient_error(name: str, sources: list[str]) -> float:
        theirs = np.concatenate([expected[source] for source in sources])
        # RoBERTa's first positions are never used, and we leave them out.
        theirs = theirs[-len(weights[name].numpy()) :] if name == "positions" else theirs
        return np.abs(
            tf.convert_to_tensor(gradients[name]) - (theirs.T if name.endswith("kernel") else theirs)
        ).max()

    errors = {
        "outputs in one batch": np.abs(outputs - expected["outputs"]).max(),
        "outputs, each row alone": np.abs(np.concatenate(alone) - expected["outputs"]).max(),
        "gradients": max(gradient_error(name, sources) for name, sources, _ in checkpoint.layout()),
    }
    if "head/words/bias" in weights:
        ours = tf.nn.softmax(
            MaskedLanguageModeling({}).outputs(checkpoint.architecture, weights, alone[0], None)
        )
        theirs = ask_peer(arguments.peer, "guesses", checkpoint.folder, rows)["probabilities"]
        errors["the head's probabilities"] = np.abs(ours - theirs).max()
    largest = max(
        np.abs(value).max() for name, value in expected.items() if name not in ("outputs", "finished")
    )
    print(f"{arguments.encoder}: largest differences (the largest gradient is {largest:.2g})")
    print("\n".join(f"  {name}: {error:.1e}" for name, error in errors.items()))
    sys.exit(int(max(errors.values()) > _TOLERANCE))


if __name__ == "__main__":
    main()
