"""Exports the training step's XLA programs for a machine that has JAX and PyTorch but no TensorFlow.

    python -m benchmarks.gpu DATA --output FOLDER     # with TensorFlow
    python FOLDER/gpu_timing.py                       # with JAX and PyTorch

The folder holds the programs as StableHLO, real batches, and the script that times them. It holds no weights:
JAX and PyTorch both start from random ones, which run as fast as trained ones.
"""

import argparse
import gzip
import json
import os
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.gpu_timing import CHECKED_STEPS, random_weights

_CASES = [
    f"{name},{encoder}" for encoder in ("MiniLM", "bert-base") for name in ("banking77", "mrpc", "bbc-news")
]
_LEARNING_RATE = 1e-4
# Reference losses are computed only up to this many tokens times parameters. More is too slow on a CPU.
_MAX_CHECKED_WORK = 1e11


def pack(learner: Any, split: Any, config: dict[str, Any], folder: Path, steps: int, batch_size: int) -> None:
    """Writes one case to `folder`. `learner` must use XLA, and `config` is the encoder's config.json."""
    import tensorflow as tf

    from benchmarks.common import token_arrays

    folder.mkdir(parents=True)
    rows = np.resize(np.arange(len(split.rows)), (steps, batch_size))
    batches = [
        learner.prepare(split, indices, _LEARNING_RATE, step)[0][0] for step, indices in enumerate(rows)
    ]
    learner.step_function([batches[0]]).get_concrete_function()
    gradients, update = learner.programs()
    variable_numbers = {id(variable.handle): number for number, variable in enumerate(learner.variables())}

    def write(name: str, function: Any, *arguments: Any) -> list[int]:
        """Writes a program, and returns the indices of the variables that it takes as its last arguments."""
        program = function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
        # TensorFlow leaves in a copy op that JAX refuses on a GPU. Converting to the same type is equivalent.
        program = program.replace("= mhlo.copy ", "= stablehlo.convert ")
        (folder / f"{name}.mlir.gz").write_bytes(gzip.compress(program.encode()))
        handles = function.get_concrete_function(*arguments).captured_inputs
        return [variable_numbers[id(handle)] for handle in handles]

    programs: dict[str, list[int]] = {}
    arrays: dict[str, Any] = {}
    names = []
    for step, (*inputs, _) in enumerate(batches):
        names.append(name := "gradients-{}x{}".format(*inputs[0].grid.shape))
        if name not in programs:
            programs[name] = write(name, gradients, *inputs)
        # XLA treats an empty tensor as a constant.
        values = (tensor.numpy() for tensor in tf.nest.flatten(inputs) if tensor.shape.num_elements())
        arrays |= {f"{step}-{position}": value for position, value in enumerate(values)}
    _, shapes = gradients.get_concrete_function(*batches[0][:-1]).structured_outputs
    programs["update"] = write(
        "update", update, {name: tf.zeros(tensor.shape) for name, tensor in shapes.items()}, batches[0][-1]
    )

    variable_statistics = [
        {"shape": value.shape, "mean": float(value.mean()), "spread": min(float(value.std()), 0.02)}
        for value in learner.state()
    ]
    learner.restore(random_weights(variable_statistics))
    work = batches[0][0].grid.shape.num_elements() * sum(value.size for value in learner.weights().values())
    checked_batches = batches[:CHECKED_STEPS] if work <= _MAX_CHECKED_WORK else []
    loss_scale_number = variable_numbers[id(learner.optimizer.loss_scale.handle)]
    description = {
        "programs": programs,
        # The update returns the variables that it changes, in the order in which it takes them.
        "updated": [number for number in programs["update"] if number != loss_scale_number],
        "steps": names,
        "variables": variable_statistics,
        "rate": _LEARNING_RATE,
        "losses": [float(learner.update([[batch]])) for batch in checked_batches],
        "config": config | {"num_labels": learner.task.objective.width},
    }
    (folder / "step.json").write_text(json.dumps(description))
    np.savez_compressed(folder / "batches.npz", **arrays)
    np.savez_compressed(folder / "rows.npz", allow_pickle=False, batches=rows, **token_arrays(split.rows))
    for script in ("gpu_timing.py", "peer.py"):
        shutil.copy(Path(__file__).with_name(script), folder.parent)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path, help="the folder that holds banking77/ and the others")
    parser.add_argument("--output", type=Path, required=True, help="a new folder")
    parser.add_argument("--cases", nargs="+", metavar="EXAMPLE,ENCODER", default=_CASES)
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--batch-size", type=int, default=32)
    arguments = parser.parse_args()
    # With oneDNN, TensorFlow would put calls to that CPU library into the programs.
    os.environ.update(TF_ENABLE_ONEDNN_OPTS="0", TF_CPP_MIN_LOG_LEVEL="3")
    import tensorflow as tf

    from benchmarks.common import ENCODERS, Case
    from models.hardware import Hardware
    from models.training.learner import Learner
    from models.training.recipe import compact_embeddings

    # With this much memory, no batch is split into micro-batches.
    hardware = Hardware(tf.distribute.get_strategy(), tf.bfloat16, True, "GPU", gpu_memory=2**40)
    for name, encoder in (case.split(",") for case in arguments.cases):
        case = Case(name, arguments.data, ENCODERS[encoder])
        settings = case.settings.model_copy(update={"batch_size": arguments.batch_size})
        weights, _, [split] = compact_embeddings(
            case.backbone, case.checkpoint.weights(), (case.sample,), settings
        )
        folder = arguments.output / f"{name}-{encoder}"
        learner = Learner(case.backbone, case.task, weights, hardware, settings)
        pack(learner, split, case.checkpoint.config, folder, arguments.steps, arguments.batch_size)
        print(f"Packed {folder}", flush=True)


if __name__ == "__main__":
    main()
