"""A remote of each kind, with a back door to its files. `server` is what counts its requests."""

import hashlib
import time
import uuid

import pytest

from support import object_stores
from support.hub import hub  # noqa: F401
from support.logs import end_logs
from support.object_stores import azurite, minio  # noqa: F401
from warmpipe.remote.backends import hub_client
from warmpipe.remote.upkeep.backend import RemoteBackend
from warmpipe.store import Store
from warmpipe.store.upkeep.commands import entries

_SHARED = ("v1/entries/", "v1/blobs/", "v1/signatures/")


def list_remote(address):
    """The manifests that `cachectl list --remote` finds."""
    return [manifest for _, manifest in entries(RemoteBackend(address, Store.open(None)))]


class _Site:
    server = None

    @property
    def files(self):
        """The files of its entries."""
        return {name: data for name, data in self.all_files().items() if name.startswith(_SHARED)}


class FolderSite(_Site):
    def __init__(self, root):
        self.root = root
        self.address = str(root)

    def all_files(self):
        found = (path for path in self.root.rglob("*") if path.is_file())
        return {str(path.relative_to(self.root)): path.read_bytes() for path in found}

    def change(self, changes):
        for name, data in changes.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            path.unlink(missing_ok=True)
            if data is not None:
                path.write_bytes(data)


class HubSite(_Site):
    address = "hf://acme/graphs"

    def __init__(self, server):
        self.server = server

    def all_files(self):
        return dict(self.server.repos["acme/graphs"].files) if self.server.repos else {}

    def change(self, changes):
        (self.server.repos.get("acme/graphs") or self.server.add_repo("acme/graphs")).commit(
            changes
        )


class BucketSite(_Site):
    address = "hf://buckets/acme/graphs/team"

    def __init__(self, server):
        self.server = server

    def all_files(self):
        files = self.server.buckets.get("acme/graphs", {})
        return {name.removeprefix("team/"): data for name, (data, _, _) in files.items()}

    def change(self, changes):
        files = self.server.buckets.setdefault("acme/graphs", {})
        for name, data in changes.items():
            files.pop(f"team/{name}", None)
            if data is not None:
                files[f"team/{name}"] = data, hashlib.sha256(data).hexdigest(), time.time()


class CloudSite(_Site):
    _PREFIX = "our graphs/é+1"

    def __init__(self, bucket_url, client, gateway):
        self.address = f"{bucket_url}/{self._PREFIX}"
        self.bucket_url, self.server, self.bucket = bucket_url, gateway, client

    def all_files(self):
        paths = [*self.bucket.names()]
        assert all(path.startswith(f"{self._PREFIX}/") for path in paths)
        return {p[len(self._PREFIX) + 1 :]: self.bucket.get(p) for p in paths}

    def change(self, changes):
        for name, data in changes.items():
            if data is None:
                self.bucket.delete(f"{self._PREFIX}/{name}")
            else:
                self.bucket.put(f"{self._PREFIX}/{name}", data)


def _cloud_site(kind, request, monkeypatch):
    name, port = uuid.uuid4().hex, request.getfixturevalue("azurite" if kind == "az" else "minio")
    gateway = object_stores.Gateway(port).__enter__()
    request.addfinalizer(gateway.close)
    account = object_stores.AZURE_ACCOUNT
    variables = {
        "s3": {
            "AWS_ENDPOINT_URL": gateway.url,
            "AWS_ACCESS_KEY_ID": object_stores.KEY,
            "AWS_SECRET_ACCESS_KEY": object_stores.SECRET,
        },
        "gs": {"STORAGE_EMULATOR_HOST": gateway.url},
        "az": {
            "AZURE_STORAGE_CONNECTION_STRING": f"AccountName={account};"
            f"AccountKey={object_stores.AZURE_KEY};BlobEndpoint={gateway.url}/{account};"
        },
    }[kind]
    for variable, value in variables.items():
        monkeypatch.setenv(variable, value)
    if kind == "az":
        client = object_stores.AzureContainer(port, name)
    else:
        client = object_stores.S3Bucket(port, name, public=kind == "gs")
    return CloudSite(f"{kind}://{name}", client, gateway)


_BUCKET = pytest.param(
    "bucket", marks=pytest.mark.skipif(not hub_client.HAS_BUCKETS, reason="the client has none")
)
_WIDE = [pytest.param(kind, marks=pytest.mark.wide) for kind in ("gs", "az")]
FLAT = [_BUCKET, "s3", *_WIDE]
SERVERS = ["hub", *FLAT]
WITH_LEASES = ["folder", "s3", *_WIDE]


def only(*kinds):
    return pytest.mark.parametrize("site", kinds, indirect=True)


@pytest.fixture(params=["folder", *SERVERS])
def site(request, tmp_path, monkeypatch):
    if request.param == "folder":
        yield FolderSite(tmp_path / "share")
    elif request.param in ("hub", "bucket"):
        yield (HubSite if request.param == "hub" else BucketSite)(request.getfixturevalue("hub"))
    else:
        with object_stores.MetadataTrap() as trap:
            object_stores.isolate(monkeypatch, tmp_path, trap)
            yield _cloud_site(request.param, request, monkeypatch)
            end_logs()
        assert trap.requests == []
