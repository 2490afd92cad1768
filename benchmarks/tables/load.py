"""A load test on loopback, through a push and a rollback, beside a plain FastAPI server."""

import argparse
import asyncio
import itertools
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import aiohttp
import numpy as np
import orjson
import psutil

from benchmarks.common import ENCODERS, print_row
from benchmarks.processes import BERTLINE, running_server
from benchmarks.tables import serving, whole_job
from models.inference.model import load_once
from registry.serving_folder import ServingFolder

_CONNECTIONS = 64
_SECONDS, _PEER_SECONDS = 120, 20
# Another text's answer would hardly have the same class and be this near in its score.
_TOLERANCE = 0.01


@dataclass
class Load:
    seconds: list[float] = field(default_factory=list)  # of each answered request
    answers: list[tuple[int, str | None, float]] = field(default_factory=list)  # row, label and score
    versions: set[str] = field(default_factory=set)
    failures: int = 0
    megabytes: list[float] = field(default_factory=list)  # the server's memory at each second


def report(arguments: argparse.Namespace) -> None:
    out, prepared = (
        whole_job.trained_model("banking77", arguments),
        whole_job.prepare("banking77", arguments, ENCODERS["MiniLM"]),
    )
    texts = np.random.default_rng(0).permutation(prepared.dataset.splits["test"]["text"].to_pylist()).tolist()
    peer, tokenizer = serving.peer_files(prepared, "MiniLM", out, arguments.peer)
    expected = load_once(str(ServingFolder(out).folder(1)), "auto").predict({"text": texts})
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copytree(out / "serving" / "1", f"{scratch}/serving/1")
        folder = ServingFolder(scratch)
        second = folder.manifest(1).model_copy(update={"model_id": "second"})
        events: list[Callable[[], object]] = [
            lambda: folder.push(folder.folder(1), second, over=1),
            lambda: folder.roll_back(None),
        ]
        with running_server([BERTLINE, "serve", scratch, "--port=0"]) as server:
            ours = asyncio.run(_apply_load(*server, texts, _SECONDS, events))
    with running_server(
        [sys.executable, "-m", "benchmarks.fastapi_peer", serving.in_int8(peer), tokenizer]
    ) as server:
        theirs = asyncio.run(_apply_load(*server, texts, _PEER_SECONDS, []))
    print_row(
        "Server", "Requests a second", "p50", "p99", "Failed", "MB in each sixth of the test", heading=True
    )
    for name, load, seconds in (("`bertline serve`", ours, _SECONDS), ("FastAPI", theirs, _PEER_SECONDS)):
        latencies = (f"{1000 * value:.0f} ms" for value in np.quantile(load.seconds, [0.5, 0.99]))
        memory = ", ".join(f"{np.median(part):.0f}" for part in np.array_split(load.megabytes, 6))
        print_row(name, f"{len(load.seconds) / seconds:,.0f}", *latencies, load.failures, memory)
    wrong = sum(
        label != expected["label"][row] or abs(score - expected["score"][row]) > _TOLERANCE
        for row, label, score in ours.answers
    )
    versions = ", ".join(sorted(ours.versions))
    print(
        f"\nVersions {versions} gave {len(ours.answers):,} answers, and {wrong} differ from the text's own."
    )


async def _apply_load(
    url: str, server: psutil.Process, texts: list[str], seconds: int, events: Sequence[Callable[[], object]]
) -> Load:
    """Sends one text in each request. The events are spaced evenly through the test."""
    load, rows, end = Load(), itertools.cycle(range(len(texts))), time.monotonic() + seconds

    async def keep_asking(session: aiohttp.ClientSession) -> None:
        while (started := time.monotonic()) < end:
            try:
                async with session.post(
                    f"{url}:predict", json={"instances": [texts[row := next(rows)]]}
                ) as response:
                    [answer] = orjson.loads(await response.read())["predictions"]
            except aiohttp.ClientError:
                load.failures += 1
                continue
            load.seconds.append(time.monotonic() - started)
            load.answers.append((row, answer.get("label"), answer["score"]))
            load.versions.add(response.headers.get("Bertline-Version", ""))

    async def watch_memory() -> None:
        while time.monotonic() < end:
            load.megabytes.append(server.memory_info().rss / 1e6)
            await asyncio.sleep(1)

    async def cause_events() -> None:
        for event in events:
            await asyncio.sleep(seconds / (len(events) + 1))
            await asyncio.to_thread(event)

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(
            watch_memory(), cause_events(), *(keep_asking(session) for _ in range(_CONNECTIONS))
        )
    return load
