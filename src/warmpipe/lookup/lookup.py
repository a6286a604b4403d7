"""One search for one request's entry. Sources offer entries, and one function judges them."""

import contextlib
import copy
import logging
import math
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, NamedTuple, TypeVar

from msgspec.structs import replace

from warmpipe.errors import (
    ArtifactMismatch,
    CacheMiss,
    CorruptArtifact,
    Difference,
    StoreError,
    UntrustedArtifact,
    WarmpipeError,
)
from warmpipe.keys import explain, parts_entry, retired
from warmpipe.keys.distance import distance
from warmpipe.keys.key import Key, Request
from warmpipe.keys.manifest import Built, Found, Manifest, NewerEntry, Offer
from warmpipe.keys.matching import differences, is_reading
from warmpipe.lookup.caches import Caches
from warmpipe.lookup.libraries import may_be_reused
from warmpipe.lookup.packages import with_packages
from warmpipe.lookup.sources import offers_in_memory, offers_in_store
from warmpipe.store import CacheHung, LockTimeout, Store

logger = logging.getLogger("warmpipe")

Loaded = TypeVar("Loaded")

# Before a build, the remotes are asked again, unless they have answered this recently.
_RECENT_SECONDS = 10
_MAY_BE_ELSEWHERE = "If it was built elsewhere, pull it, or check WARMPIPE_CACHE_DIR."


class Miss(NamedTuple):
    """Why a search found nothing."""

    error: WarmpipeError
    reason: str
    """A few words, for statistics. Without `nearest`, it is a key of `explain.WITHOUT_NEAREST`."""
    nearest: str | None = None
    """The id of the entry that explains it."""
    causes: Sequence[Difference] = ()
    """How that entry differs, in summary."""


@dataclass(frozen=True)
class Lookup(Generic[Loaded]):
    """It remembers nothing for the next search."""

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
    since: float = -math.inf
    """What a remote answered before this time is not believed, but asked for again."""
    near_misses: set[str] = field(default_factory=set)
    """The graphs that would fit, but for what the call reads outside its module."""
    _started: float = field(default_factory=lambda: time.monotonic())
    _damage: list[CorruptArtifact] = field(default_factory=list)
    _offered_afar: dict[str, Manifest] = field(default_factory=dict)
    _hangs: list[str] = field(default_factory=list)
    _remote_problems: list[WarmpipeError] = field(default_factory=list)

    def find(self) -> Loaded | None:
        return self.find_here() or self.find_afar()

    def find_here(self) -> Loaded | None:
        """Looks in memory and in the cache. Only a miss pays for getting past NFS's own cache."""
        return self._first(self._here(fresh=False)) or self._first(self._here(fresh=True))

    def find_afar(self, since: float = -math.inf) -> Loaded | None:
        return self._first(self._afar(max(since, self.since)))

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
        timeout = self.caches.lock_timeout if wait else 0
        lock = self.caches.store.build_lock(self.request.key, timeout=timeout, cancelled=cancelled)
        with self._holding(lock, must_hold=not wait, cancelled=cancelled):
            recently = max(self._started, time.monotonic() - _RECENT_SECONDS)
            if found := self._first(self._here(fresh=True)) or self.find_afar(recently):
                return found
            for hang in self._hangs:
                self._warn_of_store(hang)
            write_back = self.caches.write_back
            if write_back is None:
                return self._serve(self._publish(build()))
            with write_back.building(cancelled or threading.Event()) as shared:
                if self.caches.can_take_lease:
                    with self._going_on_after_timeout(not wait, cancelled):
                        if found := shared.await_others(self.request.key, self._ask_anew, timeout):
                            return found
                entry = self._publish(build())
                shared.send(entry)
                return self._serve(entry)

    def explain_miss(self, advice: str) -> Miss:
        """Says why `find` found nothing."""
        store, component = self.caches.store, self.request.key.model.component
        for problem in self._remote_problems:
            if isinstance(problem, UntrustedArtifact):
                return Miss(UntrustedArtifact(str(problem)), "untrusted entry")
        inputs = explain.inputs(self.request.key.call)
        if self._damage:
            damage = self._damage[0]
            cause = f"the cached graph for {component} is {_state_of(damage)}"
            error = CacheMiss(f"{cause}: {explain.printable(damage)}\n{inputs}\n{advice}")
            return Miss(error, "newer entry" if isinstance(damage, NewerEntry) else "damaged entry")
        advice = "\n".join(
            [*(f"A remote failed: {each}" for each in self._remote_problems), advice]
        )
        with contextlib.suppress(StoreError), self._noting_hang():
            nearest = None if self._hangs else self._nearest()
            if nearest and (found := self._differences_to_tell(nearest)):
                if self._may_be_reused(nearest):
                    advice = f"{explain.MAY_NEED_NO_COMPILER}\n{advice}"
                if not any(map(explain.is_of_shape, found)):
                    advice = f"{inputs}\n{advice}"
                cited_id = store.original_id(nearest)
                error = refusal(store, nearest, found, self.structure, advice, cited_id)
                return Miss(error, explain.reason(error.causes[0]), cited_id, error.causes)
        if self._hangs:
            error = CacheMiss(f"no graph for {component} could be looked up: {self._hangs[0]}")
            return Miss(error, "hung cache")
        absent = f"no cached graph for {component} in {store.root}. {_MAY_BE_ELSEWHERE}"
        error = CacheMiss(f"{absent}\n{inputs}\n{advice}")
        return Miss(error, "remote fault" if self._remote_problems else "no entry")

    def _may_be_reused(self, manifest: Manifest) -> bool:
        """Whether the entry was built for this call, and only the module's description differs."""
        cached, wanted = manifest.key, self.request.key
        if not may_be_reused(manifest, wanted):
            return False
        found = differences(replace(cached, module=wanted.module), self.request)
        return all(map(is_reading, found)) and (bool(found) or cached.module != wanted.module)

    def _nearest(self) -> Manifest | None:
        """An entry that only a remote has counts too, since one that doesn't fit is not fetched."""
        stored = self.caches.store.nearest(self.request, self.structure)
        offered = sorted(self._offered_afar.values(), key=lambda each: each.created)
        candidates = [stored, *offered] if stored else offered
        measure = partial(distance, request=self.request, structure_bytes=len(self.structure))
        return min(candidates, key=measure, default=None)

    def _differences(self, manifest: Manifest) -> list[Difference]:
        """The judge: every reason why an entry does not serve this request."""
        found, cached = differences(manifest.key, self.request), manifest.key.model.revision
        if not self.share_revisions and cached != self._revision:
            found.append(Difference("revision", cached, self._revision))
        found = found or [*retired.differences(manifest.key, self.structure)]
        return found or self.gaps(manifest.key)

    def _fitting(self, offers: Iterable[Offer]) -> Iterator[Found]:
        """Takes each offer that fits, and yields those that turn out to be whole."""
        for manifest, take in offers:
            found = self._differences(manifest)
            if not found:
                with self._using_store(), self._noting_hang(), self._passing_over_damage(manifest):
                    if entry := take():
                        yield entry
            elif all(map(is_reading, found)):
                self.near_misses.add(manifest.graph)

    def _first(self, offers: Iterable[Offer]) -> Loaded | None:
        for entry in self._fitting(offers):
            with self._passing_over_damage(entry.manifest):
                return self._adopt(entry)
        return None

    def _here(self, *, fresh: bool) -> Iterator[Offer]:
        store, stored = self.caches.store, []
        held = offers_in_memory(self.in_memory(), self.request.key)
        with self._using_store(), self._noting_hang():
            stored = store.existing(self.folders, fresh=fresh)
        for folder in self.folders:
            yield from held.get(folder, ())
            if folder in stored:
                with self._using_store(), self._noting_hang():
                    yield from offers_in_store(
                        store, folder, self._revision, fresh=fresh, on_damage=self._note_damage
                    )

    def _afar(self, since: float) -> Iterator[Offer]:
        key, problems = self.request.key, self._remote_problems
        for remote in self.caches.remotes:
            for offer in remote.offers(key, self.folders, self.structure, problems, since):
                self._offered_afar[offer.manifest.id] = offer.manifest
                yield Offer(offer.manifest, partial(self._download, offer))

    def _ask_anew(self) -> Loaded | None:
        return self.find_afar(time.monotonic())

    def _download(self, offer: Offer) -> Found | None:
        """Of the processes that share the cache, one downloads, and the others read its copy."""
        store = self.caches.downloads or self.caches.store
        with self._holding(store.fetch_lock(offer.manifest.key, timeout=self.caches.lock_timeout)):
            if stored := next(self._fitting(self._here(fresh=True)), None):
                return stored
            found = offer.take()
            if found:
                with self._using_store():
                    store.publish_signed(found)
            return found

    def _publish(self, built: Built) -> Found:
        key, blobs, seconds, program, is_reused = built
        if not is_reused:
            self.caches.store.count("compile", seconds=seconds)
        manifest = Manifest.create(
            key, blobs, model=self.model, build_seconds=seconds, program=program
        )
        with self._using_store():
            self.caches.store.publish(manifest, blobs)
        return Found(manifest, blobs)

    @property
    def _revision(self) -> str:
        return self.request.key.model.revision

    def _differences_to_tell(self, manifest: Manifest) -> list[Difference]:
        """The differences to show the user. The name of an "in parts" entry is not one of them."""
        found = self._differences(manifest)
        if manifest.key.model.component == parts_entry.key_for(self.request.key).model.component:
            return [difference for difference in found if difference.field != "component"]
        return found

    def _adopt(self, found: Found) -> Loaded:
        """Loads the entry. One of another revision is then stored under this one too."""
        if found.manifest.key.model.revision == self._revision:
            return self._serve(found)
        own = Found(found.manifest.adopted(self._revision, self.model), found.blobs)
        loaded, store = self._serve(own), self.caches.store
        if self.must_store:
            store.publish(own.manifest, own.blobs)
            return loaded
        with contextlib.suppress(StoreError, CorruptArtifact):  # A hit needs no write.
            if not store.is_crowded(own.manifest.key.folder):
                store.publish(own.manifest, own.blobs)
        return loaded

    def _serve(self, found: Found) -> Loaded:
        loaded = self.load(found)
        self.caches.note_use(found.manifest)
        return loaded

    @contextlib.contextmanager
    def _passing_over_damage(self, manifest: Manifest) -> Iterator[None]:
        try:
            yield
        except CorruptArtifact as error:
            self._note_damage(error)
            if not isinstance(error, NewerEntry):
                self.caches.store.set_aside(manifest)

    def _note_damage(self, error: CorruptArtifact) -> None:
        self._damage.append(copy.copy(error))  # Its traceback would hold the call.
        message = f"passing over a {_state_of(error)} cache entry: {explain.printable(error)}"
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


def _state_of(error: CorruptArtifact) -> str:
    return "too new" if isinstance(error, NewerEntry) else "damaged"


def refusal(
    store: Store,
    manifest: Manifest,
    found: list[Difference],
    structure: bytes,
    advice: str = explain.BUILD_ADVICE,
    cited_id: str | None = None,
) -> ArtifactMismatch:
    """The error for an entry that doesn't fit. It names each attribute or package that differs."""
    if any(difference.field == "structure" for difference in found):
        with contextlib.suppress(CorruptArtifact, StoreError):
            cached = store.read_blob(manifest.blobs["structure"])
            found = explain.with_structure(found, cached, structure)
    return explain.refusal(manifest, with_packages(found), advice, cited_id)
