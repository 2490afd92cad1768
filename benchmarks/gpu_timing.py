"""Runs the XLA programs from `benchmarks.gpu` in JAX, and compares their speed with PyTorch's in bfloat16.

It does not import Bertline, and needs Python 3.12 or later. It uses a GPU if there is one.
"""

import argparse
import functools
import gzip
import json
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

CHECKED_STEPS = 3
# Runs all of a case's steps, and waits for the device.
Epoch = Callable[[], object]


def random_weights(described: list[dict[str, Any]]) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    return [
        np.asarray(random.normal(item["mean"], item["spread"], item["shape"]), np.float32)
        for item in described
    ]


def jax_epoch(folder: Path, step: dict[str, Any]) -> Epoch:
    """Returns the epoch in JAX, after checking its first losses against TensorFlow's if those are stored."""
    import jax
    import jax.extend.backend

    device = jax.devices()[0]

    def compiled(name: str) -> Any:
        program = gzip.decompress((folder / f"{name}.mlir.gz").read_bytes()).decode()
        return device.client.compile_and_load(program, [device], jax.extend.backend.get_compile_options(1, 1))

    with ThreadPoolExecutor() as pool:
        programs = dict(zip(step["programs"], pool.map(compiled, step["programs"]), strict=True))
    variables = jax.device_put(random_weights(step["variables"]))
    rate, stored = jax.device_put(np.float32(step["rate"])), np.load(folder / "batches.npz")
    batches = [
        [stored[key] for key in stored if key.startswith(f"{number}-")]
        for number in range(len(step["steps"]))
    ]

    def run(count: int | None = None) -> list[float]:
        losses = []
        for name, batch in zip(step["steps"][:count], batches, strict=False):
            inputs = jax.device_put(batch)
            loss, *gradients = programs[name].execute(
                [*inputs, *(variables[n] for n in step["programs"][name])]
            )
            used = step["programs"]["update"]
            updated = programs["update"].execute([*gradients, rate, *(variables[n] for n in used)])
            for number, value in zip(step["updated"], updated, strict=True):
                variables[number] = value
            losses.append(loss)
        jax.block_until_ready(updated)
        return [float(losses[-1])] if count is None else list(map(float, losses))

    if step["losses"]:
        losses = run(len(step["losses"]))
        print(f"{folder.name}: losses {np.round(losses, 4)}, and in TensorFlow {np.round(step['losses'], 4)}")
        np.testing.assert_allclose(losses, step["losses"], rtol=0.01)
    return run


def pytorch_epoch(folder: Path, step: dict[str, Any], compile_model: bool) -> Epoch:
    """Returns the epoch with fused attention and AdamW. `compile_model` adds torch.compile's CUDA graphs."""
    import peer
    import torch
    import transformers

    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = transformers.AutoConfig.for_model(**step["config"])
    model = transformers.AutoModelForSequenceClassification.from_config(config).to(device).train()
    update, rows = peer.make_update_step(model, step["rate"], "bfloat16"), dict(np.load(folder / "rows.npz"))
    batches = [peer.padded(model, rows, indices) for indices in rows["batches"]]
    if compile_model:
        torch.compiler.reset()
        # One shape for all batches means one compilation and one CUDA graph.
        width = -(-max(batch["input_ids"].shape[1] for batch in batches) // 8) * 8
        batches = [
            {name: torch.nn.functional.pad(ids, (0, width - ids.shape[1])) for name, ids in batch.items()}
            for batch in batches
        ]
        model = torch.compile(model, mode="reduce-overhead")
    if device == "cuda":
        batches = [{name: ids.pin_memory() for name, ids in batch.items()} for batch in batches]

    def loss(batch: dict[str, Any]) -> Any:
        inputs = {name: ids.to(device, non_blocking=True) for name, ids in batch.items()}
        return model(**inputs, labels=inputs["token_type_ids"][:, 0]).loss

    def run() -> None:
        for batch in batches:
            update(functools.partial(loss, batch))
        if device == "cuda":
            torch.cuda.synchronize()

    return run


def main() -> None:
    implementations: dict[str, Callable[..., Epoch]] = {
        "xla": jax_epoch,
        "pytorch": functools.partial(pytorch_epoch, compile_model=False),
        "compiled": functools.partial(pytorch_epoch, compile_model=True),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="names of folders beside this file; default: all")
    parser.add_argument("--only", nargs="+", choices=implementations, default=list(implementations))
    parser.add_argument("--rounds", type=int, default=5)
    arguments, home = parser.parse_args(), Path(__file__).parent
    # JAX must leave memory for PyTorch, and must keep the 64-bit seeds as they are.
    os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", JAX_ENABLE_X64="1")
    for case in arguments.cases or sorted(path.parent.name for path in home.glob("*/step.json")):
        step, epochs, first = json.loads((home / case / "step.json").read_text()), {}, {}
        for name in arguments.only:
            started = time.perf_counter()
            epochs[name] = implementations[name](home / case, step)
            epochs[name]()
            first[name] = time.perf_counter() - started
        examples = np.load(home / case / "rows.npz")["batches"].size
        rates: dict[str, list[float]] = {name: [] for name in epochs}
        for _ in range(arguments.rounds):
            for name, epoch in epochs.items():
                started = time.perf_counter()
                epoch()
                rates[name].append(examples / (time.perf_counter() - started))
        for name, round_rates in rates.items():
            print(
                f"{case}, {name}: {statistics.median(round_rates):,.0f} examples/s",
                f"({min(round_rates):,.0f} to {max(round_rates):,.0f});",
                f"compiling and the first pass took {first[name]:.0f} s",
                flush=True,
            )


if __name__ == "__main__":
    main()
