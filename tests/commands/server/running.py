"""Starts `bertline serve` as a real process, on a free port of loopback."""

import contextlib
import re
import time

import httpx

from tests.cli import Started


def wait_for(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


class Client(httpx.Client):
    def __init__(self, process, url):
        super().__init__(base_url=url.partition("/v1/")[0], trust_env=False, timeout=60)
        self.process, self.url = process, url

    def predict(self, **body):
        return self.post(f"{self.url}:predict", json=body)

    def metric(self, name):
        return float(re.search(rf"^bertline_{name} (.*)", self.get("/metrics").text, re.MULTILINE)[1])


@contextlib.contextmanager
def serving(model, *options, prepare=None):
    started = Started("serve", model, "--port", 0, *options, prepare=prepare)
    try:
        wait_for(lambda: "http://" in started.stderr or started.returncode is not None)
        assert started.returncode is None, started.stderr
        with Client(started, re.search(r"http://\S+", started.stderr)[0]) as client:
            yield client
    finally:
        started.process.kill()
