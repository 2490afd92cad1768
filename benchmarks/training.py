"""Fine-tuning speed beside PyTorch: the same shuffled batches of 32, in alternating rounds."""

from __future__ import annotations

import collections
import os
import time

import numpy as np

from pipeline.cli import ENVIRONMENT

_WARM_UP = 3


def main() -> None:
    os.environ.update(ENVIRONMENT)  # before TensorFlow is imported, as in the command line
    import tensorflow as tf

    from benchmarks.common import MAX_LENGTH, SETS, ask_peer, parser_with_peer, training_rows
    from models.bodies import EncoderBody
    from models.checkpoint import open_checkpoint
    from models.hardware import detect_hardware
    from models.learner import Learner
    from models.recipe import compact
    from models.settings import TrainingSettings
    from models.split import Split
    from models.tasks.classification import Classification

    parser = parser_with_peer(__doc__)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=list(SETS))
    parser.add_argument("--steps", type=int, default=25)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--precision", choices=("float32", "bfloat16"), help="for both; default: Bertline's")
    arguments = parser.parse_args()
    checkpoint, settings = open_checkpoint(arguments.encoder), TrainingSettings(precision=arguments.precision)
    hardware = detect_hardware(settings, checkpoint.architecture.width)
    precision = hardware.dtype.name

    for name in arguments.sets:
        rows, labels = training_rows(arguments.data, name, checkpoint)
        task = Classification(collections.Counter(labels))
        body = EncoderBody(checkpoint.architecture, task, settings.pooling, MAX_LENGTH)
        weights, _, [split] = compact(
            body, checkpoint.weights(), (Split(rows, task.targets(labels)),), settings
        )
        learner = Learner(body, task, weights, hardware, settings)
        ours = theirs = 0.0
        for round_number in range(arguments.rounds):
            order = np.random.default_rng(round_number).permutation(len(rows))
            batches = order[: (_WARM_UP + arguments.steps) * settings.batch_size].reshape(
                -1, settings.batch_size
            )
            for step, batch in enumerate(batches):
                started = time.perf_counter()
                learner.step(split, batch, 5e-5, step)
                ours += (time.perf_counter() - started) * (step >= _WARM_UP)
            peer = ask_peer(
                arguments.peer,
                "train",
                checkpoint.folder,
                rows,
                targets=split.targets,
                batches=batches,
                precision=precision,
            )
            theirs += peer["seconds"][_WARM_UP:].sum()
        examples = arguments.rounds * arguments.steps * settings.batch_size
        print(
            f"{name}, {precision}: Bertline {examples / ours:.1f} examples/s, "
            f"PyTorch {examples / theirs:.1f}, "
            f"ratio {theirs / ours:.2f} (TensorFlow {tf.__version__}, {peer['versions']})"
        )


if __name__ == "__main__":
    main()
