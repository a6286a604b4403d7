"""Moves a damaged entry out of a cache's way, so that its graph is fetched or built again."""

from contextlib import suppress

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.encoding import sha256
from warmpipe.keys.manifest import MAX_BLOB_BYTES, Manifest
from warmpipe.store import files
from warmpipe.store.contents import manifests
from warmpipe.store.tree import Tree


def set_aside(tree: Tree, manifest: Manifest) -> None:
    """Moves away the entry's damaged blobs, and its manifest unless that has been replaced."""
    if _is_current(tree, manifest):
        tree.set_aside(tree.manifest(manifest.key))
    for ref in manifest.blobs.values():
        path = tree.blob(ref.digest)
        if _is_damaged(path, ref.digest):
            tree.set_aside(path)


def _is_current(tree: Tree, manifest: Manifest) -> bool:
    path = tree.manifest(manifest.key)
    tree.refresh(path.parent)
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
