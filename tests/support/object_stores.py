"""Real object stores on loopback, behind a gateway that counts requests and can misbehave.

MinIO is S3. It also stands in for Google's XML API, whose own header the gateway
translates. Azurite is Microsoft's emulator of Azure. `tools/servers.sh` installs both.
"""

import contextlib
import functools
import http.client
import json
import os
import shutil
import socket
import subprocess
import time
from datetime import UTC, datetime, timedelta
from ipaddress import IPv4Address
from pathlib import Path

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives import serialization as forms
from cryptography.hazmat.primitives.asymmetric import ec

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


def access_denied():
    return Reply(403, b"<Error><Code>AccessDenied</Code></Error>")


class Gateway(Loopback):
    """Its routes are `list`, `get`, `head`, `put` and `delete`.

    Without `may_delete` it refuses a delete. With `overwrite_deletes` too, it refuses to overwrite
    a file, as Google does. With `needs_checksum` it refuses a put that has none, as S3 does under
    Object Lock. With `denies_absent` it answers 403 for an absent file, as Ceph does.
    """

    may_delete, overwrite_deletes = True, False
    needs_checksum = denies_absent = False

    def __init__(self, port, tls=None):
        super().__init__(tls)
        self._port = port
        self._written = set()

    def handle(self, method, url, headers, body):
        headers = {name.lower(): value for name, value in headers.items()}
        if headers.pop("x-goog-if-generation-match", None) == "0":
            headers["if-none-match"] = "*"
        route = "list" if "list-type=" in url or "comp=list" in url else method.lower()
        request = Request(route, url, headers.get("authorization"), body)
        if headers.get("authorization", "").startswith("Bearer "):
            del headers["authorization"]

        def answer():
            overwrites = route == "put" and url in self._written and "if-none-match" not in headers
            if not self.may_delete and (
                route == "delete" or (overwrites and self.overwrite_deletes)
            ):
                return access_denied()
            if route == "put":
                if self.needs_checksum and "content-md5" not in headers:
                    return Reply(400, b"<Error><Code>InvalidRequest</Code></Error>")
                self._written.add(url)
            reply = _forward(self._port, method, url, headers, body)
            if self.denies_absent and b"<Code>NoSuchKey</Code>" in reply.body:
                return access_denied()
            return reply

        return self.serve(request, answer)


class MetadataTrap(Loopback):
    """Stands for the metadata services and, as a proxy, for all other hosts. None may be asked."""

    def handle(self, method, url, headers, body):
        return self.serve(Request("metadata", url, None, body), lambda: Reply(403))


def isolate(monkeypatch, folder, trap):
    """Leaves the clouds' clients no settings, files or metadata service but a test's own."""
    for name in [*os.environ]:
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_", "STORAGE_EMULATOR", "CLOUDSDK_")):
            monkeypatch.delenv(name)
    for name in (
        "AWS_CONFIG_FILE",
        "AWS_SHARED_CREDENTIALS_FILE",
        "BOTO_CONFIG",
        "CLOUDSDK_CONFIG",
        "AZURE_CONFIG_DIR",
    ):
        monkeypatch.setenv(name, str(folder / name))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("AZURE_TOKEN_CREDENTIALS", "AzureCliCredential")
    for name in (
        "AWS_METADATA_ENDPOINT",
        "AZURE_MSI_ENDPOINT",
        "AZURE_POD_IDENTITY_AUTHORITY_HOST",
    ):
        monkeypatch.setenv(name, trap.url)
    for name in ("http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
        monkeypatch.setenv(name, trap.url)
    for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
        monkeypatch.setenv(name, trap.url.removeprefix("http://"))
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.setenv(name, "127.0.0.1")


def make_certificate(folder):
    """Returns a file with a key and a certificate for 127.0.0.1, and one with just the latter."""
    key, name = ec.generate_private_key(ec.SECP256R1()), x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.now(UTC), timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(
            x509.SubjectAlternativeName([x509.IPAddress(IPv4Address("127.0.0.1"))]), False
        )
        .sign(key, hashes.SHA256())
        .public_bytes(forms.Encoding.PEM)
    )
    secret = key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption())
    (folder / "server.pem").write_bytes(secret + certificate)
    (folder / "trusted.pem").write_bytes(certificate)
    return folder / "server.pem", folder / "trusted.pem"


@functools.cache
def _s3_client(port):
    import botocore.handlers
    import botocore.session

    url, session = f"http://127.0.0.1:{port}", botocore.session.Session()
    session.unregister("before-call.s3", botocore.handlers.add_expect_header)
    return session.create_client(
        "s3", "us-east-1", endpoint_url=url, aws_access_key_id=KEY, aws_secret_access_key=SECRET
    )


class S3Bucket:
    """A new bucket, and a way to its files that passes no gateway."""

    def __init__(self, port, name, *, public=False):
        self.client, self.name = _s3_client(port), name
        self.client.create_bucket(Bucket=name)
        if public:
            resources = [f"arn:aws:s3:::{name}", f"arn:aws:s3:::{name}/*"]
            rule = {"Effect": "Allow", "Principal": "*", "Action": "s3:*", "Resource": resources}
            policy = {"Version": "2012-10-17", "Statement": [rule]}
            self.client.put_bucket_policy(Bucket=name, Policy=json.dumps(policy))

    def names(self):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name)
        return [row["Key"] for page in pages for row in page.get("Contents", ())]

    def get(self, name):
        return self.client.get_object(Bucket=self.name, Key=name)["Body"].read()

    def put(self, name, data):
        self.client.put_object(Bucket=self.name, Key=name, Body=data)

    def delete(self, name):
        self.client.delete_object(Bucket=self.name, Key=name)


class AzureContainer:
    def __init__(self, port, name):
        from azure.storage.blob import ContainerClient

        key = {"account_name": AZURE_ACCOUNT, "account_key": AZURE_KEY}
        self._client = ContainerClient(f"http://127.0.0.1:{port}/{AZURE_ACCOUNT}", name, key)
        self._client.create_container()
        self.names, self.delete = self._client.list_blob_names, self._client.delete_blob

    def get(self, name):
        return self._client.download_blob(name).readall()

    def put(self, name, data):
        self._client.upload_blob(name, data, overwrite=True)
