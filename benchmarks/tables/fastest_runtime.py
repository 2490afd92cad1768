"""Compares a trained version, in each way that it can be served, with ONNX Runtime on the same encoder."""

import argparse
from pathlib import Path

import numpy as np

from benchmarks.common import ENCODERS, print_row
from benchmarks.processes import BERTLINE, Contestant, measure, running_server
from benchmarks.tables import runtimes, serving, whole_job
from models.inference import predictor
from models.inference.chunks import predict_in_chunks
from models.inference.model import LoadedModel, all_layers_signature, load_once
from models.tasks import task_for
from preprocessing.labels.base import Rows
from registry.versions import find_version

SETS = ("banking77", "clinc150", "snips", "mrpc", "sst2", "wnut17")
_TIMED_CHARACTERS = 30_000
_SORTED, _SINGLE = (serving.MODES.index(mode) for mode in ("Sorted by length", "One at a time"))


def report(arguments: argparse.Namespace) -> None:
    modes = [f"{who}: {mode}" for who in ("`serve`'s runtime", "SavedModel") for mode in ("one", "sorted")]
    columns = ("Layers", "Score: all layers, served", *modes, "Through HTTP", "`predict`")
    print_row("Set, runtime", *columns, heading=True)
    for name in arguments.sets or SETS:
        out = whole_job.trained_model(name, arguments)
        version, prepared = (
            Path(str(find_version(str(out)))),
            whole_job.prepare(name, arguments, ENCODERS["MiniLM"]),
        )
        model, test = load_once(str(version), "auto"), prepared.dataset.splits["test"].to_pydict()
        rows = list(zip(*(test[column] for column in model.manifest.inputs), strict=True))
        rows = [rows[index] for index in np.random.default_rng(0).permutation(len(rows))]
        count = np.searchsorted(np.cumsum([len("".join(row)) for row in rows]), _TIMED_CHARACTERS)
        peer, tokenizer = serving.peer_files(prepared, "MiniLM", out, arguments.peer)
        with running_server([BERTLINE, "serve", version, "--port=0"]) as (url, _):
            contestants = {
                "stored": Contestant(runtimes.stored_runtime, version),
                "int8": Contestant(runtimes.onnx_runtime, serving.in_int8(peer), tokenizer),
                "http": Contestant(runtimes.over_http, url),
                "saved": Contestant(runtimes.saved_model, version),
                "float32": Contestant(runtimes.onnx_runtime, peer, tokenizer),
            }
            rates, _peaks = serving.compare(contestants, rows[: count - count % 32])
        early_exit = model.manifest.training.early_exit
        print_row(
            f"{name}, {model.runtime}",
            f"{early_exit.mean_layers if early_exit else model.manifest.layers:.1f}",
            ", ".join(f"{score:.1%}" for score in _scores(model, test)),
            *(
                f"{rates[ours][mode]:,.0f} ({rates[ours][mode] / rates[theirs][mode]:.2f})"
                for ours, theirs in (("stored", "int8"), ("saved", "float32"))
                for mode in (_SINGLE, _SORTED)
            ),
            f"{rates['http'][_SORTED] / rates['stored'][_SORTED]:.0%}",
            f"{measure([BERTLINE, 'predict', version, '--', *rows[0]]).seconds:.1f} s",
        )


def _scores(model: LoadedModel, test: Rows) -> list[float]:
    """Returns the mean row score of the SavedModel with all layers, and of the runtime that is served."""
    metrics, texts = task_for(model.manifest).metrics, {name: test[name] for name in model.manifest.inputs}
    all_layers = predictor.predict_many(model.folder, texts, all_layers_signature(model.manifest))
    served = predict_in_chunks(model.predict, texts)
    return [float(metrics.row_scores(predictions, test).mean()) for predictions in (all_layers, served)]
