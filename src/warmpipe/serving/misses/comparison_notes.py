"""Remembers which graphs that were built without weights have agreed with eager code on real ones.

A note is for one build of a graph and one revision. It is kept in the cache. If the cache can't be
written to, it is an empty file in this user's private folder on this machine.
"""

import os
from contextlib import suppress
from pathlib import Path

from warmpipe.errors import StoreError
from warmpipe.keys.encoding import sha256
from warmpipe.keys.manifest import Manifest
from warmpipe.store import Store, files
from warmpipe.store.tree import DIGEST
from warmpipe.system import prebuilt, settings

# A server that fuses a LoRA for each request has a new revision each time.
MAX_NOTES = 1000

_seen: set[str] = set()
"""The contents of the entries whose notes this process has found or made."""


def find(store: Store, manifest: Manifest) -> bool:
    """Whether the entry has a note."""
    if store.was_compared(manifest):
        _seen.add(manifest.content)
        return True
    if _is_on_this_machine(store, manifest):
        add(store, manifest)  # This process may be able to write to the cache.
        return True
    return False


def add(store: Store, manifest: Manifest) -> None:
    """Notes that the entry has agreed. If that fails, the next start only compares it again."""
    _seen.add(manifest.content)
    store.note_compared(manifest)
    if not store.was_compared(manifest):
        with suppress(OSError, StoreError):
            _add_on_this_machine(_path(store, manifest))


def pass_on(store: Store, manifest: Manifest) -> None:
    """Gives another cache the entry's note, if this process has seen one."""
    if manifest.content in _seen:
        store.note_compared(manifest)


def _path(store: Store, manifest: Manifest) -> Path:
    name = sha256(os.fsencode(f"{store.root} {manifest.content}"))
    return settings.temp_dir() / f"warmpipe-compared-{os.getuid()}" / name


def _is_on_this_machine(store: Store, manifest: Manifest) -> bool:
    with suppress(OSError, StoreError):
        path = _path(store, manifest)
        return prebuilt.is_private(path.parent) and path.is_file()
    return False


def _add_on_this_machine(path: Path) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    if not prebuilt.is_private(path.parent):
        return
    path.touch()
    others = [note for note in files.children(path.parent, DIGEST) if note.name != path.name]
    others.sort(key=lambda note: note.stat().st_mtime, reverse=True)
    for note in others[MAX_NOTES - 1 :]:
        files.remove(note.path)
