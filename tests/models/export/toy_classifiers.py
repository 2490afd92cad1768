"""Toy classifiers for the Hugging Face export. scripts/transformers_references.py runs this as a module."""

import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import safetensors.numpy

from models.export import huggingface
from models.export.portable import PortableModel
from models.export.tokenizer_files import write_tokenizer
from models.tasks import TASKS
from tests.models.encoders.references import load_reference
from tests.records import toy_manifest

# For each checkpoint, with its task unless that is classification: the pooling and the hidden widths.
CLASSIFIERS = {
    "bert": ("mean", []),
    "distilbert": ("max", [5]),
    "electra": ("mean", [5, 4]),
    "albert": ("cls", []),
    "roberta": ("cls", [5]),
    "mpnet": ("mean", []),
    "deberta-v3": ("max", []),
    "modernbert": ("mean", []),
    "modernbert.tagging": ("mean", [5]),
    "modernbert.qa": ("mean", []),
    "mobilebert": ("mean", []),
}
TEXTS = ["A b É d", "", "x ? y", "l o n g " * 9]
LABELS = ["billing", "bug", "delivery"]


def portable_model(checkpoint, task, weights, pooling="mean"):
    manifest = toy_manifest(tokens={"max_length": 12})
    task = TASKS[task](dict.fromkeys(LABELS, 1))
    return PortableModel(checkpoint, manifest, task, weights, task.pooling(pooling, checkpoint))


def toy_classifier(name):
    folder, _, task = name.partition(".")
    (checkpoint, _), (pooling, hidden_widths) = load_reference(folder), CLASSIFIERS[name]
    task = task or "classification"
    # Unlike a Generator's, a RandomState's numbers are the same in every NumPy release.
    rng, weights = np.random.RandomState(0), checkpoint.weights()
    widths = [
        checkpoint.architecture.width,
        *hidden_widths,
        TASKS[task](dict.fromkeys(LABELS, 1)).objective.width,
    ]
    for number, layer in enumerate([*range(len(hidden_widths)), "output"]):
        weights[f"head/{layer}/kernel"] = rng.normal(size=widths[number : number + 2]).astype(np.float32)
        weights[f"head/{layer}/bias"] = rng.normal(size=widths[number + 1]).astype(np.float32)
    return portable_model(checkpoint, task, weights, pooling)


def write_export(model, folder):
    folder.mkdir(exist_ok=True)
    write_tokenizer(model, folder)
    huggingface.write_weights(model, folder)
    huggingface.write_head_config(model, folder)
    return folder


def checksum(folder):
    """Returns a hash of what transformers builds the model from: its code, its config and its weights."""
    weights = safetensors.numpy.load_file(folder / "model.safetensors")
    content = [
        (folder / "classifier.py").read_text(),
        json.loads((folder / "config.json").read_text()),
        {name: value.tolist() for name, value in weights.items()},
    ]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


if __name__ == "__main__":
    folders = {name: write_export(toy_classifier(name), Path(sys.argv[1], name)) for name in CLASSIFIERS}
    print(json.dumps({name: {"checksum": checksum(path), "texts": TEXTS} for name, path in folders.items()}))
