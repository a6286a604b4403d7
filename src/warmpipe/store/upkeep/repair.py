"""Moves a damaged entry out of a cache's way, so that its graph is fetched or built again."""

from contextlib import suppress

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import MAX_BLOB_BYTES, Manifest
from warmpipe.keys.records import sha256
from warmpipe.store import files
from warmpipe.store.contents import manifests
from warmpipe.store.layout import Layout


def set_aside(layout: Layout, manifest: Manifest) -> None:
    """Moves away the entry's damaged blobs, and its manifest unless that has been replaced."""
    if _is_current(layout, manifest):
        layout.set_aside(layout.manifest(manifest.key))
    for ref in manifest.blobs.values():
        path = layout.blob(ref.digest)
        if _is_damaged(path, ref.digest):
            layout.set_aside(path)


def _is_current(layout: Layout, manifest: Manifest) -> bool:
    path = layout.manifest(manifest.key)
    layout.refresh(path.parent)
    with suppress(CorruptArtifact):
        return manifests.read(path) == manifest
    return True


def _is_damaged(path: files.AnyPath, digest: str) -> bool:
    """Whether a blob's contents don't match its name. A manifest's size may be the wrong one."""
    try:
        return sha256(files.read(path, MAX_BLOB_BYTES)) != digest
    except CorruptArtifact:
        return True
    except OSError:
        return False
