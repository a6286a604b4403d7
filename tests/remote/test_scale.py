"""The number of requests does not grow with the number of entries."""

import gzip

import pytest

from support.entries import make_entry
from support.sites import SERVERS, list_remote, only
from warmpipe import Cache
from warmpipe.errors import CorruptArtifact
from warmpipe.remote import remote_paths
from warmpipe.remote.sync.commands import pull, push

pytestmark = only(*SERVERS)


def fill(store, count):
    return [
        store.publish(*make_entry(model=f"acme/m{n // 2}", shape=(1, 4, 8, n + 1)))
        for n in range(count)
    ]


def requests_of(site, action):
    site.server.requests.clear()
    action()
    return len(site.server.requests)


@pytest.mark.parametrize("count", [40, pytest.param(1000, marks=pytest.mark.wide)])
def test_requests_follow_what_is_new(count, site, builder, node, key):
    site.server.page_size = 1000  # As on the Hub.
    fill(builder, count)
    push(builder, site.address, sign_key=key)
    trust = {"trust_keys": f"{key}.pub"}
    made = {
        "push": requests_of(site, lambda: push(builder, site.address, sign_key=key)),
        "one model": requests_of(site, lambda: pull(node, site.address, model="acme/m7", **trust)),
        "list": requests_of(site, lambda: Cache(node.root).entries(remote=site.address)),
    }
    assert len(list(node.scan(""))) == 2
    assert len(pull(node, site.address, **trust).transferred) == count - 2
    made["pull"] = requests_of(site, lambda: pull(node, site.address, **trust))
    print(site.address, count, made)
    assert max(made.values()) <= 18, made


@pytest.mark.parametrize("index", [None, b"", b"junk", gzip.compress(b"[[[", mtime=0)])
def test_the_index_is_only_a_hint(index, site, builder):
    entries = fill(builder, 10)
    push(builder, site.address)
    site.change({remote_paths.INDEX: index})
    assert {each.id for each in list_remote(site.address)} == {each.id for each in entries}


def test_the_index_hides_no_change(site, builder, node):
    gone, rebuilt, damaged, *_ = fill(builder, 12)
    push(builder, site.address)
    assert remote_paths.INDEX in site.all_files()
    other, blobs = make_entry(model=rebuilt.model, shape=(1, 4, 8, 2), payload=b"x" * 64)
    site.change({remote_paths.blob(ref): blobs[role] for role, ref in other.blobs.items()})
    changes = {gone.key.id: None, other.key.id: other.encode(), damaged.id: damaged.encode()[::-1]}
    site.change({remote_paths.manifest(m.key): changes[m.id] for m in (gone, other, damaged)})
    with pytest.raises(CorruptArtifact, match="Transferred: 10"):
        pull(node, site.address, trust_unsigned=True)
    assert (node.at(gone.key), node.at(other.key)) == (None, other)
