"""What is published is signed, and nothing that nodes refuse stands in its way."""

from pathlib import Path

import pytest

from support.entries import make_entry
from support.fleet import find_or_build
from support.sites import only
from warmpipe import Cache, RemoteError, UntrustedArtifact, UsageError
from warmpipe.lookup import Caches
from warmpipe.remote import remote_paths
from warmpipe.remote.sync.commands import pull, push
from warmpipe.remote.trust import signing_keys
from warmpipe.store import Store


@pytest.fixture
def outsider(tmp_path):
    """A cache with another build of the usual entry."""
    store = Store(tmp_path / "outsider")
    store.publish(*make_entry(payload=b"another build"))
    return store


def pulls(site, node, key):
    return len(pull(node, site.address, trust_keys=f"{key}.pub").transferred)


@only("folder")
def test_a_push_follows_the_setting(site, builder, node, key, monkeypatch):
    builder.publish(*make_entry())
    monkeypatch.setenv("WARMPIPE_SIGN_KEY", str(key))
    Cache(builder.root).push(site.address)
    assert pulls(site, node, key) == 1


@pytest.mark.parametrize("signer", ["a stranger", pytest.param("nobody", marks=pytest.mark.wide)])
def test_a_signed_entry_replaces_one_that_nodes_refuse(
    signer, site, builder, outsider, node, key, other_key
):
    push(outsider, site.address, sign_key=other_key if signer == "a stranger" else None)
    manifest = builder.publish(*make_entry())
    assert len(push(builder, site.address, sign_key=key).transferred) == 1
    assert pulls(site, node, key) == 1 and node.at(manifest.key) == manifest


@only("s3")
def test_write_back_replaces_it_too(site, outsider, builder, node, key):
    push(outsider, site.address)
    built, digest = find_or_build(Caches.open(builder, write_back=site.address, sign_key=key))
    second = Caches.open(node, write_back=site.address, sign_key=key)
    assert built and find_or_build(second) == (False, digest)


@only("folder")
def test_another_keys_entry_stays_if_it_is_trusted_or_pinned(
    site, builder, outsider, key, other_key
):
    [theirs] = push(outsider, site.address, sign_key=other_key).transferred
    builder.publish(*make_entry())
    before = site.files
    assert push(builder, site.address, sign_key=key, trust_keys=f"{other_key}.pub").different
    Cache(builder.root).pin(theirs.id, remote=site.address)
    with pytest.raises(UntrustedArtifact, match=r"is pinned.*cachectl unpin"):
        push(builder, site.address, sign_key=key)
    assert site.files == before


@only("folder")
def test_an_unsigned_push_to_signed_entries_is_refused(site, builder, key, warnings_logged):
    builder.publish(*make_entry())
    push(builder, site.address)
    assert ["nodes will refuse" in text for text in warnings_logged()] == [True]
    push(builder, site.address, sign_key=key)
    before = site.files
    builder.publish(*make_entry(revision="r2"))
    with pytest.raises(UntrustedArtifact, match=r"is not signed.*WARMPIPE_SIGN_KEY"):
        push(builder, site.address)
    assert site.files == before


@only("folder", "s3")
def test_verify_finds_a_lost_signature_and_a_repair_signs(site, builder, node, key, monkeypatch):
    builder.publish(*make_entry())
    push(builder, site.address, sign_key=key)
    site.change(dict.fromkeys(filter(remote_paths.is_signature, site.files)))
    cache, before = Cache(builder.root), site.files
    for repair in (False, True):
        report = cache.verify(remote=site.address, repair=repair)
        assert not report.ok and "is not signed" in report.problems[0].reason
    assert site.files == before
    monkeypatch.setenv("WARMPIPE_SIGN_KEY", str(key))
    assert cache.verify(remote=site.address, repair=True).ok
    assert pulls(site, node, key) == 1


@only("s3")
def test_a_build_ahead_of_time_fails_if_its_graph_was_not_written_back(site, node, key):
    site.server.fail("put", 403, times=float("inf"))
    caches = Caches.open(node, write_back=site.address, sign_key=key)
    find_or_build(caches)
    with pytest.raises(RemoteError, match=r"(?s)not written back.*403.*cachectl push"):
        caches.write_back.finish()


@pytest.mark.parametrize("line_break", ["\n", "\\n", " "])
def test_a_trusted_key_may_be_text(line_break, builder, node, key, other_key, monkeypatch):
    builder.publish(*make_entry())
    push(builder, share := key.parent / "share", sign_key=key)
    text = Path(f"{key}.pub").read_text().replace("\n", line_break)
    monkeypatch.setenv("WARMPIPE_TRUST_KEYS", f"{other_key}.pub,{text}")
    assert len(pull(node, share).transferred) == 1


def test_a_secret_key_is_not_taken_or_shown_as_a_trusted_one(key):
    secret = key.read_text()
    with pytest.raises(UsageError, match="in place of its file") as caught:
        signing_keys.read_public(Path(f"{key}.pub").read_text() + secret)
    assert secret.splitlines()[1] not in str(caught.value)
