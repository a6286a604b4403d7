import pytest

from support.hub import hub  # noqa: F401
from warmpipe.remote import signing_keys
from warmpipe.remote.backends import contract
from warmpipe.store import Store


@pytest.fixture(autouse=True)
def _short_pauses(monkeypatch):
    monkeypatch.setattr(contract, "_PAUSES_SECONDS", (0.01, 0.02, 0.04))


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


class FolderSite:
    """A remote, and a back door to its files."""

    def __init__(self, root):
        self.root = root
        self.address = str(root)

    @property
    def files(self):
        shared = (self.root / "v1" / name for name in ("entries", "blobs", "signatures"))
        found = (path for folder in shared for path in folder.rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_bytes() for path in found}

    def change(self, changes):
        for name, data in changes.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if data is not None:
                path.write_bytes(data)


class HubSite:
    address = "hf://acme/graphs"

    def __init__(self, server):
        self._repos = server.repos

    @property
    def files(self):
        files = self._repos["acme/graphs"].files if self._repos else {}
        return {name: data for name, data in files.items() if name.startswith("v1/")}

    def change(self, changes):
        self._repos["acme/graphs"].commit(changes)


@pytest.fixture(params=["folder", "hub"])
def site(request, tmp_path):
    if request.param == "hub":
        return HubSite(request.getfixturevalue("hub"))
    return FolderSite(tmp_path / "share")
