"""The PyTorch script that `bertline run` is compared with: it tokenizes, trains, scores and saves.

python peer_job.py TASK ENCODER_FOLDER INPUT.npz OUTPUT.npz

It runs in the peer's environment, and does not import Bertline. Batches are grouped by length.
"""

import json
import math
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import peer
import torch
import transformers

_BATCH_SIZE, _BATCHES_SORTED_TOGETHER, _MAX_LENGTH = 32, 50, 128
_IGNORED = -100
_PROBLEM_TYPES = {"multilabel": "multi_label_classification", "regression": "regression"}

type Span = tuple[int, int, int]  # start, end and the number of the entity's type


class Examples:
    """A tokenized split. A tagger's targets are BIO tags, on the first token of each word."""

    def __init__(self, task: str, tokenizer: Any, texts: list[list[str]], targets: list[Any]) -> None:
        self._tokenizer = tokenizer
        self.tokens = tokenizer(*texts, truncation=True, max_length=_MAX_LENGTH)
        self.targets = self._labels = targets
        if task == "tagging":
            self._labels = list(map(_tags, self.tokens.encodings, targets))

    def batches(self, order: np.ndarray) -> list[list[int]]:
        pool = _BATCH_SIZE * _BATCHES_SORTED_TOGETHER
        pools = (order[start : start + pool] for start in range(0, len(order), pool))
        rows = [row for rows in pools for row in sorted(rows, key=lambda row: len(self.tokens[int(row)]))]
        return [rows[start : start + _BATCH_SIZE] for start in range(0, len(rows), _BATCH_SIZE)]

    def inputs(self, rows: Sequence[int]) -> dict[str, Any]:
        columns = {name: [values[row] for row in rows] for name, values in self.tokens.items()}
        labels = [torch.tensor(self._labels[row]) for row in rows]
        stacked = (
            torch.nn.utils.rnn.pad_sequence(labels, batch_first=True, padding_value=_IGNORED)
            if labels[0].ndim
            else torch.stack(labels)
        )
        return {**self._tokenizer.pad(columns, return_tensors="pt"), "labels": stacked}


def _words(encoding: Any) -> dict[int, tuple[int, int]]:
    """Returns the character offsets of each word, under the index of its first token."""
    words = sorted(set(encoding.word_ids) - {None})
    return {encoding.word_to_tokens(word)[0]: encoding.word_to_chars(word) for word in words}


def _tags(encoding: Any, spans: Sequence[Span]) -> list[int]:
    """Returns 0 for O, and 1 and 2 for the first type's B and I, and so on."""
    tags = [_IGNORED] * len(encoding)
    for token, (start, _) in _words(encoding).items():
        covering = (2 * kind + 1 + (start > first) for first, last, kind in spans if first <= start < last)
        tags[token] = next(covering, 0)
    return tags


def _entities(encoding: Any, tags: np.ndarray) -> set[Span]:
    """Decodes tags as seqeval does: an I that continues nothing starts an entity."""
    spans: list[Span] = []
    previous = None
    for token, (start, end) in _words(encoding).items():
        kind, is_inside = divmod(int(tags[token]) - 1, 2) if tags[token] else (None, False)
        if kind is not None:
            spans.append((spans.pop()[0] if is_inside and kind == previous else start, end, kind))
        previous = kind
    return set(spans)


def score(task: str, logits: list[np.ndarray], examples: Examples) -> float:
    """Returns accuracy, Pearson's correlation, micro F1 or entity F1."""
    if task == "tagging":
        found = [_entities(examples.tokens[row], values.argmax(1)) for row, values in enumerate(logits)]
        true = [set(map(tuple, spans)) for spans in examples.targets]
        return 2 * sum(map(len, map(set.intersection, found, true))) / sum(map(len, found + true))
    outputs, targets = np.array(logits), np.array(examples.targets)
    if task == "regression":
        return float(np.corrcoef(outputs[:, 0], targets)[0, 1])
    if task == "multilabel":
        return float(2 * targets[outputs > 0].sum() / (targets.sum() + (outputs > 0).sum()))
    return float(np.mean(outputs.argmax(1) == targets))


def run(task: str, folder: str, job: Mapping[str, Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    kind = "Token" if task == "tagging" else "Sequence"
    model = getattr(transformers, f"AutoModelFor{kind}Classification").from_pretrained(
        folder,
        num_labels=job["outputs"],
        problem_type=_PROBLEM_TYPES.get(task),
        dtype=torch.float32,
        ignore_mismatched_sizes=True,
    )
    train, test = (Examples(task, tokenizer, **job[split]) for split in ("train", "test"))
    random, steps = np.random.default_rng(0), job["epochs"] * math.ceil(len(train.targets) / _BATCH_SIZE)
    step = peer.make_update_step(model.train(), job["rate"], job["precision"], steps)
    for _ in range(job["epochs"]):
        batches = train.batches(random.permutation(len(train.targets)))
        for index in random.permutation(len(batches)):
            step(lambda rows=batches[index]: model(**train.inputs(rows)).loss)

    model.eval()
    logits: dict[int, np.ndarray] = {}
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16, enabled=job["precision"] == "bfloat16"):
        for rows in test.batches(np.arange(len(test.targets))):
            inputs = test.inputs(rows) | {"labels": None}
            logits.update(zip(rows, model(**inputs).logits.float().numpy(), strict=True))
    with tempfile.TemporaryDirectory() as saved:
        model.save_pretrained(saved)
    return {
        "score": score(task, [logits[row] for row in sorted(logits)], test),
        "versions": f"PyTorch {torch.__version__}, transformers {transformers.__version__}",
    }


if __name__ == "__main__":
    task_name, encoder, source, destination = sys.argv[1:]
    np.savez(destination, **run(task_name, encoder, json.loads(str(np.load(source)["job"]))))
