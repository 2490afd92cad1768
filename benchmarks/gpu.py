"""Packs the training step's XLA programs for a machine that has JAX and PyTorch but no TensorFlow.

    python -m benchmarks.gpu DATA --output FOLDER     # here
    python FOLDER/gpu_timing.py                       # there

The folder holds the programs as StableHLO, real batches, and the script that times them. It holds no weights:
both sides start from random ones, which take the same time as trained ones.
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
_RATE = 1e-4
# In tokens times weights. Larger steps take too long on a CPU to record their losses for the check.
_MOST_CHECKED_WORK = 1e11


def pack(learner: Any, split: Any, config: dict[str, Any], folder: Path, steps: int, batch_size: int) -> None:
    """`learner` must compile with XLA, and `config` is the encoder's config.json."""
    import tensorflow as tf

    from benchmarks.common import for_peer

    folder.mkdir(parents=True)
    rows = np.resize(np.arange(len(split.rows)), (steps, batch_size))
    batches = [learner.prepare(split, own, _RATE, step)[0][0] for step, own in enumerate(rows)]
    learner.step_function([batches[0]]).get_concrete_function()
    gradients, update = learner.programs()
    variables = {id(variable.handle): number for number, variable in enumerate(learner.variables())}

    def write(name: str, function: Any, *arguments: Any) -> list[int]:
        """Returns the numbers of the variables that the program takes after its other arguments."""
        program = function.experimental_get_compiler_ir(*arguments)(stage="stablehlo")
        # TensorFlow leaves in a copy op that JAX refuses on a GPU. Converting to the same type is equivalent.
        program = program.replace("= mhlo.copy ", "= stablehlo.convert ")
        (folder / f"{name}.mlir.gz").write_bytes(gzip.compress(program.encode()))
        return [variables[id(one)] for one in function.get_concrete_function(*arguments).captured_inputs]

    programs: dict[str, list[int]] = {}
    arrays: dict[str, Any] = {}
    names = []
    for step, (*inputs, _) in enumerate(batches):
        names.append(name := "gradients-{}x{}".format(*inputs[0].grid.shape))
        if name not in programs:
            programs[name] = write(name, gradients, *inputs)
        # XLA treats an empty tensor as a constant.
        given = (one.numpy() for one in tf.nest.flatten(inputs) if one.shape.num_elements())
        arrays |= {f"{step}-{place}": one for place, one in enumerate(given)}
    _, shapes = gradients.get_concrete_function(*batches[0][:-1]).structured_outputs
    programs["update"] = write(
        "update", update, {name: tf.zeros(one.shape) for name, one in shapes.items()}, batches[0][-1]
    )

    described = [
        {"shape": one.shape, "mean": float(one.mean()), "spread": min(float(one.std()), 0.02)}
        for one in learner.state()
    ]
    learner.restore(random_weights(described))
    work = batches[0][0].grid.shape.num_elements() * sum(one.size for one in learner.weights().values())
    checked = batches[:CHECKED_STEPS] if work <= _MOST_CHECKED_WORK else []
    description = {
        "programs": programs,
        # The update returns the variables that it changes, in the order in which it takes them.
        "updated": [
            one for one in programs["update"] if one != variables[id(learner.optimizer.loss_scale.handle)]
        ],
        "steps": names,
        "variables": described,
        "rate": _RATE,
        "losses": [float(learner.update([[batch]])) for batch in checked],
        "config": config | {"num_labels": learner.task.width},
    }
    (folder / "step.json").write_text(json.dumps(description))
    np.savez_compressed(folder / "batches.npz", **arrays)
    np.savez_compressed(folder / "rows.npz", allow_pickle=False, batches=rows, **for_peer(split.rows))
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
    from models.training.recipe import compact

    # With this much memory no batch is cut into parts.
    hardware = Hardware(tf.distribute.get_strategy(), tf.bfloat16, True, "GPU", gpu_memory=2**40)
    for name, encoder in (case.split(",") for case in arguments.cases):
        case = Case(name, arguments.data, ENCODERS[encoder])
        settings = case.settings.model_copy(update={"batch_size": arguments.batch_size})
        weights, _, [split] = compact(case.backbone, case.checkpoint.weights(), (case.sample,), settings)
        folder = arguments.output / f"{name}-{encoder}"
        learner = Learner(case.backbone, case.task, weights, hardware, settings)
        pack(learner, split, case.checkpoint.config, folder, arguments.steps, arguments.batch_size)
        print(f"Packed {folder}", flush=True)


if __name__ == "__main__":
    main()
