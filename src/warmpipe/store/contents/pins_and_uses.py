"""Records which entries are pinned and when each was last used, as empty files named by id."""

import os
from datetime import UTC, datetime

from warmpipe.keys.entry import Entry
from warmpipe.keys.manifest import Manifest
from warmpipe.store import files
from warmpipe.store.layout import DIGEST, Layout


def touch(layout: Layout, entry_id: str) -> None:
    path = layout.used / entry_id
    try:
        os.utime(path, follow_symlinks=False)
    except (FileNotFoundError, PermissionError):
        layout.write(path, b"", replace=True, durable=False)


def pinned(layout: Layout) -> set[str]:
    layout.refresh(layout.pins)
    return {child.name for child in files.children(layout.pins, DIGEST)}


def is_pinned(layout: Layout, entry_id: str) -> bool:
    layout.refresh(layout.pins)
    return files.status(layout.pins / entry_id) is not None


def describe(layout: Layout, manifest: Manifest, pinned: bool) -> Entry:
    used = files.status(f"{layout.used}/{manifest.id}")
    last_used = datetime.fromtimestamp(used.st_mtime, UTC) if used else None
    return Entry.from_manifest(manifest, last_used, pinned)
