"""Each cloud's settings mean what they mean to its own tools, and a bad one breaks no call."""

import json
import os
import subprocess
import sys
import traceback
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from support import object_stores, scripts
from support.entries import make_entry
from support.fleet import fetch, find_or_build, reading
from support.loopback import Loopback, Reply, Request, json_reply
from support.sites import list_remote, only
from warmpipe.errors import CorruptArtifact, RemoteError
from warmpipe.lookup import Caches
from warmpipe.remote.sync.commands import opener, push

SECRET = "made-up-and-never-to-be-shown"


class Answering(Loopback):
    """Gives one reply to every request."""

    def __init__(self, reply, tls=None):
        super().__init__(tls)
        self._reply = reply

    def handle(self, method, url, headers, body):
        return self.serve(Request("any", url, headers["authorization"], body), lambda: self._reply)


@pytest.fixture
def proxy(monkeypatch, tmp_path):
    """Gets every request that is not for loopback, and refuses it."""
    with object_stores.MetadataTrap() as trap:
        object_stores.isolate(monkeypatch, tmp_path, trap)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "made-up")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "made-up")
        yield trap


@pytest.mark.parametrize(
    ("remote", "name", "value"),
    [
        ("s3://graphs", "AWS_ACCESS_KEY_ID", f"{SECRET}\n"),
        ("s3://graphs", "AWS_SESSION_TOKEN", f"{SECRET}\n"),
        ("s3://graphs", "AWS_ENDPOINT_URL", "127.0.0.1:9"),
        ("s3://graphs", "AWS_CA_BUNDLE", "/no/such/file"),
        ("gs://graphs", "GOOGLE_APPLICATION_CREDENTIALS", json.dumps({"private_key": SECRET})),
        ("az://graphs", "AZURE_STORAGE_KEY", f"{SECRET}\n{SECRET}"),
    ],
    ids=["key", "token", "endpoint", "bundle", "pasted json", "azure"],
)
def test_a_bad_setting_is_named_once_and_breaks_no_call(
    remote, name, value, proxy, node, key, monkeypatch, warnings_logged
):
    monkeypatch.setenv(name, value)
    caches = Caches.open(node, write_back=remote, sign_key=key)
    at_the_start = warnings_logged()
    assert find_or_build(caches)[0]
    with pytest.raises(RemoteError) as caught:
        list_remote(remote)
    assert SECRET not in "".join([*warnings_logged(), *traceback.format_exception(caught.value)])
    assert name in str(caught.value)
    assert at_the_start == warnings_logged() == [str(caught.value)]
    assert proxy.requests == []


def test_doctor_names_it(proxy, tmp_path, key):
    settings = {"WARMPIPE_REMOTES": f"s3://graphs,{tmp_path}", "WARMPIPE_TRUST_KEYS": f"{key}.pub"}
    settings |= {"AWS_ACCESS_KEY_ID": "test\n", "CXX": "/bin/false"}
    done = scripts.cachectl("doctor", "--json", "--cache-dir", tmp_path, status=1, **settings)
    bad, good = (check for check in json.loads(done.stdout) if check["name"] == "remote")
    assert (bad["status"], good["status"]) == ("error", "ok")
    assert "AWS_ACCESS_KEY_ID has a line break" in bad["detail"]


@pytest.mark.parametrize("error", [SystemExit, KeyboardInterrupt, BaseException])
def test_nothing_that_a_client_raises_leaves_a_miss(error, hub, monkeypatch):
    def panic(*_):
        raise error(f"https://me:{SECRET}@host/file?sig={SECRET}")

    monkeypatch.setattr("warmpipe.remote.backends.hub_calls.get_session", panic)
    monkeypatch.setattr("warmpipe.remote.backends.hub_client.get_session", panic)
    remotes = reading("hf://acme/graphs", trust_unsigned=True)
    try:
        found, problems = fetch(remotes)
    except error:
        pytest.fail("it came out of the miss")
    assert found is None
    assert error.__name__ in str(*problems) and SECRET not in str(*problems)


@only("s3")
def test_a_profiles_services_section_gives_the_endpoint(site, builder, monkeypatch):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(
        f"[default]\nservices = ours\n[services ours]\ns3 =\n  endpoint_url = {site.server.url}\n"
    )
    entry = builder.publish(*make_entry())
    push(builder, site.address)
    assert list_remote(site.address) == [entry]


def use_credential_process(monkeypatch, folder, minutes):
    """Has a program give the keys, which last so long. Returns a function that counts its runs."""
    keys = {
        "Version": 1,
        "AccessKeyId": object_stores.KEY,
        "SecretAccessKey": object_stores.SECRET,
        "Expiration": (datetime.now(UTC) + timedelta(minutes=minutes)).isoformat(),
    }
    program, runs = folder / "keys", folder / "runs"
    program.write_text(f"#!/bin/sh\necho run >>{runs}\necho '{json.dumps(keys)}'\n")
    program.chmod(0o755)
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    Path(os.environ["AWS_CONFIG_FILE"]).write_text(f"[default]\ncredential_process = {program}\n")
    return lambda: len(runs.read_text().split())


@only("s3")
def test_a_miss_fetches_credentials_once(site, node, key, tmp_path, monkeypatch):
    count_runs = use_credential_process(monkeypatch, tmp_path, minutes=600)
    assert find_or_build(Caches.open(node, write_back=site.address, sign_key=key))[0]
    assert site.files
    assert count_runs() == 1


@only("s3")
def test_shared_credentials_are_renewed_before_they_expire(site, tmp_path, monkeypatch):
    count_runs = use_credential_process(monkeypatch, tmp_path, minutes=5)
    opener(site.address)()
    remote = opener(site.address)()
    assert count_runs() == 1
    assert remote.files("v1") == {}
    assert count_runs() == 2


@only("s3")
def test_a_forked_child_fetches_its_own_credentials(site, tmp_path, monkeypatch):
    count_runs = use_credential_process(monkeypatch, tmp_path, minutes=600)
    code = """if True:
        import os, sys
        from warmpipe.remote.sync.commands import opener
        connect = opener(sys.argv[1])
        connect().files("v1")
        if os.fork():
            os.wait()
        connect().files("v1")
    """
    subprocess.run([sys.executable, "-c", code, site.address], check=True)
    assert count_runs() == 2


@only("s3")
def test_keys_that_are_rotated_in_a_file_are_noticed(site, monkeypatch):
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    file = Path(os.environ["AWS_SHARED_CREDENTIALS_FILE"])
    start = f"[default]\naws_access_key_id = {object_stores.KEY}\naws_secret_access_key = "
    file.write_text(f"{start}old")
    with pytest.raises(RemoteError, match="SignatureDoesNotMatch"):
        list_remote(site.address)
    file.write_text(start + object_stores.SECRET)
    assert list_remote(site.address) == []


@only("s3")
def test_aws_ca_bundle_is_trusted_and_nothing_else(site, minio, tmp_path, monkeypatch):
    server, trusted = object_stores.make_certificate(tmp_path)
    with object_stores.Gateway(minio, server) as gateway:
        monkeypatch.setenv("AWS_ENDPOINT_URL", gateway.url)
        with pytest.raises(RemoteError):
            list_remote(site.address)
        assert gateway.requests == []
        monkeypatch.setenv("AWS_CA_BUNDLE", str(trusted))
        assert list_remote(site.address) == []


@pytest.mark.parametrize(
    ("remote", "variables", "host"),
    [
        ("s3://graphs", {"AWS_REGION": "cn-north-1"}, "graphs.s3.cn-north-1.amazonaws.com.cn"),
        ("s3://graphs", {"AWS_REGION": "eu-west-1"}, "graphs.s3.eu-west-1.amazonaws.com"),
        ("az://graphs", {"AZURE_CLOUD_NAME": "AzureChinaCloud"}, "acme.blob.core.chinacloudapi.cn"),
    ],
)
def test_a_region_has_its_own_host(remote, variables, host, proxy, monkeypatch):
    azure = {"AZURE_STORAGE_ACCOUNT": "acme", "AZURE_STORAGE_KEY": object_stores.AZURE_KEY}
    for name, value in (variables | azure).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RemoteError):
        list_remote(remote)
    assert {request.url for request in proxy.requests} == {f"{host}:443"}


@only("gs")
def test_google_takes_a_federated_identity(site, builder, tmp_path, monkeypatch):
    (tmp_path / "oidc").write_text("the job's token")
    with Answering(json_reply({"access_token": "exchanged", "expires_in": 3600})) as exchange:
        account = {
            "type": "external_account",
            "audience": "made-up",
            "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
            "token_url": exchange.url,
            "credential_source": {"file": str(tmp_path / "oidc")},
        }
        (tmp_path / "account.json").write_text(json.dumps(account))
        monkeypatch.delenv("STORAGE_EMULATOR_HOST")
        monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
        monkeypatch.setenv(
            "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", f"{site.server.url}/storage/v1/"
        )
        entry = builder.publish(*make_entry())
        push(builder, site.address)
        assert list_remote(site.address) == [entry]
        assert len(exchange.requests) == 1
        os.utime(tmp_path / "account.json", (0, 0))  # As if it had been replaced.
        assert list_remote(site.address) == [entry]
        assert len(exchange.requests) == 2
    assert {request.token for request in site.server.requests} == {"Bearer exchanged"}


def test_azure_takes_the_login_of_az(proxy, tmp_path, monkeypatch):
    server, trusted = object_stores.make_certificate(tmp_path)
    token = json.dumps({"accessToken": "from-az", "expires_on": 4_000_000_000})
    (tmp_path / "az").write_text(f"#!/bin/sh\necho run >>{tmp_path}/runs\necho '{token}'\n")
    (tmp_path / "az").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    empty = b'<?xml version="1.0"?><EnumerationResults><Blobs/><NextMarker/></EnumerationResults>'
    with Answering(Reply(200, empty, {"Content-Type": "application/xml"}), server) as azure:
        for name in ("REQUESTS_CA_BUNDLE", "SSL_CERT_FILE"):
            monkeypatch.setenv(name, str(trusted))
        monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "acme")
        monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"{azure.url}/acme")
        assert list_remote("az://graphs") == list_remote("az://others") == []
    assert (tmp_path / "runs").read_text() == "run\n"
    assert {request.token for request in azure.requests} == {"Bearer from-az"}
    assert proxy.requests == []


@pytest.mark.wide
@only("az")
def test_azure_is_asked_for_no_more_than_the_limit(site):
    def measure(answer):
        reply = answer()
        sizes.append(len(reply.body))
        return reply

    sizes = []
    site.change({"v1/big": b"x" * 100_000, "v1/full": b"x" * 10, "v1/empty": b""})
    remote = opener(site.address)()
    site.server.intercept("get", measure)
    with pytest.raises(CorruptArtifact):
        remote.read("v1/big", 10)
    assert sizes == [11]
    assert remote.read("v1/full", 10) == b"x" * 10
    assert remote.read("v1/empty", 10) == remote.read("v1/empty", 0) == b""
