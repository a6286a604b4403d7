"""Reads and writes blobs: immutable files that are named by the SHA-256 of their contents."""

import os
import re
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.encoding import sha256
from warmpipe.keys.manifest import BlobRef
from warmpipe.store import files
from warmpipe.store.tree import SHARD, Tree

DOOMED = ".doomed"
"""Marks a blob that a prune will delete unless a new entry names it. Readers still use it."""

_NAME = re.compile(rf"[0-9a-f]{{64}}({re.escape(DOOMED)})?")


def read(tree: Tree, ref: BlobRef) -> bytes:
    """Returns the blob's verified bytes, or raises `CorruptArtifact`."""
    path = tree.blob(ref.digest)
    # A prune may rename it there and back meanwhile, and NFS may remember it as missing.
    for candidate in (path, f"{path}{DOOMED}") * 2:
        try:
            return _verified(candidate, ref)
        except FileNotFoundError:
            tree.refresh(path.parent)
    raise CorruptArtifact(f"blob {ref.digest[:12]} is missing")


def put(tree: Tree, ref: BlobRef, data: bytes) -> bool:
    """Writes the blob if it is missing or damaged. Returns whether it wrote."""
    path = tree.blob(ref.digest)
    tree.refresh(path.parent)
    with suppress(FileNotFoundError, CorruptArtifact):
        if files.read(path, ref.size) == data:
            return False
    # Writers of one name write the same bytes, so it doesn't matter who wins.
    return tree.write(path, data, replace=True)


def check(ref: BlobRef, data: bytes) -> bytes:
    if len(data) != ref.size:
        raise CorruptArtifact(f"it has {len(data)} bytes, not {ref.size}")
    if (found := sha256(data)) != ref.digest:
        raise CorruptArtifact(f"its contents hash to {found[:12]}")
    return data


def stored(tree: Tree, but: Container[str] = ()) -> Iterator[tuple[str, Path, os.stat_result]]:
    """Yields the digest, path and status of each blob file whose name is not in `but`."""
    for shard in files.children(tree.blobs, SHARD):
        if shard.is_dir(follow_symlinks=False):
            yield from in_shard(shard, but)


def in_shard(
    shard: os.DirEntry[str], but: Container[str] = ()
) -> Iterator[tuple[str, Path, os.stat_result]]:
    for child in files.children(shard.path, _NAME):
        is_ours = child.name.startswith(shard.name) and not child.is_dir(follow_symlinks=False)
        if is_ours and child.name not in but and (found := files.status(child.path)):
            yield child.name.removesuffix(DOOMED), Path(child.path), found


def _verified(path: files.AnyPath, ref: BlobRef) -> bytes:
    try:
        return check(ref, files.read(path, ref.size))
    except CorruptArtifact as error:
        raise CorruptArtifact(f"blob {ref.digest[:12]} is damaged: {error}") from None
