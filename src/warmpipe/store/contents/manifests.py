"""Reads and finds manifest files."""

import os
import re
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import islice

from warmpipe.errors import CacheMiss, CorruptArtifact, UsageError
from warmpipe.keys.distance import Distance, distance
from warmpipe.keys.explain import printable
from warmpipe.keys.key import Request
from warmpipe.keys.manifest import MAX_MANIFEST_BYTES, BlobRef, Manifest, NewerEntry, named_blobs
from warmpipe.store import files
from warmpipe.store.tree import KEY_DEPTH, Tree, id_of, key_files, key_folders

OnDamage = Callable[[CorruptArtifact], None]

NEAREST_PER_GROUP = 64
"""How many manifests `nearest` reads in each place where it looks."""

_FEW = 16  # Reading this many manifests takes about 2 ms, and a miss should take under 10.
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


# A path names one key for ever, so a miss that only compares keys need not read it again.
_read_once = lru_cache(maxsize=4 * NEAREST_PER_GROUP)(read)


def read_each(
    paths: Iterable[str],
    on_damage: OnDamage | None = None,
    reader: Callable[[str], Manifest | None] = read,
) -> Iterator[Manifest]:
    for path in paths:
        try:
            manifest = reader(path)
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
    """The entry that best explains a miss. The likeliest places are searched first."""
    own = str(tree.entries / request.key.module.folder)
    siblings = (path for path in key_folders(os.path.dirname(own), 1) if path != own)
    others = [*islice(siblings, NEAREST_PER_GROUP)]
    # A slot's name says nothing of the module, so it leads to this call in any other structure.
    slots = [os.path.basename(folder) for folder in request.folders()]
    best: tuple[Distance, Manifest] | None = None

    def search(paths: Iterable[str]) -> Distance | None:
        nonlocal best
        for manifest in read_each(islice(paths, NEAREST_PER_GROUP), reader=_read_once):
            found = distance(manifest, request, structure_bytes)
            if best is None or found < best[0]:
                best = found, manifest
        return best[0] if best else None

    def of_this_call(structures: list[str]) -> Iterator[str]:
        return (path for each in structures for path in _one_of_each_slot(each, slots))

    search(path for slot in slots for path in key_files(f"{own}/{slot}", 0))
    found = search(of_this_call(others[:_FEW]))
    if found is None or found.is_other_model or found.is_other_call:
        found = search(_one_of_each_slot(own))
    if found is None or found.is_other_model or found.kinds > 1:
        found = search(of_this_call(others[_FEW:]))
    if found is None or found.kinds > 1:
        search(path for other in others for path in islice(_one_of_each_slot(other), _FEW))
    return best[1] if best else None


def _one_of_each_slot(structure: str, among: Collection[str] | None = None) -> Iterator[str]:
    # The other entries of a slot are mostly further revisions, which differ in the same ways.
    for slot in key_folders(structure, 1):
        if among is None or os.path.basename(slot) in among:
            yield from islice(key_files(slot, 0), 1)


def original_id(tree: Tree, manifest: Manifest) -> str:
    """The id under which people know an entry's graph, of all the revisions that share it.

    That is a pinned entry's, or else the oldest one's: a node's copies are younger than the entries
    that it has pulled, which are those of the lock file. `cachectl list` shows the same id.
    """
    paths = frozenset(below(tree, manifest.key.folder))
    ids = _oldest_first(paths, manifest.without_revision) or [manifest.id]
    pinned = (each for each in ids if files.status(f"{tree.pins}/{each}"))
    return next(pinned, ids[0])


@lru_cache(maxsize=64)  # A slot may hold a hundred revisions, and each miss asks again.
def _oldest_first(paths: frozenset[str], without_revision: bytes) -> list[str]:
    copies = [each for each in read_each(paths) if each.without_revision == without_revision]
    return [each.id for each in sorted(copies, key=lambda each: (each.created, each.id))]
