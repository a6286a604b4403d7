"""Adds up the size of a cache's blobs, without listing the folders that have not changed.

`usage.json` keeps each folder's total with the folder's ctime. A total is used only while that time
is the same, so other writers need not update the file and can't make it wrong.
"""

from contextlib import suppress
from typing import NamedTuple

import msgspec

from warmpipe.errors import CorruptArtifact
from warmpipe.store import files
from warmpipe.store.contents import blobs
from warmpipe.store.tree import SHARD, Tree

_MAX_BYTES = 1 << 16


class Usage(NamedTuple):
    """The bytes and number of all blobs, including those that no entry names."""

    size: int
    files: int


class _Shard(msgspec.Struct, frozen=True):
    changed_ns: int
    size: int
    files: int


def measure(tree: Tree) -> Usage:
    noted: dict[str, _Shard] = {}
    with suppress(OSError, CorruptArtifact, ValueError, RecursionError):
        noted = msgspec.json.decode(files.read(tree.usage, _MAX_BYTES), type=dict[str, _Shard])
    shards = {}
    for child in files.children(tree.blobs, SHARD):
        if child.is_dir(follow_symlinks=False) and (found := files.status(child.path)):
            shard = noted.get(child.name)
            if shard is None or shard.changed_ns != found.st_ctime_ns:
                sizes = [status.st_size for _, _, status in blobs.in_shard(child)]
                shard = _Shard(found.st_ctime_ns, sum(sizes), len(sizes))
            shards[child.name] = shard
    if shards != noted:
        with suppress(OSError):
            tree.write(tree.usage, msgspec.json.encode(shards), replace=True, durable=False)
    return Usage(sum(s.size for s in shards.values()), sum(s.files for s in shards.values()))
