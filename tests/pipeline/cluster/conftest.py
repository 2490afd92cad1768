import pytest

from tests.pipeline.cluster.stand_ins import Storage


@pytest.hookimpl(tryfirst=True)
def pytest_itemcollected(item):
    item.add_marker(pytest.mark.long)


@pytest.fixture
def bucket(monkeypatch):
    with Storage() as storage:
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", storage.url)
        storage._client.cache_clear()
        yield storage
    storage._client.cache_clear()
