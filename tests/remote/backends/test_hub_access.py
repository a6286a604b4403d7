"""A Hub remote that only reads, and one whose token changes while it is open."""

import os
from pathlib import Path

import pytest
from huggingface_hub import constants

from support.entries import make_entry
from support.hub import TOKEN
from support.sites import FLAT, only
from warmpipe.errors import RemoteError
from warmpipe.remote import retries
from warmpipe.remote.addresses import parse_address
from warmpipe.remote.backends.schemes import connector
from warmpipe.remote.contract import Access
from warmpipe.remote.sync.commands import pull, push

BUCKET = FLAT[0]
RENEWED = "hf_madeUpRenewedTokenForTests"

both = only("hub", BUCKET)


def reader(site, *, push):
    return connector(parse_address(site.address), Access(30, 30, push, only_reads=True))()


def make_public(hub):
    hub.public_buckets.update(hub.buckets)
    for repo in hub.repos.values():
        repo.private = False


def log_in(hub, token):
    """Does what `hf auth login` does, and makes the Hub refuse the token before."""
    Path(os.environ["HF_TOKEN_PATH"]).write_text(token)
    hub.write_token = token


@both
def test_a_write_back_remote_is_read_at_its_head_with_no_token(site, monkeypatch):
    site.change({"v1/pins/a": b"old"})
    make_public(site.server)
    monkeypatch.delenv("HF_TOKEN")
    remote = reader(site, push=True)
    assert site.server.requests == []
    assert remote.read("v1/pins/a", 10) == b"old"
    assert [*remote.files("v1/pins")] == ["v1/pins/a"]
    site.change({"v1/pins/a": b"new", "v1/pins/b": b""})
    assert remote.read("v1/pins/a", 10) == b"new"
    assert [*remote.files("v1/pins")] == ["v1/pins/a", "v1/pins/b"]


@both
@pytest.mark.parametrize("token", [TOKEN, ""], ids=["token", "none"])
def test_an_absent_remote_is_empty_only_if_a_push_will_create_it(token, site, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", token)
    written, other = reader(site, push=True), reader(site, push=False)
    assert written.read("v1/pins/a", 10) is None
    assert written.files("v1/pins") == {}
    with pytest.raises(RemoteError, match="there is no"):
        other.read("v1/pins/a", 10)
    with pytest.raises(RemoteError, match="there is no"):
        other.files("v1/pins")

    monkeypatch.setenv("HF_TOKEN", TOKEN)
    site.change({"v1/pins/a": b"new"})
    assert written.read("v1/pins/a", 10) == b"new"


@both
def test_an_expired_token_is_not_taken_for_an_absent_remote(site):
    # Over HTTPS the client gives this meaning to any 401, but for one exact message.
    missing = {"X-Error-Code": "RepoNotFound"}
    site.server.fail("*", 401, message="The token is expired", headers=missing, times=2)
    remote = reader(site, push=True)
    with pytest.raises(RemoteError, match="valid token"):
        remote.read("v1/pins/a", 10)
    with pytest.raises(RemoteError, match="valid token"):
        remote.files("v1/pins")


@both
def test_a_write_back_remote_gets_the_token_though_implicit_use_is_off(site, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    site.change({"v1/pins/a": b"private"})
    assert reader(site, push=True).read("v1/pins/a", 10) == b"private"


@only(BUCKET)
@pytest.mark.parametrize("is_written", [False, True])
def test_a_bucket_that_only_reads_notes_a_use(is_written, site, monkeypatch):
    site.change({"v1/pins/a": b""})
    remote = reader(site, push=is_written)
    remote.note_use(["a" * 64])
    assert f"v1/used/{'a' * 64}" in site.all_files()
    assert not site.server.seen("bucket_info")

    monkeypatch.delenv("HF_TOKEN")
    site.server.requests.clear()
    with pytest.raises(RemoteError, match="needs a token"):
        remote.note_use(["a" * 64])
    assert site.server.requests == []


@both
def test_an_open_remote_takes_a_renewed_token_and_shows_neither(site, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    log_in(site.server, TOKEN)
    site.change({"v1/pins/a": b"text"})
    remote = reader(site, push=False)
    assert remote.read("v1/pins/a", 10) == b"text"
    log_in(site.server, RENEWED)
    assert remote.read("v1/pins/a", 10) == b"text"
    assert [*remote.files("v1/pins")] == ["v1/pins/a"]
    site.server.fail("*", 400, message=f"neither {TOKEN} nor {RENEWED}")
    with pytest.raises(RemoteError, match="neither <token> nor <token>"):
        remote.files("v1/pins")


@pytest.mark.parametrize(
    ("site", "route"),
    [
        ("hub", "info"),
        ("hub", "resolve"),
        pytest.param("bucket", "bucket_batch", marks=BUCKET.marks),
    ],
    indirect=["site"],
)
def test_a_token_that_is_renewed_during_a_wait_is_used(route, site, builder, node, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    log_in(site.server, TOKEN)
    monkeypatch.setattr(retries, "sleep", lambda _: log_in(site.server, RENEWED))
    entry = builder.publish(*make_entry())
    site.server.fail(route, 429, headers={"Retry-After": 5})
    push(builder, site.address)
    pull(node, site.address, trust_unsigned=True)
    assert node.at(entry.key) == entry
    assert site.server.write_token == RENEWED
