"""Scores many texts with an exported model, on Beam."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from common.progress import progress
from components.beam_map import map_on_beam
from models.inference.chunks import split_into_chunks
from models.inference.decoders import Predictions

type Texts = Mapping[str, Sequence[str]]


def score_on_beam(
    predict: Callable[[Texts], Predictions], texts: Texts, beam_args: Sequence[str], scratch: str
) -> Iterator[Predictions]:
    """Yields the predictions in order, one chunk of rows at a time. `predict` is sent to the workers."""
    total = len(next(iter(texts.values())))
    chunks = ((predict, chunk, end, total) for chunk, end in split_into_chunks(texts))
    return map_on_beam(_score, chunks, beam_args, scratch)


def _score(chunk: tuple[Callable[[Texts], Predictions], Texts, int, int]) -> Predictions:
    predict, texts, end, total = chunk
    predictions = predict(texts)
    if len(next(iter(texts.values()))) < total:
        progress("scoring", end, total)
    return predictions
