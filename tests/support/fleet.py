"""What a node does with the store, with a stand-in for the compiler."""

import os

from support.entries import make_entry, make_key
from warmpipe.errors import CorruptArtifact
from warmpipe.keys.records import sha256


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
