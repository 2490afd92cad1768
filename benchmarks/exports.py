"""Runs each version's Hugging Face export in transformers, and compares it with the ONNX export."""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime

from benchmarks.common import run_peer
from models.export import huggingface, onnx_graph
from models.export.portable import PortableModel
from models.export.tokenizer_files import write_tokenizer
from models.inference.onnx_model import INPUTS
from registry.versions import find_version

_TEXTS = [
    "Why was I charged twice in São Paulo?",
    "my card",
    "The parcel that Ana sent on Monday is late again.",
]


def largest_difference(model: PortableModel, peer: str, folder: Path) -> float:
    write_tokenizer(model, folder)
    huggingface.write_weights(model, folder)
    huggingface.write_head_config(model, folder)
    onnx_graph.write_onnx(model, folder / "model.onnx")
    texts = [_TEXTS, _TEXTS[::-1]][: len(model.manifest.inputs)]
    reference = run_peer(peer, "exported", folder, texts=texts, kind=model.task.head.transformers_class)
    inputs = {name: reference.get(name, 0 * reference["input_ids"]) for name in INPUTS}
    [actual] = onnxruntime.InferenceSession(folder / "model.onnx").run(None, inputs)
    expected, is_real = reference["outputs"], reference["attention_mask"] > 0
    if model.head.kind == "l2_normalize":
        expected = (expected * is_real[..., None]).sum(1)
        expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    return float(np.abs(actual - expected)[slice(None) if model.pooling else is_real].max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="output folders; an embedding model must use mean pooling")
    parser.add_argument("--peer", required=True, help="a Python that has PyTorch and transformers")
    arguments = parser.parse_args()
    worst = 0.0
    for name in arguments.models:
        model = PortableModel.from_version(Path(str(find_version(name))))
        with tempfile.TemporaryDirectory() as folder:
            difference = largest_difference(model, arguments.peer, Path(folder))
        print(f"{model.manifest.task}, {model.source.family.name}: {difference:.1e}", flush=True)
        worst = max(worst, difference)
    sys.exit(int(worst > 1e-3))


if __name__ == "__main__":
    main()
