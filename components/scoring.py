"""Scores many texts with an exported model, on Beam."""

from collections.abc import Iterator, Mapping, Sequence

from common.progress import progress
from components.beam_map import map_on_beam
from models.inference import predictor
from models.tasks.base import Predictions

type Texts = Mapping[str, Sequence[str]]


def score_on_beam(
    model: str, texts: Texts, beam_args: Sequence[str], scratch: str, signature: str = "serving_default"
) -> Iterator[Predictions]:
    """Yields the predictions in order, one chunk of rows at a time."""
    total = len(next(iter(texts.values())))
    chunks = ((model, signature, chunk, end, total) for chunk, end in predictor.split_into_chunks(texts))
    return map_on_beam(_score, chunks, beam_args, scratch)


def _score(chunk: tuple[str, str, Texts, int, int]) -> Predictions:
    model, signature, texts, end, total = chunk
    predictions = predictor.predict(model, texts, signature)
    if len(next(iter(texts.values()))) < total:
        progress("scoring", end, total)
    return predictions
