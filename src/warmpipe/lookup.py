"""Finds a request's entry in the store or on a remote, or builds it under the cache's lock."""

import contextlib
import logging
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Generic, NamedTuple, Self, TypeVar

from warmpipe.errors import (
    ArtifactMismatch,
    CacheMiss,
    CorruptArtifact,
    Difference,
    StoreError,
    UntrustedArtifact,
    UsageError,
    WarmpipeError,
)
from warmpipe.keys import divisions, explain, retired
from warmpipe.keys.key import Key, Request
from warmpipe.keys.manifest import Built, Found, Manifest, NewerEntry
from warmpipe.keys.matching import differences
from warmpipe.remote import ReadThrough
from warmpipe.remote.addresses import HubAddress, Paths
from warmpipe.remote.sync.daily_use import DailyUse
from warmpipe.store import CacheHung, LockTimeout, Store
from warmpipe.system import settings
from warmpipe.system.settings import PathLike

if TYPE_CHECKING:
    from warmpipe.remote.sync.write_back import WriteBack

logger = logging.getLogger("warmpipe")

Loaded = TypeVar("Loaded")


class Caches(NamedTuple):
    """The store and the remotes that look-ups ask."""

    store: Store
    remotes: ReadThrough
    lock_timeout: float | None = None
    write_back: "WriteBack | None" = None
    uses: DailyUse | None = None

    @classmethod
    def open(
        cls,
        store: Store,
        lock_timeout: float | None = None,
        *,
        remotes: Paths = None,
        trust_keys: Paths = None,
        trust_unsigned: bool | None = None,
        write_back: PathLike | bool | None = None,
        sign_key: PathLike | None = None,
    ) -> Self:
        """The caches that a user's arguments name. For `None`, the settings apply."""
        target = settings.text("WRITE_BACK") if write_back is None else write_back
        shared = None
        if target:
            from warmpipe.remote.sync.write_back import WriteBack  # Most starts do not need it.

            if not isinstance(target, str | os.PathLike):
                raise UsageError(
                    f"write_back is {explain.quoted(target)}. Name one remote, such as "
                    '"s3://bucket/graphs".'
                )
            shared = WriteBack(target, sign_key, trust_unsigned, trust_keys)
        read_through = ReadThrough(
            remotes, trust_keys=trust_keys, trust_unsigned=trust_unsigned, write_back=shared
        )
        recording = [each for each in read_through.addresses if not isinstance(each, HubAddress)]
        uses = DailyUse(store, recording) if recording and not store.read_only else None
        return cls(store, read_through, lock_timeout, shared, uses)


@dataclass(frozen=True)
class Lookup(Generic[Loaded]):
    """One search for one request's entry. It remembers nothing for the next search."""

    caches: Caches
    request: Request
    folders: list[str]
    """The folders to look in, best first."""
    model: str
    """The model's name, for the manifest."""
    structure: bytes
    """The module's description, to explain a miss."""
    share_revisions: bool
    must_store: bool
    """Whether trouble with the store is an error. If not, it only causes a warning."""
    in_memory: Callable[[], Iterable[Found]]
    """Returns the entries that this process holds, which serve even if the store lacks them."""
    load: Callable[[Found], Loaded]
    """Loads an entry. If it raises `CorruptArtifact`, the entry is skipped."""
    warn_once: Callable[[str, object], object]
    gaps: Callable[[Key], list[Difference]] = lambda key: []
    """Returns the required sizes that a graph lacks. Such a graph is skipped."""
    _damage: list[str] = field(default_factory=list)
    _hangs: list[str] = field(default_factory=list)
    _remote_problems: list[WarmpipeError] = field(default_factory=list)

    def find(self) -> Loaded | None:
        found = self._look(fresh=False) or self._look(fresh=True)
        store, remotes = self.caches.store, self.caches.remotes
        if found or not remotes:
            return found
        for fetched in remotes.arriving(self.folders):
            if not self._differences(fetched.manifest):
                if self.must_store:  # Otherwise the prefetch stores it, while the call goes on.
                    store.publish_signed(*fetched)
                with self._passing_over_damage(fetched.manifest):
                    return self._adopt(Found(fetched.manifest, fetched.blobs))
        lock = store.lock(f"fetch {self.request.key.folder}", timeout=self.caches.lock_timeout)
        with self._holding(lock):
            return self._look(fresh=True) or self._fetch()

    def build(
        self,
        build: Callable[[], Built],
        *,
        wait: bool = True,
        cancelled: threading.Event | None = None,
    ) -> Loaded:
        """Calls `build`, unless another builder gets there first.

        Without `wait`, raises `LockTimeout` if one is at work.
        """
        store, timeout = self.caches.store, self.caches.lock_timeout if wait else 0
        lock = store.build_lock(self.request.key, timeout=timeout, cancelled=cancelled)
        with self._holding(lock, must_hold=not wait, cancelled=cancelled):
            if found := self._look(fresh=True):
                return found
            for hang in self._hangs:
                self._warn_of_store(hang)
            if not (write_back := self.caches.write_back):
                return self._serve(self._publish(build()))
            with write_back.building(cancelled or threading.Event()) as shared:
                if not self.caches.remotes.is_resting(write_back.address):
                    with self._going_on_after_timeout(not wait, cancelled):
                        if found := shared.await_others(self.request.key, self._fetch, timeout):
                            return found
                shared.send(entry := self._publish(build()))
                return self._serve(entry)

    def explain_miss(self, advice: str) -> WarmpipeError:
        """The error that says why `find` found nothing."""
        store, component = self.caches.store, self.request.key.model.component
        for problem in self._remote_problems:
            if isinstance(problem, UntrustedArtifact):
                return UntrustedArtifact(str(problem))
        inputs = explain.inputs(self.request.key.call)
        if self._damage:
            cause = f"the cached graph for {component} is {self._damage[0]}"
            return CacheMiss(f"{cause}\n{inputs}\n{advice}")
        advice = "\n".join(
            [*(f"A remote failed: {each}" for each in self._remote_problems), advice]
        )
        with contextlib.suppress(StoreError), self._noting_hang():
            nearest = None if self._hangs else store.nearest(self.request, self.structure)
            if nearest and (found := self._differences_to_tell(nearest)):
                if not any(map(explain.is_of_shape, found)):
                    advice = f"{inputs}\n{advice}"
                return refusal(store, nearest, found, self.structure, advice)
        if self._hangs:
            return CacheMiss(f"no graph for {component} could be looked up: {self._hangs[0]}")
        return CacheMiss(f"no cached graph for {component} in {store.root}.\n{inputs}\n{advice}")

    def _publish(self, built: Built) -> Found:
        key, blobs, seconds = built
        self.caches.store.count("compile", seconds=seconds)
        manifest = Manifest.create(key, blobs, model=self.model, build_seconds=seconds)
        with self._using_store():
            self.caches.store.publish(manifest, blobs)
        return Found(manifest, blobs)

    @property
    def _revision(self) -> str:
        return self.request.key.model.revision

    def _differences(self, manifest: Manifest) -> list[Difference]:
        found, cached = differences(manifest.key, self.request), manifest.key.model.revision
        if not self.share_revisions and cached != self._revision:
            found.append(Difference("revision", cached, self._revision))
        found = found or [*retired.differences(manifest.key, self.structure)]
        return found or self.gaps(manifest.key)

    def _differences_to_tell(self, manifest: Manifest) -> list[Difference]:
        """The differences to show the user. The name of an "in parts" entry is not one of them."""
        found = self._differences(manifest)
        if manifest.key.model.component == divisions.key_for(self.request.key).model.component:
            return [difference for difference in found if difference.field != "component"]
        return found

    def _look(self, *, fresh: bool) -> Loaded | None:
        held = self._held_by_folder()
        for folder in self.folders:
            for entry in held[folder]:
                if not self._differences(entry.manifest):
                    return self._adopt(entry)
            for entry in self._stored(folder, fresh):
                with self._passing_over_damage(entry.manifest):
                    return self._adopt(entry)
        return None

    def _held_by_folder(self) -> defaultdict[str, list[Found]]:
        """The entries in memory by folder, each one once, and this revision's first."""
        distinct = {entry.manifest.checksum: entry for entry in self.in_memory()}.values()
        held = defaultdict(list)
        for entry in sorted(
            distinct, key=lambda e: e.manifest.key.model.revision != self._revision
        ):
            held[entry.manifest.key.folder].append(entry)
        return held

    def _stored(self, folder: str, fresh: bool) -> Iterator[Found]:
        """The entries that fit and are whole. Of each graph, this revision's comes first."""
        store = self.caches.store
        with self._using_store(), self._noting_hang():
            for manifest in store.scan(folder, fresh=fresh, on_damage=self._note_damage):
                if differences(manifest.key, self.request):
                    continue
                own = None
                if manifest.key.model.revision != self._revision:
                    with self._passing_over_damage(None):
                        own = store.at(manifest.key.with_revision(self._revision))
                for each in (own, manifest):
                    if each and not self._differences(each):
                        with self._passing_over_damage(each):
                            blobs = store.read(each)
                            with self._using_store():
                                store.touch(each)
                            yield Found(each, blobs)

    def _fetch(self) -> Loaded | None:
        fetched = self.caches.remotes.fetch(
            self.request, self.folders, self.share_revisions, self._remote_problems, self.structure
        )
        if fetched and not self.gaps(fetched.manifest.key):
            with self._using_store():
                self.caches.store.publish_signed(*fetched)
            with self._passing_over_damage(fetched.manifest):
                return self._adopt(Found(fetched.manifest, fetched.blobs))
        return None

    def _adopt(self, found: Found) -> Loaded:
        """Loads the entry. One of another revision is then recorded under this one too."""
        if found.manifest.key.model.revision == self._revision:
            return self._serve(found)
        own = Found(found.manifest.adopted(self._revision, self.model), found.blobs)
        loaded = self._serve(own)
        with contextlib.suppress(*() if self.must_store else (StoreError, CorruptArtifact)):
            self.caches.store.publish(*own)  # A hit needs no write.
        return loaded

    def _serve(self, found: Found) -> Loaded:
        loaded = self.load(found)
        if self.caches.uses:
            self.caches.uses.note(found.manifest)
        return loaded

    @contextlib.contextmanager
    def _passing_over_damage(self, manifest: Manifest | None) -> Iterator[None]:
        try:
            yield
        except CorruptArtifact as error:
            self._note_damage(error)
            if manifest and not isinstance(error, NewerEntry):
                self.caches.store.set_aside(manifest)

    def _note_damage(self, error: CorruptArtifact) -> None:
        state = "too new" if isinstance(error, NewerEntry) else "damaged"
        self._damage.append(f"{state}: {explain.printable(error)}")
        message = f"passing over a {state} cache entry: {explain.printable(error)}"
        self.warn_once(message, self.request.key.folder)

    @contextlib.contextmanager
    def _using_store(self) -> Iterator[None]:
        try:
            yield
        except (StoreError, CorruptArtifact) as error:
            if self.must_store:
                raise
            self._warn_of_store(error)

    def _warn_of_store(self, trouble: object) -> None:
        self.warn_once(f"{trouble} Graphs are kept in memory only.", StoreError)

    @contextlib.contextmanager
    def _noting_hang(self) -> Iterator[None]:
        """Treats a hung cache as a miss. The build or the miss's message then reports it once."""
        try:
            yield
        except CacheHung as error:
            self._hangs.append(str(error))

    @contextlib.contextmanager
    def _holding(
        self,
        lock: contextlib.AbstractContextManager[None],
        *,
        must_hold: bool = False,
        cancelled: threading.Event | None = None,
    ) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            with self._going_on_after_timeout(must_hold, cancelled):
                stack.enter_context(lock)
            yield

    @contextlib.contextmanager
    def _going_on_after_timeout(
        self, must_hold: bool, cancelled: threading.Event | None
    ) -> Iterator[None]:
        """A lock only saves duplicate work, so after a timeout the work goes on without it."""
        try:
            yield
        except LockTimeout as error:
            if must_hold or (cancelled and cancelled.is_set()):
                raise
            logger.warning("%s Going on without the lock.", str(error))


def refusal(
    store: Store,
    manifest: Manifest,
    found: list[Difference],
    structure: bytes,
    advice: str = explain.BUILD_ADVICE,
) -> ArtifactMismatch:
    """The error for an entry that doesn't fit. It names each attribute that differs."""
    if any(difference.field == "structure" for difference in found):
        with contextlib.suppress(CorruptArtifact, StoreError):
            cached = store.read_blob(manifest.blobs["structure"])
            found = explain.with_structure(found, cached, structure)
    return explain.refusal(manifest, found, advice)
