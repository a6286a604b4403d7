"""What a node does with the store, with a stand-in for the compiler."""

import os
import time

from support.entries import make_entry, make_key
from warmpipe.errors import CorruptArtifact
from warmpipe.keys.encoding import sha256
from warmpipe.keys.key import Request
from warmpipe.keys.manifest import Built
from warmpipe.lookup import Caches, Lookup
from warmpipe.store import Store


def try_read(store, key, *, fresh=False):
    """The entry's blobs, or `None` for a miss of any kind."""
    try:
        manifest = store.at(key, fresh=fresh)
        return store.read(manifest) if manifest else None
    except CorruptArtifact:
        return None


def look_up(caches, load=lambda found: found, *, share_revisions=True, must_store=True, **fields):
    """The product's own search for a stand-in entry."""
    request = Request(make_key(**fields))
    return Lookup(
        *(caches, request, request.folders(), "acme/tiny", b""),
        share_revisions=share_revisions,
        must_store=must_store,
        in_memory=list,
        load=load,
        warn_once=lambda *_: None,
    )


def find_or_build(caches, work=lambda: None, *, wait=True, waits=True, must_store=True, **fields):
    """Finds or builds a graph. Returns whether it built, and the stored package's digest.

    `caches` may be a bare store, in which each revision is built. Like real builds, no two give
    the same bytes. With `waits`, it waits for the write-back too.
    """
    is_bare = isinstance(caches, Store)
    caches = Caches(caches) if is_bare else caches
    builds = []

    def build():
        work()
        builds.append(make_entry(payload=os.urandom(4096), **fields)[1])
        return Built(make_key(**fields), builds[0], 1)

    lookup = look_up(
        caches,
        lambda found: sha256(found.blobs["package"]),
        share_revisions=not is_bare,
        must_store=must_store,
        **fields,
    )
    digest = lookup.find() or lookup.build(build, wait=wait)
    assert not waits or caches.wait(120)
    if builds:  # Another build may have been stored first.
        digest = caches.store.at(make_key(**fields), fresh=True).blobs["package"].digest
    return bool(builds), digest


def reading(remotes, **options):
    """The caches of a node that reads through these remotes."""
    return Caches.open(Store.open(None), remotes=remotes, **options)


def fetch(caches, share_revisions=True, **fields):
    """What the remotes alone give for a call, and their problems. It stores nothing."""
    nowhere = Store(caches.store.root / "absent", read_only=True)
    lookup = look_up(
        caches._replace(store=nowhere), share_revisions=share_revisions, must_store=False, **fields
    )
    found = next(lookup._fitting(lookup._afar(time.monotonic())), None)
    return found, lookup._remote_problems


def report_uses(caches):
    """Writes now what the node's logs of uses would write later."""
    for log in caches.uses:
        log.flush()
