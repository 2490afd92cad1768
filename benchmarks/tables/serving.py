"""Compares serving from raw text with transformers' export of the same encoder in ONNX Runtime.

The peer has been through ONNX Runtime's optimizer for BERT. It uses `tokenizers`, and has no head.
"""

import argparse
import collections
from collections.abc import Mapping
from pathlib import Path

import huggingface_hub
import numpy as np
import onnx
import tensorflow as tf
import tokenizers
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

from benchmarks.common import ENCODERS, Case, print_row, run_peer
from benchmarks.processes import Contestant
from benchmarks.tables import runtimes
from benchmarks.tables.runtimes import Rows
from models.export.saved_model import write_saved_model
from models.hardware import detect_hardware
from models.preparation import PreparedDataset
from models.training.learner import Learner
from models.training.loop import Candidate

MODES = ("Batches of 32", "Sorted by length", "One at a time")
# Any other encoder is exported by PyTorch here.
_PUBLISHED = {"MiniLM": "Xenova/all-MiniLM-L6-v2"}
# The target size of one round, as tokens times the layers' weights.
_WORK = 4e10
_ROUNDS = 3


def report(arguments: argparse.Namespace) -> None:
    print_row("SavedModel, texts/s: the peer's (ratio)", *MODES, "Peak GB: ours, the peer's", heading=True)
    for name, encoder in arguments.cases:
        case, folder = (
            Case(name, arguments.data, ENCODERS[encoder]),
            Path(arguments.work, f"{name}-{encoder}"),
        )
        precisions = dict.fromkeys(
            ["float32", detect_hardware(case.settings, case.backbone.architecture.width).dtype.name]
        )
        for precision in precisions:
            _export_untrained(case, folder / precision, precision)
        files = peer_files(case, encoder, folder, arguments.peer)
        rates, peaks = compare(
            {precision: Contestant(runtimes.saved_model, folder / precision) for precision in precisions}
            | {"peer": Contestant(runtimes.onnx_runtime, *files, case.task.is_bi_encoder)},
            sample(case),
        )
        for precision in precisions:
            cells = (
                f"{a:.3g}: {b:.3g} ({a / b:.2f})" * bool(a > 0)
                for a, b in zip(rates[precision], rates["peer"], strict=True)
            )
            print_row(
                f"{name}, {encoder}, {precision}", *cells, f"{peaks[precision]:.1f}, {peaks['peer']:.1f}"
            )


def sample(case: Case) -> Rows:
    size, tokens = case.checkpoint.architecture, np.diff(case.sample.rows.row_splits).mean()
    batches = max(round(_WORK / (12 * size.layers * size.width**2 * 32 * tokens)), 1)
    texts = case.texts[: len(case.task.head.inputs(len(case.texts)))]
    return list(zip(*texts, strict=True))[: 32 * batches]


def peer_files(case: PreparedDataset, encoder: str, folder: Path, python: str) -> tuple[Path, Path]:
    model, rules = folder.parent / f"peer-{encoder}.onnx", folder / "peer-tokenizer.json"
    if not model.exists():
        if encoder in _PUBLISHED:
            plain = huggingface_hub.hf_hub_download(_PUBLISHED[encoder], "onnx/model.onnx")
        else:
            run_peer(python, "to_onnx", case.checkpoint.folder, path=(plain := str(model.with_stem("plain"))))
        optimize_model(plain, opt_level=0).save_model_to_file(str(model))
    tokenizer = tokenizers.Tokenizer.from_file(str(case.checkpoint.folder / "tokenizer.json"))
    tokenizer.truncation, tokenizer.padding = (
        tokenizers.Truncation(case.layout.max_length),
        tokenizers.Padding(),
    )
    tokenizer.save(str(rules))
    return model, rules


def in_int8(peer: Path) -> Path:
    """Returns the peer after ONNX Runtime's dynamic quantization, which covers its fused attention too."""
    if not (path := peer.with_stem(f"{peer.stem}-int8")).exists():
        options = {"DefaultTensorType": onnx.TensorProto.FLOAT}
        quantize_dynamic(peer, path, ["MatMul", "Attention"], extra_options=options)
    return path


def compare(
    contestants: Mapping[str, Contestant], rows: Rows
) -> tuple[dict[str, np.ndarray], dict[str, float]]:
    """Returns each implementation's best rate over several rounds in each of `MODES`, and peak memory."""
    by_length = sorted(rows, key=lambda row: len("".join(row)))
    modes = [[some[start : start + 32] for start in range(0, len(rows), 32)] for some in (rows, by_length)]
    modes.append([[row] for row in rows[: len(rows) // 4]])
    for contestant in contestants.values():
        contestant.wait()
    for contestant in contestants.values():
        contestant.seconds(modes[-1][:1])
    rates: dict[str, list[float]] = collections.defaultdict(list)
    for calls in modes:
        # One batch cannot be sorted into several.
        if calls is modes[1] and len(calls) == 1:
            turns = {who: [np.nan] for who in contestants}
        else:
            turns = collections.defaultdict(list)
            for _ in range(_ROUNDS):
                for who, contestant in contestants.items():
                    turns[who].append(sum(map(len, calls)) / contestant.seconds(calls))
        for who, values in turns.items():
            rates[who].append(max(values))
    return {who: np.array(values) for who, values in rates.items()}, {
        who: item.finish() for who, item in contestants.items()
    }


def _export_untrained(case: Case, folder: Path, precision: str) -> None:
    """Exports without training, since a model's speed does not depend on its weights."""
    task, backbone, split = case.task, case.backbone, case.sample
    weights = case.checkpoint.weights() | task.objective.new_head(backbone.architecture, split, case.settings)
    few = np.arange(4)
    some = split._replace(
        rows=split.rows.take(few),
        targets=split.targets[backbone.target_indices(split.rows, few)],
        example_index=None,
    )
    learner = Learner(backbone, task, weights, detect_hardware(case.settings, 0), case.settings)
    model = Candidate("untrained", weights, task.objective.validate(learner.outputs(some), some.targets))
    write_saved_model(
        str(folder),
        backbone,
        model,
        case.layout,
        lambda texts: case.tokenize(texts.values()),
        task.head.inputs(len(case.texts)),
        tf.as_dtype(precision),
    )
