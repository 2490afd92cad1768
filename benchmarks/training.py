"""Fine-tuning's rate beside PyTorch's, with ordinary batches and with batches grouped by length."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.common import ENCODERS, Case, for_peer, print_row
from benchmarks.processes import Contestant, PausedPeer, peer_command
from models.encoders.checkpoint import open_checkpoint
from models.hardware import detect_hardware
from models.settings import TrainingSettings
from models.split import Split
from models.training.backbones import EncoderBackbone
from models.training.layer_cache import LayerCache
from models.training.learner import Learner
from models.training.recipe import compact
from models.training.schedule import plan
from preprocessing.batching.packing import TokenRows

# Tokens times the layers' weights, in one pass over a case's batches.
_WORK = 5e10


def report(arguments: argparse.Namespace) -> None:
    names = ("Bertline", "PyTorch (ratio)", "PyTorch, grouped (ratio)")
    print_row("Training, examples/s", *names, "Peak GB: Bertline, PyTorch", heading=True)
    for name, encoder in arguments.cases:
        case = Case(name, arguments.data, ENCODERS[encoder])
        usual, schedule = plan(
            case.backbone.architecture,
            case.task,
            case.layout.max_length,
            len(case.dataset.splits["train"]),
            case.settings,
        )
        bodies = {"": case.backbone} | (
            {f", by default with {usual.frozen_layers} layers frozen": usual} if usual.frozen_layers else {}
        )
        rates, peaks = _compare(case, list(bodies.values()), schedule.epochs, arguments)
        for remark, ours, peak in zip(bodies, rates, peaks, strict=False):
            cells = (f"{rate:.3g} ({ours / rate:.2f})" for rate in rates[-2:])
            print_row(f"{name}, {encoder}{remark}", f"{ours:.3g}", *cells, f"{peak:.1f}, {peaks[-1]:.1f}")


def _compare(
    case: Case, bodies: list[EncoderBackbone], epochs: int, arguments: argparse.Namespace
) -> tuple[np.ndarray, list[float]]:
    """All take turns step by step. The second pass over the batches is timed.

    Frozen layers run once for all `epochs`, so each step is charged its share of that.
    """
    rows, size, task = case.sample.rows, case.checkpoint.architecture, case.task
    lengths = np.diff(rows.row_splits)
    weights = 12 * size.layers * size.width**2
    batch_size = 32 if lengths.mean() < 128 else 8 if size.width < 768 else 4
    steps = int(np.clip(_WORK / (weights * batch_size * lengths.mean()), 2, 12))
    ordinary = np.arange(steps * batch_size).reshape(steps, -1)
    # As alike as rows can be, at evenly spaced lengths.
    middles = (np.arange(steps)[:, None] + 0.5) * len(rows) / steps
    grouped = np.argsort(lengths)[middles.astype(int) + np.arange(batch_size) - batch_size // 2]

    settings = TrainingSettings(encoder=case.checkpoint.name, precision=arguments.precision)
    used = case.sample._replace(rows=rows.take(ordinary.ravel()))
    ours = [Contestant(_stepper, backbone, used, settings) for backbone in bodies]
    question = for_peer(_halves(rows) if task.reads_pairs_apart else rows) | {
        "kind": "" if task.reads_pairs_apart else task.transformers_class,
        "width": max(task.width, 2),
        "precision": detect_hardware(settings, size.width).dtype.name,
    }
    with peer_command(arguments.peer, "train", case.checkpoint.folder, **question) as command:
        peer = PausedPeer(command)
        for one in ours:
            one.wait()
        seconds = [
            [*(one.seconds([plain]) for one in ours), peer.seconds(plain), peer.seconds(alike)]
            for plain, alike in [*zip(ordinary, grouped, strict=True)] * 2
        ]
        caching = [*(one.seconds([None]) / epochs for one in ours), 0, 0]
    # A few batches are longer or shorter than the whole sample by chance, so all go by its mean length.
    examples = [
        lengths[batches].sum() / lengths.mean() for batches in (*[ordinary] * (len(ours) + 1), grouped)
    ]
    return examples / np.sum([*seconds[steps:], caching], axis=0), [
        *(one.leave() for one in ours),
        peer.leave(),
    ]


def _stepper(
    backbone: EncoderBackbone, split: Split, settings: TrainingSettings
) -> Callable[[np.ndarray | None], Any]:
    """Takes a batch's rows, or None to run the frozen layers over all rows."""
    weights, _, [split] = compact(backbone, open_checkpoint(settings.encoder).weights(), (split,), settings)
    hardware = detect_hardware(settings, backbone.architecture.width)
    cache = LayerCache(backbone, weights, hardware, settings) if backbone.frozen_layers else None
    learner = Learner(cache.backbone if cache else backbone, backbone.task, weights, hardware, settings)
    data = cache.fill(split) if cache else split
    return lambda rows: (
        (cache and cache.fill(split)) if rows is None else float(learner.step(data, rows, 5e-5, 0))
    )


def _halves(rows: TokenRows) -> TokenRows:
    seconds = np.add.reduceat(rows.segment_ids, rows.row_splits[:-1], dtype=int)
    lengths = np.column_stack([np.diff(rows.row_splits) - seconds, seconds]).ravel()
    return TokenRows.from_lengths(rows.token_ids, 0 * rows.segment_ids, lengths)
