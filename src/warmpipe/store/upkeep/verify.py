"""Checks every manifest and rehashes every blob."""

from contextlib import suppress

import msgspec

from warmpipe.errors import CorruptArtifact
from warmpipe.keys.manifest import MAX_BLOB_BYTES, BlobRef, Manifest, NewerEntry
from warmpipe.keys.records import sha256
from warmpipe.store import files
from warmpipe.store.contents import blobs, manifests
from warmpipe.store.layout import Layout, id_of


class Problem(msgspec.Struct, frozen=True):
    id: str | None
    """The entry's id. `None` for a blob that no entry names."""
    reason: str
    repaired: bool


class VerifyReport(msgspec.Struct, frozen=True, kw_only=True):
    entries: int
    blobs: int
    problems: list[Problem]
    ok: bool
    """Whether the cache is sound now."""


def verify(layout: Layout, repair: bool) -> VerifyReport:
    paths = manifests.all_paths(layout)
    sound: set[BlobRef] = set()
    named: set[str] = set()
    problems = []
    for path in paths:
        manifest = None
        try:
            if manifest := manifests.read(path):
                named.update(ref.digest for ref in manifest.blobs.values())
                for ref in set(manifest.blobs.values()) - sound:
                    blobs.read(layout, ref)
                    sound.add(ref)
        except NewerEntry:
            pass  # Its blobs are checked below, against their names.
        except CorruptArtifact as error:
            if manifest and not _is_current(layout, manifest):
                continue  # It was pruned or rebuilt while we read.
            reason = f"entry {manifest.id[:8]}: {error}" if manifest else str(error)
            problems.append(Problem(id_of(path), reason, repair))
            if repair and manifest:
                set_aside(layout, manifest)
            elif repair:
                layout.set_aside(path)
        except OSError as error:  # Not damage, so there is nothing to repair.
            reason = f"entry {id_of(path)[:8]} can't be read: {error.strerror}"
            problems.append(Problem(id_of(path), reason, False))
    stored = [(digest, path) for digest, path, _ in blobs.stored(layout)]
    for digest, blob in stored:
        if digest not in named and _is_damaged(blob, digest):
            problems.append(Problem(None, f"unused blob {digest[:12]} is damaged", repair))
            if repair:
                layout.set_aside(blob)
    ok = all(problem.repaired for problem in problems)
    return VerifyReport(entries=len(paths), blobs=len(stored), problems=problems, ok=ok)


def set_aside(layout: Layout, manifest: Manifest) -> None:
    """Moves away the entry's damaged blobs, and its manifest unless that has been replaced."""
    if _is_current(layout, manifest):
        layout.set_aside(layout.manifest(manifest.key))
    for ref in manifest.blobs.values():
        if _is_damaged(path := layout.blob(ref.digest), ref.digest):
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
