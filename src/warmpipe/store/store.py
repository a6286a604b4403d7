"""Finds, reads and publishes the entries of a cache folder. A hit needs no write and no lock."""

import logging
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Self

import msgspec

from warmpipe.errors import CorruptArtifact, StoreError, UsageError
from warmpipe.keys.encoding import canonical, sha256
from warmpipe.keys.entry import Entry
from warmpipe.keys.explain import printable
from warmpipe.keys.key import Key, Request
from warmpipe.keys.manifest import (
    MAX_MANIFEST_BYTES,
    BlobRef,
    Blobs,
    Failure,
    Found,
    Manifest,
    NewerEntry,
)
from warmpipe.store import files
from warmpipe.store.contents import blobs as blob_files
from warmpipe.store.contents import counters, manifests, pins_and_uses
from warmpipe.store.contents.misses import MISSES, RecentMiss
from warmpipe.store.locks.lock import Lock
from warmpipe.store.tree import DIGEST, Tree, id_of, key_files
from warmpipe.store.units import parse_size
from warmpipe.store.upkeep import sweep
from warmpipe.store.watchdog import Watchdog
from warmpipe.system import background, settings

MAX_SIGNATURE_BYTES = 1 << 16
MAX_SIGNATURES = 64
# A server that fuses a LoRA for each request has a new revision each time.
MAX_REVISIONS = 100

_LIMIT_LOCK_SECONDS = 45
_FEW_BLOBS = 500

logger = logging.getLogger("warmpipe")


class Store:
    """A cache folder. The first write creates it. With `read_only`, nothing is ever written."""

    _watchdog: Watchdog | None = None

    def __init__(self, root: Path, *, read_only: bool = False, max_size: int | None = None) -> None:
        self.root = Path(root).absolute()
        self.tree = Tree(self.root)
        self.read_only = read_only
        self.max_size = _size_setting() if max_size is None else max_size
        self.pruning = background.Work()
        self._locks: dict[str, Lock] = {}
        self._has_reported_formats = False

    @classmethod
    def open(cls, cache_dir: settings.PathLike | None, max_size: int | str | None = None) -> Self:
        """Opens the store that a user names. An argument that is `None` comes from the settings."""
        limit = None if max_size is None else parse_size(max_size)
        return cls(settings.cache_dir(cache_dir), max_size=limit)

    def exists(self) -> bool:
        return self.root.is_dir()

    def check_access(self) -> None:
        """Raises `StoreError` if the cache is world-writable, and warns once of newer formats."""
        with self.tree.access("read"):
            if not self._has_reported_formats:
                self._has_reported_formats = True
                with suppress(PermissionError):
                    for name in self.tree.newer_formats():
                        logger.warning(
                            "%s has a newer format and is left alone. Upgrade warmpipe to use it.",
                            self.root / name,
                        )

    def at(self, key: Key, *, fresh: bool = False) -> Manifest | None:
        """The entry that has exactly this key. `fresh` bypasses NFS's cache of look-ups."""
        path = self.tree.manifest(key)
        with self.tree.access("read"):
            if fresh:
                self.tree.refresh(path.parent)
            return manifests.read(path)

    def existing(self, folders: list[str], *, fresh: bool = False) -> list[str]:
        """Those of one module's slots that the cache has."""
        with self.tree.access("read"):
            if fresh and folders:
                self.tree.refresh((self.tree.entries / folders[0]).parent)
            return [each for each in folders if files.status(f"{self.tree.entries}/{each}")]

    def scan(
        self, folder: str, *, fresh: bool = False, on_damage: manifests.OnDamage | None = None
    ) -> Iterator[Manifest]:
        """Yields the undamaged manifests in a key's folder, or below one of its parents."""
        paths = manifests.below(self.tree, folder)
        with self.tree.access("read"):
            if fresh:
                self.tree.refresh(self.tree.entries / folder)
            yield from manifests.read_each(paths, on_damage)

    def is_crowded(self, folder: str) -> bool:
        """Whether a slot has so many entries that a further revision should not add one."""
        with self.tree.access("read"):
            paths = [*islice(manifests.below(self.tree, folder), MAX_REVISIONS)]
        return len(paths) == MAX_REVISIONS

    def get(self, id_or_prefix: str, *, near: str | None = None) -> Manifest:
        """Finds an entry by id. `near` is a folder to try first, which saves a long walk."""
        with self.tree.access("read"):
            if near is not None and DIGEST.fullmatch(id_or_prefix):
                paths = manifests.below(self.tree, near)
                path = next((path for path in paths if id_of(path) == id_or_prefix), None)
                if path and (manifest := manifests.read(path)):
                    return manifest
            return manifests.with_id(self.tree, id_or_prefix)

    def nearest(self, request: Request, structure: bytes = b"") -> Manifest | None:
        """The entry of the same class that best explains a miss. Only some are read."""
        self.check_access()
        with self.tree.access("read"):
            return manifests.nearest(self.tree, request, len(structure))

    def original_id(self, manifest: Manifest) -> str:
        """The id that messages cite for an entry, which may be an adopted copy."""
        with suppress(StoreError), self.tree.access("read"):
            return manifests.original_id(self.tree, manifest)
        return manifest.id

    def describe(self, manifest: Manifest) -> Entry:
        """The entry with its last use and its pin, where those can be read."""
        with suppress(OSError):
            used = pins_and_uses.last_use(self.tree, manifest.id)
            last_used = datetime.fromtimestamp(used, UTC) if used else None
            is_pinned = pins_and_uses.is_pinned(self.tree, manifest.id)
            return Entry.from_manifest(manifest, last_used, is_pinned)
        return Entry.from_manifest(manifest)

    def pins(self) -> set[str]:
        with self.tree.access("read"):
            return pins_and_uses.pinned(self.tree)

    def read(self, manifest: Manifest) -> dict[str, bytes]:
        """The entry's verified blobs, by role."""
        try:
            return {role: self.read_blob(ref) for role, ref in manifest.blobs.items()}
        except CorruptArtifact as error:
            raise CorruptArtifact(f"entry {manifest.id[:8]}: {error}") from None

    def read_blob(self, ref: BlobRef) -> bytes:
        with self.tree.access("read"):
            return blob_files.read(self.tree, ref)

    def publish(self, manifest: Manifest, blobs: Blobs, *, replace: bool = False) -> Manifest:
        """Stores an entry and returns it. If the key has a sound entry already, returns that one.

        With `replace`, another build gives way. Blobs that the cache has already may be left out.
        """

        def winner() -> Manifest | None:
            found = self._whole(manifest.key)
            gives_way = replace and found and found.blobs != manifest.blobs
            return None if gives_way else found

        encoded = manifest.encode()
        Manifest.decode(encoded)  # Never write what no reader would accept.
        path = self.tree.manifest(manifest.key)
        with self._writing():
            if earlier := winner():
                return earlier
            contents = self._contents(manifest, blobs)
            sweep.clear(sweep.abandoned(self.tree.staging))
            grew = self._put_blobs(contents)
            if not self.tree.write(path, encoded):
                if earlier := winner():
                    return earlier
                self.tree.write(path, encoded, replace=True)
            self._put_blobs(contents)  # A prune may have removed one in the meantime.
        self.touch(manifest)
        if grew and self.max_size:
            self._keep_to_limit(manifest)
        return manifest

    def publish_signed(self, entry: Found, *, replace: bool = False) -> bool:
        """Publishes an entry with its signatures. Returns false if the key has another build."""
        manifest, blobs, signatures = entry
        # Signatures go first, so that no reader finds the entry unsigned.
        for data in signatures:
            self.add_signature(manifest, data)
        winner = self.publish(manifest, blobs, replace=replace)
        if winner != manifest and winner.blobs == manifest.blobs:
            for data in signatures:
                self.add_signature(winner, data)
        return winner.blobs == manifest.blobs

    def set_aside(self, manifest: Manifest) -> None:
        from warmpipe.store.upkeep.repair import set_aside  # A hit does not need it.

        with suppress(StoreError), self._writing():
            set_aside(self.tree, manifest)

    def touch(self, manifest: Manifest) -> None:
        with suppress(StoreError), self._writing():
            pins_and_uses.touch(self.tree, manifest.id)

    def build_lock(
        self, key: Key, *, timeout: float | None = None, cancelled: threading.Event | None = None
    ) -> AbstractContextManager[None]:
        """The lock for building this graph. All revisions of the model share it."""
        activity = f"building {printable(key.model.component)}"
        return self._hold(f"build {key.folder}", activity, timeout, cancelled)

    def fetch_lock(self, key: Key, *, timeout: float | None) -> AbstractContextManager[None]:
        """The lock for downloading this graph."""
        activity = f"downloading {printable(key.model.component)}"
        return self._hold(f"named fetch {key.folder}", activity, timeout, None)

    def failures(self, request: Request) -> Iterator[Failure]:
        with suppress(StoreError), self.tree.access("read"):
            for folder in request.folders(only_own_mode=True):
                self.tree.refresh(self.tree.failures / folder)
                for path in key_files(self.tree.failures / folder, 0):
                    if failure := _read_failure(path):
                        yield failure

    def remember(self, failure: Failure) -> None:
        with suppress(StoreError, UnicodeError), self._writing():
            short = msgspec.structs.replace(failure, reason=failure.reason[:10_000])
            self.tree.write(self.tree.failure(failure.key), canonical(short), replace=True)

    def forget(self, failure: Failure) -> None:
        with suppress(StoreError), self._writing():
            files.remove(self.tree.failure(failure.key))

    def signatures(self, manifest: Manifest) -> list[bytes]:
        found = []
        with self.tree.access("read"):
            children = files.children(self.tree.signatures_of(manifest), DIGEST)
            for child in islice(children, MAX_SIGNATURES):
                with suppress(FileNotFoundError, CorruptArtifact):
                    data = files.read(child.path, MAX_SIGNATURE_BYTES)
                    if sha256(data) == child.name:
                        found.append(data)
        return sorted(found)

    def add_signature(self, manifest: Manifest, data: bytes) -> None:
        if len(data) > MAX_SIGNATURE_BYTES:
            raise CorruptArtifact(f"the signature is larger than {MAX_SIGNATURE_BYTES} bytes")
        with self._writing():
            path = self.tree.signatures_of(manifest) / sha256(data)
            self.tree.write(path, data, replace=True)

    def count(self, event: counters.Event, *, reason: str = "", seconds: float = 0.0) -> None:
        """Counts an event in memory. `seconds` are those saved by a hit, or spent on a compile."""
        if not self.read_only:
            counters.count(self.tree, event, reason, seconds)

    def count_call(self, call: counters.CallCount) -> None:
        if not self.read_only:
            counters.CALLS.count(self.tree, call)

    def count_miss(self, miss: RecentMiss) -> None:
        if not self.read_only:
            MISSES.count(self.tree, miss)

    def create(self) -> None:
        """Makes the folder if it can, so that what this process counts is kept."""
        with suppress(StoreError), self._writing():
            files.make_folder(self.root, self.tree.top)

    def was_compared(self, manifest: Manifest) -> bool:
        """Whether this build of the graph has agreed with eager code on its revision's weights."""
        with suppress(StoreError, CorruptArtifact), self.tree.access("read"):
            return files.read(self.tree.compared / manifest.id, 64) == manifest.content.encode()
        return False

    def note_compared(self, manifest: Manifest) -> None:
        with suppress(StoreError, CorruptArtifact), self._writing():
            path = self.tree.compared / manifest.id
            if not self.is_crowded(manifest.key.folder) or self.at(manifest.key):
                self.tree.write(path, manifest.content.encode(), replace=True, durable=False)

    def _whole(self, key: Key) -> Manifest | None:
        try:
            if manifest := self.at(key, fresh=True):
                self.read(manifest)
                return manifest
        except NewerEntry:
            raise
        except CorruptArtifact:
            pass
        return None

    def _contents(self, manifest: Manifest, blobs: Blobs) -> dict[BlobRef, bytes]:
        try:
            return {
                ref: blob_files.check(ref, blobs[role]) if role in blobs else self.read_blob(ref)
                for role, ref in manifest.blobs.items()
            }
        except CorruptArtifact as error:
            message = f"a blob of entry {manifest.id[:8]} is not the one that it names: {error}"
            raise CorruptArtifact(message) from None

    def _put_blobs(self, contents: dict[BlobRef, bytes]) -> int:
        return sum(blob_files.put(self.tree, ref, data) for ref, data in contents.items())

    def _keep_to_limit(self, newest: Manifest) -> None:
        from warmpipe.store.contents import usage  # A hit needs none of these.
        from warmpipe.store.upkeep.folder import FolderBackend
        from warmpipe.store.upkeep.plans import Rules, plan_prune

        try:
            with self.tree.access("read"):
                used = usage.measure(self.tree)
            if used.size > self.max_size:
                # A prune reads every entry, so in a large cache it frees 5% more than it must.
                spare = self.max_size // 20 if used.files > _FEW_BLOBS else 0
                rules = Rules(lambda entry: entry.id != newest.id, max_size=self.max_size - spare)
                folder = FolderBackend(self.tree, _LIMIT_LOCK_SECONDS)
                folder.remove(partial(plan_prune, rules), dry_run=False)
        except StoreError as error:
            logger.warning("the cache may be over its size limit: %s", error)

    def _hold(
        self, name: str, activity: str, timeout: float | None, cancelled: threading.Event | None
    ) -> AbstractContextManager[None]:
        if self.read_only:
            return nullcontext()
        self.check_access()
        lock = self._locks.setdefault(name, Lock(self.tree, name, self._watchdog))
        return lock.held(activity, timeout, cancelled)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if self.read_only:
            raise StoreError(f"the cache {self.root} was opened read-only, so nothing is stored.")
        with self.tree.access("write to"):
            yield


def _read_failure(path: str) -> Failure | None:
    try:
        if not sweep.is_older(files.status(path), sweep.KEEP_FAILURES_SECONDS):
            return msgspec.json.decode(files.read(path, MAX_MANIFEST_BYTES), type=Failure)
    except (OSError, CorruptArtifact, ValueError, RecursionError):
        pass
    return None


def _size_setting() -> int:
    """The size limit that the settings give, or zero for none."""
    try:
        return parse_size(settings.text("MAX_SIZE") or 0)
    except UsageError as error:
        raise UsageError(f"WARMPIPE_MAX_SIZE: {error}") from None
