"""Runs requests one batch at a time. Those that arrive during a batch wait, and form the next one."""

import asyncio
import collections
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from http import HTTPStatus

from commands.server.rest import Columns, Refusal
from models.inference.decoders import Predictions
from models.inference.model import DEFAULT_SIGNATURE, LoadedModel

# Larger batches are no faster for each text, and keep the first request waiting for longer.
_BATCH_TOKENS = 2048
_CHARACTERS_PER_TOKEN, _SPECIAL_TOKENS = 4, 2


@dataclass(frozen=True)
class _Request:
    model: LoadedModel
    signature: str
    texts: Columns
    rows: int
    tokens: int  # an estimate, since tokenizing is part of the model
    result: asyncio.Future[Predictions]


class Batcher:
    def __init__(self, max_waiting: int, on_batch: Callable[[int], None]) -> None:
        """`on_batch` is called with the number of rows in each batch."""
        self._max_waiting, self._on_batch = max_waiting, on_batch
        self._waiting: collections.deque[_Request] = collections.deque()
        # One batch already uses every core.
        self._thread = ThreadPoolExecutor(1, "predict")
        self._worker: asyncio.Task[None] | None = None

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    def require_room(self) -> None:
        if self.waiting >= self._max_waiting:
            message = f"The queue is full, with {self.waiting:,} requests waiting. Try again later."
            raise Refusal(message, HTTPStatus.SERVICE_UNAVAILABLE)

    async def predict(self, model: LoadedModel, signature: str, texts: Columns) -> Predictions:
        self.require_room()
        lengths = [len(text) for column in texts.values() for text in column]
        tokens = sum(lengths) // _CHARACTERS_PER_TOKEN + _SPECIAL_TOKENS * len(lengths)
        result: asyncio.Future[Predictions] = asyncio.get_running_loop().create_future()
        self._waiting.append(_Request(model, signature, texts, len(lengths) // len(texts), tokens, result))
        if not self._worker or self._worker.done():
            self._worker = asyncio.create_task(self._work())
        return await result

    async def _work(self) -> None:
        while self._waiting:
            batch = self._next_batch()
            self._on_batch(sum(request.rows for request in batch))
            outcomes = await asyncio.get_running_loop().run_in_executor(self._thread, _run, batch)
            for request, outcome in zip(batch, outcomes, strict=True):
                if request.result.cancelled():
                    continue
                if isinstance(outcome, Exception):
                    request.result.set_exception(outcome)
                else:
                    request.result.set_result(outcome)

    def _next_batch(self) -> list[_Request]:
        batch = [first := self._waiting.popleft()]
        tokens = first.tokens
        while self._waiting:
            following = self._waiting[0]
            tokens += following.tokens
            is_default = following.signature == first.signature == DEFAULT_SIGNATURE
            if following.model is not first.model or not is_default or tokens > _BATCH_TOKENS:
                break
            batch.append(self._waiting.popleft())
        return batch


def _run(batch: Sequence[_Request]) -> list[Predictions | Exception]:
    """Returns each request's predictions or error. A request that fails does not fail the others."""
    first = batch[0]
    texts = {name: [text for request in batch for text in request.texts[name]] for name in first.texts}
    try:
        predictions = first.model.call(texts, first.signature)
    except Exception as error:
        return [error] if len(batch) == 1 else [_run([request])[0] for request in batch]
    outcomes: list[Predictions | Exception] = []
    start = 0
    for request in batch:
        outcomes.append(_take(predictions, slice(start, start := start + request.rows)))
    return outcomes


def _take(predictions: Predictions, rows: slice) -> Predictions:
    """Returns some rows. Outputs that come with a `count` are padded only as far as these rows need."""
    columns = slice(predictions["count"][rows].max() if "count" in predictions else None)
    return {name: values[(rows, columns)[: values.ndim]] for name, values in predictions.items()}
