"""Reads and finds manifest files."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import chain, islice

from warmpipe.errors import CacheMiss, CorruptArtifact, UsageError
from warmpipe.keys.explain import printable
from warmpipe.keys.key import Request
from warmpipe.keys.manifest import MAX_MANIFEST_BYTES, BlobRef, Manifest, NewerEntry, named_blobs
from warmpipe.keys.matching import differences
from warmpipe.store import files
from warmpipe.store.layout import DIGEST, KEY_DEPTH, Layout, id_of, key_files, key_folders

OnDamage = Callable[[CorruptArtifact], None]
OnProblem = Callable[[str, CorruptArtifact | PermissionError], None]

NEAREST_PER_GROUP = 64
"""How many manifests `nearest` reads of the slot, of the structure and of the family."""

_BATCH = 128
_EXAMPLES = 4  # Of the ids that one prefix starts.
_FOLDER = re.compile("([0-9a-f]{16}(/[0-9a-f]{16}){0,2})?")


def read(path: files.AnyPath) -> Manifest | None:
    path = os.fspath(path)
    data = _contents(path)
    return None if data is None else _parse(path, data)


def read_all(paths: list[str], on_problem: OnProblem) -> Iterator[Manifest]:
    """The sound ones of many manifests.

    Each step is done for a whole batch. System calls between the steps of one manifest would
    empty the CPU's caches, which slows the next step.
    """
    for start in range(0, len(paths), _BATCH):
        contents, parsed = {}, []
        for path in paths[start : start + _BATCH]:
            try:
                if (data := _contents(path)) is not None:
                    contents[path] = data
            except (CorruptArtifact, PermissionError) as error:
                on_problem(path, error)
        for path, data in contents.items():
            try:
                parsed.append(_parse(path, data))
            except CorruptArtifact as error:
                on_problem(path, error)
        yield from parsed


def read_each(paths: Iterable[str], on_damage: OnDamage | None = None) -> Iterator[Manifest]:
    for path in paths:
        try:
            manifest = read(path)
        except CorruptArtifact as error:
            if on_damage:
                on_damage(error)
        else:
            if manifest:
                yield manifest


def blobs_of(path: str) -> Collection[BlobRef]:
    """The blobs that a manifest file names, without checking it."""
    try:
        return named_blobs(_contents(path) or b"")
    except CorruptArtifact:
        return ()


def all_paths(layout: Layout) -> list[str]:
    """The path of every manifest, past NFS's cached look-ups."""
    layout.refresh(layout.entries)
    return list(key_files(layout.entries))


def below(layout: Layout, folder: str) -> Iterator[str]:
    """The paths of the manifests at or below `family/structure/slot`, or a start of that."""
    if not _FOLDER.fullmatch(folder):
        raise UsageError(f"{folder!r} is not a key's folder.")
    depth = KEY_DEPTH - (folder.count("/") + 1 if folder else 0)
    return key_files(layout.entries / folder, depth)


def locate(place: object, prefix: str, paths: Iterable[str]) -> str:
    """The one of `paths` whose id starts with `prefix`."""
    start = prefix.strip().lower()
    if not start:
        raise UsageError("the entry's id is empty. `cachectl list` shows the ids.")
    matches = (path for path in paths if id_of(path).startswith(start))
    found = list(islice(matches, 1 if DIGEST.fullmatch(start) else _EXAMPLES))
    if not found:
        raise no_entry(place, prefix)
    if len(found) > 1:
        ids = ", ".join(sorted(id_of(path)[: len(start) + 8] for path in found))
        raise UsageError(f"{start!r} starts several ids, such as {ids}. Give more of it.")
    return found[0]


def locate_all(place: object, prefixes: Iterable[str], paths: Iterable[str]) -> dict[str, str]:
    """`locate` for many prefixes. Returns their paths by id."""
    known = {id_of(path): path for path in paths}
    ids, found = sorted(known), {}
    for prefix in prefixes:
        first = bisect_left(ids, prefix.strip().lower())
        entry_id = locate(place, prefix, ids[first : first + _EXAMPLES])
        found[entry_id] = known[entry_id]
    return found


def no_entry(place: object, prefix: str) -> CacheMiss:
    return CacheMiss(
        f"there is no entry {prefix[:80]!r} in {place}. `cachectl list` shows the ids."
    )


def nearest(layout: Layout, request: Request, structure_bytes: int) -> Manifest | None:
    structure = layout.entries / request.key.module.folder
    others = (path for path in key_folders(structure.parent, 1) if path != str(structure))
    groups = (
        chain.from_iterable(below(layout, folder) for folder in request.folders()),
        _one_of_each_slot(str(structure)),
        chain.from_iterable(islice(_one_of_each_slot(other), 16) for other in others),
    )
    best: tuple[tuple[int, int], Manifest] | None = None
    for paths in groups:
        for manifest in read_each(islice(paths, NEAREST_PER_GROUP)):
            # Of two other structures, the one of more similar length is likely the nearer.
            unlike = abs(manifest.blobs["structure"].size - structure_bytes)
            distance = len(differences(manifest.key, request)), unlike
            if best is None or distance < best[0]:
                best = distance, manifest
        if best and best[0][0] <= 1:
            break
    return best[1] if best else None


def _contents(path: str) -> bytes | None:
    try:
        return files.read(path, MAX_MANIFEST_BYTES)
    except FileNotFoundError:
        return None
    except CorruptArtifact as error:
        raise _damaged(path, str(error)) from None


def _parse(path: str, data: bytes) -> Manifest:
    try:
        manifest = Manifest.decode(data)
    except NewerEntry:
        raise
    except CorruptArtifact as error:
        raise _damaged(path, str(error)) from None
    if not path.endswith(f"/{manifest.key.folder}/{manifest.id}.json"):
        raise _damaged(path, "the manifest lies in another entry's place")
    return manifest


def _damaged(path: str, reason: str) -> CorruptArtifact:
    return CorruptArtifact(f"entry {id_of(path)[:8]} is damaged: {printable(reason[:300])}")


def _one_of_each_slot(structure: str) -> Iterator[str]:
    # The others in a slot are mostly further revisions, which differ in just the same ways.
    for slot in key_folders(structure, 1):
        yield from islice(key_files(slot, 0), 1)
