"""An entry with fields that only a later release knows is never taken for damage."""

import json
import os

import pytest

from support.entries import make_entry
from warmpipe import Cache
from warmpipe.keys.encoding import canonical, sha256
from warmpipe.keys.manifest import Manifest, NewerEntry
from warmpipe.remote import remote_paths
from warmpipe.remote.sync.commands import opener, push

CHANGES = {
    "a field": lambda fields: fields["key"]["machine"].update(ranks=2),
    "a blob": lambda fields: fields["blobs"].update(kernels=fields["blobs"]["package"]),
}


def as_newer(manifest, change=CHANGES["a field"]):
    fields = json.loads(manifest.encode()) | {"checksum": ""}
    change(fields)
    return canonical(fields | {"checksum": sha256(canonical(fields))})


def files_in(folder):
    kept = (path for path in folder.rglob("*") if {"entries", "blobs", "damaged"} & {*path.parts})
    return {path: path.read_bytes() for path in kept if path.is_file()}


@pytest.mark.parametrize("change", CHANGES)
def test_a_cache_leaves_it_alone(change, builder, warnings_logged):
    manifest, blobs = make_entry()
    builder.publish(manifest, blobs)
    builder.tree.manifest(manifest.key).write_bytes(as_newer(manifest, CHANGES[change]))
    before, cache = files_in(builder.root), Cache(builder.root)
    for path in before:
        os.utime(path, (0, 0))
    assert cache.verify(repair=True).problems == []
    assert cache.prune(all=True).removed == []
    with pytest.raises(NewerEntry):
        builder.publish(manifest, blobs)
    assert cache.entries() == []
    assert "a newer release" in warnings_logged()[-1]
    assert files_in(builder.root) == before


def test_a_damaged_name_of_a_field_is_still_damage(builder):
    manifest, blobs = make_entry()
    builder.publish(manifest, blobs)
    builder.tree.manifest(manifest.key).write_bytes(manifest.encode().replace(b"libc", b"libd"))
    assert [problem.id for problem in Cache(builder.root).verify().problems] == [manifest.id]


def test_a_remote_leaves_it_and_the_blobs_that_it_shares_alone(site, builder, key):
    (manifest, blobs), (sibling, _) = make_entry(), make_entry(revision="r2")
    builder.publish(manifest, blobs)
    builder.publish(sibling, blobs)
    push(builder, site.address, sign_key=key)
    path, newer = remote_paths.manifest(manifest.key), as_newer(manifest)
    opener(site.address)().change({path: newer})
    assert len(push(builder, site.address, sign_key=key).different) == 1
    cache = Cache(builder.root)
    assert cache.verify(remote=site.address, repair=True).problems == []
    assert [e.id for e in cache.prune(remote=site.address, all=True).removed] == [sibling.id]
    remote = opener(site.address)()
    assert remote.read(path, 1 << 20) == newer
    for role, ref in Manifest.decode(manifest.encode()).blobs.items():
        assert remote.read(remote_paths.blob(ref), ref.size) == blobs[role]
