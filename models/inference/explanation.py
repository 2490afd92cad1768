"""Which words drove an answer, found by asking the exported model again without each of them."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from common.errors import InputError
from models.inference import predictor
from models.tasks.base import Task
from preprocessing.features import WORD

# A longer text is left out a few neighbouring words at a time, so that it takes no more calls than this.
_MOST_SPANS = 128
# Of a text that the model cuts, nothing lies this many characters for each token from its start.
_CHARACTERS_PER_TOKEN = 50
_MOST_WHOLE_CHARACTERS = 100_000
_WORDS = re.compile(rf"{WORD}|[^\w\s]+")


def explain(task: Task, folder: str, texts: Mapping[str, str], max_length: int) -> list[dict[str, Any]]:
    """The spans of one row's texts, those that back its answer most first."""
    if task.reads_whole_texts:
        if max(map(len, texts.values())) > _MOST_WHOLE_CHARACTERS:
            raise InputError(
                f"--explain reads texts of at most {_MOST_WHOLE_CHARACTERS:,} characters in windows."
            )
    else:
        texts = {name: text[: _CHARACTERS_PER_TOKEN * max_length] for name, text in texts.items()}
    most = None if task.reads_whole_texts else max_length
    spans = [(name, *span) for name, text in texts.items() for span in _spans(text, most)]
    variants = {
        name: [text, *(f"{text[:start]} {text[end:]}" if name == own else text for own, start, end in spans)]
        for name, text in texts.items()
    }
    whole, *without = task.support(predictor.predict(folder, variants))
    found = [
        {
            "input": name,
            "text": texts[name][start:end],
            "start": start,
            "end": end,
            "weight": float(f"{whole - rest:.4g}"),
        }
        for (name, start, end), rest in zip(spans, without, strict=True)
    ]
    return sorted(found, key=lambda one: -task.importance(one["weight"]))


def _spans(text: str, most_words: int | None) -> list[tuple[int, int]]:
    words = [match.span() for match in _WORDS.finditer(text)][:most_words]
    size = max(math.ceil(len(words) / _MOST_SPANS), 1)
    return [(words[first][0], words[first : first + size][-1][1]) for first in range(0, len(words), size)]
