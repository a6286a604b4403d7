import pytest

from support.sites import azurite, hub, minio, site  # noqa: F401
from warmpipe.remote import retries
from warmpipe.remote.trust import signing_keys
from warmpipe.store import Store


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "_PAUSES_SECONDS", (0.01, 0.02, 0.04))


@pytest.fixture
def builder(tmp_path):
    return Store(tmp_path / "builder")


@pytest.fixture
def node(tmp_path):
    return Store(tmp_path / "node")


@pytest.fixture
def key(tmp_path):
    """A signing key's file. Its public half is `f"{key}.pub"`."""
    signing_keys.generate(tmp_path / "team")
    return tmp_path / "team"


@pytest.fixture
def other_key(tmp_path):
    signing_keys.generate(tmp_path / "other")
    return tmp_path / "other"


@pytest.fixture
def waits(monkeypatch):
    """The pauses between tries, which take no time."""
    asked = []
    monkeypatch.setattr(retries, "sleep", asked.append)
    return asked
