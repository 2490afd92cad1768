"""Explains a prediction by occlusion: the model predicts again with each word of the text left out."""

import itertools
import math
import re
from collections.abc import Mapping
from typing import Any

from common.errors import InputError
from models.inference.chunks import concatenate_predictions
from models.inference.model import LoadedModel, all_layers_signature
from preprocessing.features import WORD_PATTERN

# In a text with more words than this, neighbouring words are left out together.
_MAX_SPANS = 128
# A model that truncates reads at most this many characters per token, so the rest of a text can be ignored.
_MAX_CHARACTERS_PER_TOKEN = 50
_MAX_WINDOWED_CHARACTERS = 100_000
_WORDS = re.compile(rf"{WORD_PATTERN}|[^\w\s]+")


def explain(model: LoadedModel, texts: Mapping[str, str]) -> list[dict[str, Any]]:
    """Returns the spans of one row's texts with their weights, the most important first."""
    from models.tasks import task_for

    task, max_length = task_for(model.manifest), model.manifest.tokens.max_length
    if not task.uses_windows:
        texts = {name: text[: _MAX_CHARACTERS_PER_TOKEN * max_length] for name, text in texts.items()}
    elif max(map(len, texts.values())) > _MAX_WINDOWED_CHARACTERS:
        raise InputError(
            "For a model that was trained with `windows`, --explain takes texts of at most "
            f"{_MAX_WINDOWED_CHARACTERS:,} characters."
        )
    max_words = None if task.uses_windows else max_length
    spans = [(name, *span) for name, text in texts.items() for span in _word_spans(text, max_words)]
    # The first row is the original, and each further row lacks one span.
    variants = {name: [text] * (len(spans) + 1) for name, text in texts.items()}
    for row, (name, start, end) in enumerate(spans, 1):
        variants[name][row] = f"{texts[name][:start]} {texts[name][end:]}"
    # Rounding to int8, or leaving at another exit, would change a score by more than most words do.
    predictions = model.saved_model.predict(variants, all_layers_signature(model.manifest))
    # The first row chooses the class to explain, so it is the prediction that the user sees.
    shown = model.predict({name: [text] for name, text in texts.items()})
    scores = task.head.explanation_score(concatenate_predictions([shown, predictions]))
    _, original_score, *occluded_scores = scores
    weighted_spans = [
        {
            "input": name,
            "text": texts[name][start:end],
            "start": start,
            "end": end,
            "weight": float(f"{original_score - score:.4g}"),
        }
        for (name, start, end), score in zip(spans, occluded_scores, strict=True)
    ]
    return sorted(weighted_spans, key=lambda span: -task.head.importance(span["weight"]))


def _word_spans(text: str, max_words: int | None) -> list[tuple[int, int]]:
    """Returns the start and end offsets of each word, or of each group of words in a long text."""
    words = [match.span() for match in _WORDS.finditer(text)][:max_words]
    size = max(math.ceil(len(words) / _MAX_SPANS), 1)
    return [(group[0][0], group[-1][1]) for group in itertools.batched(words, size, strict=False)]
