"""The queue, with a stand-in model whose calls can be seen."""

import asyncio

import numpy as np

from commands.server.batching import Batcher
from commands.server.rest import Refusal


class Words:
    """Returns each text's words, padded as a tagger's entities are."""

    def __init__(self):
        self.calls = []

    def call(self, texts, signature):
        self.calls.append(texts["text"])
        if "bad" in texts["text"]:
            raise ValueError("bad")
        rows = [text.split() for text in texts["text"]]
        width = max(map(len, rows))
        words = np.array([row + [""] * (width - len(row)) for row in rows], object)
        return {"words": words, "count": np.array([len(row) for row in rows])}


def answers(requests, max_waiting=10):
    async def ask():
        batcher = Batcher(max_waiting, lambda rows: None)
        calls = (batcher.predict(model, "serving_default", {"text": texts}) for model, texts in requests)
        return await asyncio.gather(*calls, return_exceptions=True)

    return asyncio.run(ask())


def test_waiting_requests_share_a_batch_and_keep_their_own_padding():
    model = Words()
    first, second = answers([(model, ["a", "b c"]), (model, ["d e f"])])
    assert model.calls == [["a", "b c", "d e f"]]
    assert (first["words"].tolist(), second["words"].tolist()) == ([["a", ""], ["b", "c"]], [["d", "e", "f"]])


def test_a_batch_ends_at_the_token_budget_and_at_another_version():
    old, new, long = Words(), Words(), "word " * 1000
    answers([(old, [long]), (old, ["a"]), (old, [long]), (new, ["b"])])
    assert (old.calls, new.calls) == ([[long, "a"], [long]], [["b"]])


def test_a_failing_request_does_not_fail_its_batch():
    model = Words()
    good, bad = answers([(model, ["a"]), (model, ["bad"])])
    assert good["words"].tolist() == [["a"]] and isinstance(bad, ValueError)


def test_a_full_queue_refuses_at_once():
    model = Words()
    *_, refused = answers([(model, ["a"])] * 3, max_waiting=2)
    assert isinstance(refused, Refusal) and refused.status == 503 and model.calls == [["a", "a"]]
