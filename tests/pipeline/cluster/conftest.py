import pytest

from common import storage
from tests.pipeline.cluster.stand_ins import Storage


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    item.add_marker(pytest.mark.long)


@pytest.fixture
def bucket(monkeypatch):
    with Storage() as server:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.url)
        storage._client.cache_clear()
        yield server
    storage._client.cache_clear()
