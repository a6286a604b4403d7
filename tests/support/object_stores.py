"""Real object stores on loopback, behind a gateway that counts requests and can misbehave.

MinIO is S3. It also stands in for Google's XML API, whose two headers of its own the gateway
translates. Azurite is Microsoft's emulator of Azure. `tools/servers.sh` installs both.
"""

import contextlib
import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import pytest

from support.loopback import Loopback, Reply, Request

KEY, SECRET = "made-up-key", "made-up-secret"
AZURE_ACCOUNT, AZURE_KEY = "madeup", "bWFkZSB1cCBrZXk="

_BUILD = Path(__file__).parents[2] / "build"
_DROPPED_HEADERS = ("transfer-encoding", "connection", "date", "server")


def _program(name, installed):
    if found := shutil.which(_BUILD / installed) or shutil.which(name):
        return found
    missing = f"there is no {name}: run tools/servers.sh {name}"
    return pytest.fail(missing) if os.environ.get("CI") else pytest.skip(missing)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextlib.contextmanager
def _running(command, port, ready_path, folder, **variables):
    with open(folder / "log", "w") as log:
        environment = {"PATH": os.environ["PATH"], "HOME": str(folder), **variables}
        server = subprocess.Popen(command, env=environment, stdout=log, stderr=log)
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError):
                if _forward(port, "GET", ready_path, {}, b"").status < 500:
                    break
            assert server.poll() is None and time.monotonic() < deadline, log.name
            time.sleep(0.1)
        yield port
    finally:
        server.kill()
        server.wait()


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """The port of a MinIO server."""
    folder, port = tmp_path_factory.mktemp("minio"), _free_port()
    program = _program("minio", "minio/bin/minio")
    command = [program, "server", folder / "data", "--address", f"127.0.0.1:{port}"]
    settings = {"ROOT_USER": KEY, "ROOT_PASSWORD": SECRET, "UPDATE": "off", "BROWSER": "off"}
    variables = {f"MINIO_{name}": value for name, value in settings.items()}
    with _running(command, port, "/minio/health/cluster", folder, **variables):
        yield port


@pytest.fixture(scope="session")
def azurite(tmp_path_factory):
    """The port of an Azurite server."""
    folder, port = tmp_path_factory.mktemp("azurite"), _free_port()
    command = [_program("azurite", "azurite/node_modules/.bin/azurite-blob")]
    command += ["--blobHost", "127.0.0.1", "--blobPort", str(port), "--inMemoryPersistence"]
    command += ["--silent", "--disableTelemetry", "--skipApiVersionCheck"]
    with _running(command, port, "/", folder, AZURITE_ACCOUNTS=f"{AZURE_ACCOUNT}:{AZURE_KEY}"):
        yield port


def _forward(port, method, url, headers, body):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as server:
        server.request(method, url, body or None, headers)
        answer = server.getresponse()
        kept = {k.title(): v for k, v in answer.getheaders() if k.lower() not in _DROPPED_HEADERS}
        return Reply(answer.status, answer.read(), kept)


class Gateway(Loopback):
    """Its routes are `list`, `get`, `head`, `put` and `delete`."""

    def __init__(self, port):
        super().__init__()
        self._port = port

    def handle(self, method, url, headers, body):
        headers = {name.lower(): value for name, value in headers.items()}
        if headers.pop("x-goog-if-generation-match", None) == "0":
            headers["if-none-match"] = "*"
        if source := headers.pop("x-goog-copy-source", None):
            headers["x-amz-copy-source"] = source
        if headers.get("authorization") == "Bearer anonymous":
            del headers["authorization"]
        route = "list" if "list-type=" in url or "comp=list" in url else method.lower()
        request = Request(route, url, headers.get("authorization"), body)
        return self.serve(request, lambda: _forward(self._port, method, url, headers, body))


class MetadataTrap(Loopback):
    """Stands where the clouds' clients look for their metadata services, which none may ask."""

    def handle(self, method, url, headers, body):
        return self.serve(Request("metadata", url, None, body), lambda: Reply(403))


def isolate(monkeypatch, folder, trap):
    """Leaves the clouds' clients no settings, files or metadata service but a test's own."""
    for name in [*os.environ]:
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "STORAGE_EMULATOR")):
            monkeypatch.delenv(name)
    for name in ("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"):
        monkeypatch.setenv(name, str(folder / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    for name in ("AWS_METADATA_ENDPOINT", "AZURE_MSI_ENDPOINT"):
        monkeypatch.setenv(name, trap.url)
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, trap.url.removeprefix("http://"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def make_s3_bucket(port, name, *, public=False):
    """Makes a bucket. Returns a client for it that passes no gateway."""
    import botocore.session
    from obstore.store import S3Store

    url = f"http://127.0.0.1:{port}"
    client = botocore.session.Session().create_client(
        "s3", "us-east-1", endpoint_url=url, aws_access_key_id=KEY, aws_secret_access_key=SECRET
    )
    client.create_bucket(Bucket=name)
    if public:
        resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
        rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources}
        policy = {"Version": "2012-10-17", "Statement": [rule]}
        client.put_bucket_policy(Bucket=name, Policy=json.dumps(policy))
    options = {"endpoint": url, "access_key_id": KEY, "secret_access_key": SECRET}
    return S3Store(name, client_options={"allow_http": True}, **options)


def make_azure_container(port, name):
    import base64
    import hmac
    from email.utils import formatdate

    from obstore.store import AzureStore

    headers = {"x-ms-date": formatdate(usegmt=True), "x-ms-version": "2023-11-03"}
    signed = "PUT" + "\n" * 12 + "".join(f"{key}:{value}\n" for key, value in headers.items())
    signed += f"/{AZURE_ACCOUNT}/{AZURE_ACCOUNT}/{name}\nrestype:container"
    digest = hmac.digest(base64.b64decode(AZURE_KEY), signed.encode(), "sha256")
    headers["authorization"] = f"SharedKey {AZURE_ACCOUNT}:{base64.b64encode(digest).decode()}"
    made = _forward(port, "PUT", f"/{AZURE_ACCOUNT}/{name}?restype=container", headers, b"")
    assert made.status == 201, made.body
    options = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}
    endpoint = f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}"
    return AzureStore(name, endpoint=endpoint, client_options={"allow_http": True}, **options)
