"""What a node does with the store, with a stand-in for the compiler."""

import os

from support.entries import make_entry, make_key
from warmpipe.errors import CorruptArtifact
from warmpipe.keys.key import Request
from warmpipe.keys.manifest import Built
from warmpipe.keys.records import sha256
from warmpipe.lookup import Lookup


def try_read(store, key, *, fresh=False):
    """The entry's blobs, or `None` for a miss of any kind."""
    try:
        manifest = store.at(key, fresh=fresh)
        return store.read(manifest) if manifest else None
    except CorruptArtifact:
        return None


def get_or_build(store, work=lambda: None, **fields):
    """Looks up, locks, looks again and builds. Returns whether it built, and the package's digest.

    Like real builds, no two give the same bytes.
    """
    key, built = make_key(**fields), False
    blobs = try_read(store, key)
    if blobs is None:
        with store.build_lock(key):
            blobs = try_read(store, key, fresh=True)
            if built := blobs is None:
                work()
                blobs = store.read(store.publish(*make_entry(payload=os.urandom(4096), **fields)))
    return built, sha256(blobs["package"])


def get_through_remote(caches, work=lambda: None, *, wait=True, waits=True, **fields):
    """The same, through the real look-up. With `waits`, it waits for the write-back too."""
    request, builds = Request(make_key(**fields)), []

    def build():
        work()
        builds.append(make_entry(payload=os.urandom(4096), **fields)[1])
        return Built(request.key, builds[0], 1)

    lookup = Lookup(
        *(caches, request, request.folders(), "acme/tiny", b""),
        share_revisions=True,
        must_store=True,
        in_memory=list,
        load=lambda found: sha256(found.blobs["package"]),
        warn_once=lambda *_: None,
    )
    digest = lookup.find() or lookup.build(build, wait=wait)
    assert not waits or caches.write_back.wait(120)
    return bool(builds), digest
