"""Clears the files that no entry needs: those of killed writers, and old notes and locks."""

import os
import re
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress

from warmpipe.keys.manifest import Claims, Manifest
from warmpipe.store import files
from warmpipe.store.locks.lock import TURN_FILE
from warmpipe.store.tree import DIGEST, KEY_DEPTH, KEY_FOLDER, SHARD, Tree, key_files

GRACE_SECONDS = 3600.0
"""How long an unused file is kept. It exceeds the time of any write, and any skew of clocks."""
KEEP_DAMAGED_SECONDS = 7 * 86_400.0
KEEP_FAILURES_SECONDS = 30 * 86_400.0

_SET_ASIDE = re.compile(r"[0-9a-f]{64}(\.json|\.doomed)?\.[0-9a-f]{16}")


def is_older(found: os.stat_result | None, seconds: float) -> bool:
    return found is not None and max(0.0, time.time() - found.st_mtime) >= seconds


def abandoned(folder: files.AnyPath) -> list[str]:
    """The temporary files and folders in `folder` whose writer must be dead."""
    return _older(files.children(folder, files.TEMPORARY), GRACE_SECONDS)


def leftovers(tree: Tree, live: Collection[Manifest | Claims], max_age: float) -> list[str]:
    """The paths to remove. These include all failures and damaged files older than `max_age`."""
    ids, checksums = {each.id for each in live}, {each.checksum for each in live}
    ids |= {each.graph for each in live if isinstance(each, Manifest)}
    found = [path for top in (tree.root, tree.top, tree.staging) for path in abandoned(top)]
    for notes in (tree.used, tree.compared):
        unused = (child for child in files.children(notes, DIGEST) if child.name not in ids)
        found += _older(unused, GRACE_SECONDS)
    found += _older(files.children(tree.damaged, _SET_ASIDE), min(max_age, KEEP_DAMAGED_SECONDS))
    found += [
        path
        for path in key_files(tree.failures)
        if is_older(files.status(path), min(max_age, KEEP_FAILURES_SECONDS))
    ]
    shards = _folders(tree.signatures, SHARD)
    for folder in (folder for shard in shards for folder in _folders(shard, DIGEST)):
        if os.path.basename(folder) not in checksums:
            found += _older(files.children(folder, DIGEST), GRACE_SECONDS)
    for folder in _folders(tree.locks, DIGEST):
        turns = list(files.children(folder, TURN_FILE))
        if len(idle := _older(iter(turns), GRACE_SECONDS)) == len(turns):
            found += idle
    return found


def clear(paths: list[str]) -> None:
    """Removes files and empty folders. Errors are ignored, because a leftover does no harm."""
    for path in paths:
        with suppress(OSError):
            if os.path.isdir(path):
                os.rmdir(path)
            else:
                files.remove(path)


def clear_empty_folders(tree: Tree) -> None:
    _clear_empty(tree.entries, *[KEY_FOLDER] * KEY_DEPTH)
    _clear_empty(tree.failures, *[KEY_FOLDER] * KEY_DEPTH)
    _clear_empty(tree.blobs, SHARD)
    _clear_empty(tree.signatures, SHARD, DIGEST)
    _clear_empty(tree.locks, DIGEST)


def clear_emptied(top: files.AnyPath, removed: Iterable[files.AnyPath]) -> None:
    """Removes the folders below `top` that became empty when these files were removed."""
    for folder in {os.path.dirname(path) for path in removed}:
        with suppress(OSError):
            while folder.startswith(f"{top}/"):
                os.rmdir(folder)
                folder = os.path.dirname(folder)


def _clear_empty(folder: files.AnyPath, *levels: re.Pattern[str]) -> None:
    clear(abandoned(folder))
    for child in _folders(folder, levels[0]):
        if levels[1:]:
            _clear_empty(child, *levels[1:])
        with suppress(OSError):
            os.rmdir(child)


def _folders(folder: files.AnyPath, pattern: re.Pattern[str]) -> list[str]:
    found = files.children(folder, pattern)
    return [child.path for child in found if child.is_dir(follow_symlinks=False)]


def _older(children: Iterator[os.DirEntry[str]], seconds: float) -> list[str]:
    return [child.path for child in children if is_older(files.status(child.path), seconds)]
