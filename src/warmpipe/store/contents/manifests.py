"""Reads and finds manifest files."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice

from warmpipe.errors import CacheMiss, CorruptArtifact, UsageError
from warmpipe.keys.explain import printable
from warmpipe.keys.key import Request
from warmpipe.keys.manifest import MAX_MANIFEST_BYTES, BlobRef, Manifest, NewerEntry, named_blobs
from warmpipe.keys.matching import differences
from warmpipe.store import files
from warmpipe.store.tree import KEY_DEPTH, Tree, id_of, key_files, key_folders

OnDamage = Callable[[CorruptArtifact], None]

NEAREST_PER_GROUP = 64
"""How many manifests `nearest` reads at each level: the slot, the structure and the family."""

_BATCH = 128
_EXAMPLES = 4  # How many ids the error for an ambiguous prefix shows.
_FOLDER = re.compile("([0-9a-f]{16}(/[0-9a-f]{16}){0,2})?")


def read(path: files.AnyPath, data: bytes | None = None) -> Manifest | None:
    """Reads and checks a manifest. Returns `None` if it is missing, and raises if it is damaged."""
    path = os.fspath(path)
    try:
        manifest = Manifest.decode(data or files.read(path, MAX_MANIFEST_BYTES))
        if not path.endswith(f"/{manifest.key.folder}/{manifest.id}.json"):
            raise CorruptArtifact("the manifest lies in another entry's place")
    except FileNotFoundError:
        return None
    except NewerEntry:
        raise
    except CorruptArtifact as error:
        reason = printable(str(error)[:300])
        raise CorruptArtifact(f"entry {id_of(path)[:8]} is damaged: {reason}") from None
    return manifest


def read_ahead(paths: list[str]) -> Iterator[tuple[str, bytes | None]]:
    """Yields arguments for `read`. Reading in batches makes a long listing a tenth faster."""
    for start in range(0, len(paths), _BATCH):
        batch: dict[str, bytes | None] = dict.fromkeys(paths[start : start + _BATCH])
        for path in batch:
            with suppress(OSError, CorruptArtifact):  # `read` tries again, and reports it.
                batch[path] = files.read(path, MAX_MANIFEST_BYTES)
        yield from batch.items()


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
        return named_blobs(files.read(path, MAX_MANIFEST_BYTES))
    except (FileNotFoundError, CorruptArtifact):
        return ()


def all_paths(tree: Tree) -> list[str]:
    """The path of every manifest, including those that another NFS client has just added."""
    tree.refresh(tree.entries)
    return list(key_files(tree.entries))


def below(tree: Tree, folder: str) -> Iterator[str]:
    """The paths of the manifests at or below `family`, `family/structure` or a slot."""
    if not _FOLDER.fullmatch(folder):
        raise UsageError(f"{folder!r} is not a key's folder.")
    depth = KEY_DEPTH - (folder.count("/") + 1 if folder else 0)
    return key_files(tree.entries / folder, depth)


def starting_with(prefix: str, sorted_ids: list[str]) -> list[str]:
    """The first few ids that start with `prefix`."""
    if not (start := prefix.strip().lower()):
        raise UsageError("the entry's id is empty. `cachectl list` shows the ids.")
    first = bisect_left(sorted_ids, start)
    return [each for each in sorted_ids[first : first + _EXAMPLES] if each.startswith(start)]


def locate(place: object, prefixes: Iterable[str], paths: Iterable[str]) -> dict[str, str]:
    """Finds the one path whose id starts with each prefix, and returns these paths by id."""
    known = {id_of(path): path for path in paths}
    ids, found = sorted(known), {}
    for prefix in prefixes:
        if not (matches := starting_with(prefix, ids)):
            raise no_entry(place, prefix)
        if len(matches) > 1:
            start = prefix.strip().lower()
            examples = ", ".join(each[: len(start) + 8] for each in matches)
            raise UsageError(f"{start!r} starts several ids, such as {examples}. Give more of it.")
        found[matches[0]] = known[matches[0]]
    return found


def with_id(tree: Tree, prefix: str) -> Manifest:
    """Reads the manifest that a prefix of an id names."""
    [(entry_id, path)] = locate(tree.root, [prefix], all_paths(tree)).items()
    manifest = read(path)
    if manifest is None:
        raise no_entry(tree.root, entry_id)
    return manifest


def no_entry(place: object, prefix: str) -> CacheMiss:
    return CacheMiss(
        f"there is no entry {prefix[:80]!r} in {place}. `cachectl list` shows the ids."
    )


def nearest(tree: Tree, request: Request, structure_bytes: int) -> Manifest | None:
    structure = tree.entries / request.key.module.folder
    others = (path for path in key_folders(structure.parent, 1) if path != str(structure))
    groups = (
        chain.from_iterable(below(tree, folder) for folder in request.folders()),
        _one_of_each_slot(str(structure)),
        chain.from_iterable(islice(_one_of_each_slot(other), 16) for other in others),
    )
    best: tuple[tuple[int, int], Manifest] | None = None
    for paths in groups:
        for manifest in read_each(islice(paths, NEAREST_PER_GROUP)):
            # On a tie, a structure of similar length is likely to be the more similar one.
            unlike = abs(manifest.blobs["structure"].size - structure_bytes)
            distance = len(differences(manifest.key, request)), unlike
            if best is None or distance < best[0]:
                best = distance, manifest
        if best and best[0][0] <= 1:
            break
    return best[1] if best else None


def _one_of_each_slot(structure: str) -> Iterator[str]:
    # The other entries of a slot are mostly further revisions, which differ in the same ways.
    for slot in key_folders(structure, 1):
        yield from islice(key_files(slot, 0), 1)
