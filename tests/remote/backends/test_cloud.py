"""Credentials, failures and forks, against MinIO."""

import os
import re
import subprocess
import sys

import pytest

from support.entries import make_entry
from support.fleet import reading
from support.loopback import Reply
from support.object_stores import KEY, SECRET, access_denied
from support.sites import list_remote, only
from warmpipe import Cache
from warmpipe.errors import RemoteError, UsageError
from warmpipe.remote import addresses
from warmpipe.remote.retries import RemoteTimeout
from warmpipe.remote.sync.commands import opener, pull, push

pytestmark = only("s3")

ALWAYS = float("inf")


@pytest.fixture
def entry(builder):
    return builder.publish(*make_entry())


def test_a_profile_gives_credentials_and_the_endpoint(site, builder, entry, monkeypatch):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"):
        monkeypatch.delenv(name)
    with open(os.environ["AWS_CONFIG_FILE"], "w") as file:
        file.write(f"[profile ci]\nregion = eu-west-1\nendpoint_url = {site.server.url}\n")
        file.write(f"aws_access_key_id = {KEY}\naws_secret_access_key = {SECRET}\n")
    monkeypatch.setenv("AWS_PROFILE", "ci")
    push(builder, site.address)
    assert list_remote(site.address) == [entry]
    assert all("/eu-west-1/" in request.token for request in site.server.requests)


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"AWS_SECRET_ACCESS_KEY": "wrong"}, "403.*SignatureDoesNotMatch.*AWS_ACCESS_KEY_ID"),
        ({"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""}, "no credentials for S3"),
        ({"AWS_SKIP_SIGNATURE": "true"}, "403.*AccessDenied"),
        ({"AWS_PROFILE": "typo"}, "typo"),
    ],
)
def test_bad_credentials_are_named(variables, message, site, builder, entry, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(RemoteError, match=message):
        push(builder, site.address)


def test_a_missing_bucket_is_an_error_and_an_empty_prefix_is_said(site, node, warnings_logged):
    with pytest.raises(RemoteError, match="there is no bucket typo"):
        list_remote("s3://typo/graphs")
    pull(node, f"{site.bucket_url}/typo")
    assert ["holds no entries" in text for text in warnings_logged()] == [True]


def test_a_missing_client_names_the_extra(site, monkeypatch):
    monkeypatch.setattr(addresses, "find_spec", lambda name: None)
    for scheme, extra in (("s3", "s3"), ("gs", "gcs"), ("az", "azure")):
        with pytest.raises(UsageError, match=rf"warmpipe\[{extra}\]"):
            reading(f"{scheme}://graphs")


@pytest.mark.parametrize("landed", [False, True])
@pytest.mark.parametrize("status", [429, 500, 503])
def test_a_failed_write_is_repeated(status, landed, site, builder, entry):
    site.server.fail("put", status, landed=landed, matching="entries")
    assert len(push(builder, site.address).transferred) == 1
    assert list_remote(site.address) == [entry]


def test_slow_down_is_waited_out(site, builder, node, entry, waits):
    push(builder, site.address)
    refusal = Reply(503, b"<Error><Code>SlowDown</Code></Error>")
    site.server.intercept("list", lambda _: refusal, times=10)
    assert len(pull(node, site.address, trust_unsigned=True).transferred) == 1
    assert sum(waits) > 10


@pytest.mark.parametrize(("status", "code"), [(400, "RequestTimeout"), (200, "InternalError")])
@pytest.mark.parametrize("route", ["put", "list"])
def test_s3s_passing_errors_are_retried(route, status, code, site, builder, entry):
    error = Reply(status, f"<Error><Code>{code}</Code><Message>Again</Message></Error>".encode())
    push(builder, site.address)
    late = builder.publish(*make_entry(revision="r2"))
    site.server.intercept(route, lambda _: error, matching="entries")
    assert push(builder, site.address).transferred[0].id == late.id
    site.server.intercept(route, lambda _: error, matching="entries")
    assert len(list_remote(site.address)) == 2


def test_a_versioned_bucket_stores_each_blob_once(site, builder, entry):
    client, name = site.bucket.client, site.bucket.name
    client.put_bucket_versioning(Bucket=name, VersioningConfiguration={"Status": "Enabled"})
    site.server.fail("put", 503, landed=True, matching="blobs")
    push(builder, site.address)
    Cache(builder.root).prune(all=True, remote=site.address)
    versions = client.list_object_versions(Bucket=name)["Versions"]
    assert sum("/blobs/" in each["Key"] for each in versions) == 3


def test_a_bucket_under_object_lock_takes_a_push(site, builder, entry):
    site.server.needs_checksum = True
    push(builder, site.address)
    assert list_remote(site.address) == [entry]


def test_a_store_that_denies_absent_files_works(site, builder, node, entry):
    site.server.denies_absent = True
    push(builder, site.address)
    pull(node, site.address, trust_unsigned=True)
    assert node.at(entry.key) == entry
    site.change({"v1/ab": b"a longer name"})
    assert opener(site.address)().read("v1/a", 100) is None


def test_a_denied_file_is_absent_only_if_a_whole_listing_lacks_it(site):
    site.change({"v1/a": b"text"})
    remote = opener(site.address)()
    site.server.intercept("get", lambda _: access_denied(), times=ALWAYS)
    with pytest.raises(RemoteError, match="403"):
        remote.read("v1/a", 100)

    unfinished = b"<IsTruncated>true</IsTruncated><NextContinuationToken>x</NextContinuationToken>"
    for listing in (access_denied(), Reply(body=b"<Result>%s</Result>" % unfinished)):
        site.server.intercept("list", lambda _, reply=listing: reply)
        with pytest.raises(RemoteError, match="403"):
            remote.read("v1/absent", 100)


def test_a_file_that_arrives_after_it_was_denied_is_read(site):
    def arrive(answer):
        site.change({"v1/a": b"text"})
        return answer()

    site.server.denies_absent = True
    site.server.intercept("list", arrive)
    assert opener(site.address)().read("v1/a", 100) == b"text"


def test_an_oddly_named_object_is_passed_over(site, builder, entry):
    def with_an_odd_name(body):
        row = re.search(b"<Contents>.*?</Contents>", body)[0]
        return body.replace(row, row.replace(b"/entries/", b"/entries//../") + row)

    push(builder, site.address)
    site.server.spoil("list", with_an_odd_name, matching="entries", times=ALWAYS)
    assert list_remote(site.address) == [entry]


def test_a_store_without_conditional_writes_takes_a_push(site, builder, entry):
    site.server.fail("put", 501, matching="entries")
    push(builder, site.address)
    assert list_remote(site.address) == [entry]


def test_a_cut_download_is_repeated(site, builder, node, entry):
    push(builder, site.address)
    site.server.cut("get", matching=entry.blobs["package"].digest)
    pull(node, site.address, trust_unsigned=True)
    assert node.read(entry) == builder.read(entry)


@pytest.mark.parametrize("status", [403, 503])
@pytest.mark.parametrize("route", ["list", "get"])
def test_a_failure_is_not_taken_for_absence(route, status, site, builder, node, entry):
    push(builder, site.address)
    site.server.fail(route, status, times=ALWAYS)
    with pytest.raises(RemoteError, match=str(status)):
        pull(node, site.address, trust_unsigned=True)
    assert not node.root.exists()


def test_a_node_that_may_only_read_can_pull(site, builder, node, entry, warnings_logged):
    push(builder, site.address, trust_unsigned=True)
    site.server.fail("put", 403, times=ALWAYS)
    assert len(pull(node, site.address, trust_unsigned=True).transferred) == 1
    assert warnings_logged() == []


@pytest.mark.parametrize("route", ["list", "put", "get"])
def test_a_server_that_never_answers_times_out(route, site, builder, node, entry, monkeypatch):
    monkeypatch.setenv("WARMPIPE_REMOTE_TIMEOUT", "0.5")
    site.server.hang(route)
    with pytest.raises(RemoteTimeout):
        push(builder, site.address)
        pull(node, site.address, trust_unsigned=True)


def test_a_server_that_is_down_is_named(site):
    site.server.close()
    with pytest.raises(RemoteError, match="the connection to s3://"):
        list_remote(site.address)


def test_a_forked_child_uses_the_remote_with_no_helper_process(site, builder, node, entry):
    code = """if True:
        import os, sys, warmpipe
        builder, node, remote = sys.argv[1:]
        warmpipe.Cache(builder).push(remote)
        if os.fork() == 0:
            sys.addaudithook(lambda event, _: event == "subprocess.Popen" and print("a helper"))
            print(len(warmpipe.Cache(node).pull(remote, trust_unsigned=True).transferred))
            try:
                warmpipe.Cache(node).pull("s3://typo")
            except warmpipe.RemoteError as error:
                print(error)
        else:
            os.wait()
    """
    command = [sys.executable, "-c", code, builder.root, node.root, site.address]
    assert subprocess.check_output(command, text=True).startswith("1\nthere is no bucket typo")
    assert node.read(entry) == builder.read(entry)
