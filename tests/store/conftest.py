import pytest

from warmpipe.cache import Cache
from warmpipe.store import Store


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


@pytest.fixture
def cache(store):
    return Cache(store.root)
