"""Gets the entry for a request: look up, ask the remotes, lock, look again, build, publish."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from warmpipe import explain
from warmpipe.errors import (
    CacheMiss,
    CorruptArtifact,
    Difference,
    StoreError,
    UntrustedArtifact,
    WarmpipeError,
)
from warmpipe.key import Key, Request
from warmpipe.manifest import Blobs, Failure, Manifest
from warmpipe.matching import differences
from warmpipe.remote import ReadThrough
from warmpipe.store import LockTimeout, Store

logger = logging.getLogger("warmpipe")


@dataclass(frozen=True)
class Wanted:
    request: Request
    model: str
    """The model's name, for the manifest."""
    structure: bytes
    """The module's description, to explain a miss."""
    share_revisions: bool = True
    only_dynamic: bool = False
    only_own_mode: bool = False
    """Otherwise a tuned graph is taken for a default one."""

    @property
    def revision(self) -> str:
        return self.request.key.model.revision

    @property
    def folders(self) -> list[str]:
        key = self.request.key
        keys = [key] if self.only_own_mode else [key.tuned(), key]
        kinds = [True] if self.only_dynamic else [False, True]
        return [*dict.fromkeys(each.slot_folder(dynamic=kind) for kind in kinds for each in keys)]


class Found(NamedTuple):
    manifest: Manifest
    blobs: Blobs


class Built(NamedTuple):
    key: Key
    blobs: Blobs
    seconds: float


class Resolver:
    """Trouble with the store costs a warning, unless `must_store` is set."""

    def __init__(self, store: Store, remotes: ReadThrough, *, lock_timeout: float | None) -> None:
        self.store = store
        self.must_store = False
        self._remotes = remotes
        self._lock_timeout = lock_timeout
        self._held: dict[str, Found] = {}
        """Verified entries, which serve even if the store never took them or has lost them."""
        self._failures: list[Failure] = []
        self._damage: dict[str, str] = {}
        self._has_warned = False

    def find(self, wanted: Wanted) -> Found | None:
        found = self._look_up(wanted, fresh=False) or self._look_up(wanted, fresh=True)
        if found or not self._remotes:
            return found
        with self._holding(
            self.store.lock(f"fetch {wanted.request.key.folder}", timeout=self._lock_timeout)
        ):
            return self._look_up(wanted, fresh=True) or self._fetch(wanted)

    def build(
        self,
        wanted: Wanted,
        build: Callable[[], Built],
        *,
        wait: bool = True,
        cancelled: threading.Event | None = None,
    ) -> Found:
        """Calls `build` unless another builder gets there first.

        Without `wait`, raises `LockTimeout` if one is at work.
        """
        timeout = self._lock_timeout if wait else 0
        lock = self.store.build_lock(wanted.request.key, timeout=timeout, cancelled=cancelled)
        with self._holding(lock, must_hold=not wait, cancelled=cancelled):
            if found := self._look_up(wanted, fresh=True):
                return found
            key, blobs, seconds = build()
            self.store.count("compile", seconds=seconds)
            manifest = Manifest.create(key, blobs, model=wanted.model, build_seconds=seconds)
            with self._storing():
                self.store.publish(manifest, blobs)
            return self._hold(manifest, blobs)

    def reject(self, found: Found, error: CorruptArtifact) -> None:
        """For an entry whose digests hold, but whose contents are of no use."""
        self._held.pop(found.manifest.id, None)
        self._note_damage(found.manifest.key.folder, error)
        self.store.set_aside(found.manifest)

    def explain_miss(self, wanted: Wanted, advice: str) -> WarmpipeError:
        request = wanted.request
        problems = self._remotes.problems if self._remotes else []
        if untrusted := next((p for p in problems if isinstance(p, UntrustedArtifact)), None):
            return UntrustedArtifact(str(untrusted))
        component = request.key.model.component
        causes = [self._damage[folder] for folder in request.folders if folder in self._damage]
        if causes:
            return CacheMiss(f"the cached graph for {component} is damaged: {causes[0]}\n{advice}")
        advice = "\n".join([*(f"A remote failed: {problem}" for problem in problems), advice])
        with contextlib.suppress(StoreError):
            if nearest := self.store.nearest(request, wanted.structure):
                found = differences(nearest.key, request) + _revision_difference(nearest, wanted)
                if found:
                    return explain.refusal(
                        nearest, detailed(self.store, nearest, found, wanted.structure), advice
                    )
        return CacheMiss(f"no cached graph for {component} in {self.store.root}.\n{advice}")

    def known_failure(self, request: Request) -> Failure | None:
        return next(self._failures_of(request), None)

    def remember(self, failure: Failure) -> None:
        self._failures.append(failure)
        self.store.remember(failure)

    def forget_failures(self, request: Request) -> None:
        for failure in list(self._failures_of(request)):
            self._failures = [known for known in self._failures if known != failure]
            self.store.forget(failure)

    def _failures_of(self, request: Request) -> Iterator[Failure]:
        known = (*self._failures, *self.store.failures(request))
        same_mode = (failure for failure in known if failure.key.recipe == request.key.recipe)
        return (failure for failure in same_mode if not differences(failure.key, request))

    def _look_up(self, wanted: Wanted, *, fresh: bool) -> Found | None:
        for folder in wanted.folders:
            for held in list(self._held.values()):
                if held.manifest.key.folder == folder and _serves(held.manifest, wanted):
                    return self._adopt(held, wanted)
            try:
                if found := self._read(folder, wanted, fresh):
                    return found
            except StoreError as error:
                self._store_failed(error)
        return None

    def _read(self, folder: str, wanted: Wanted, fresh: bool) -> Found | None:
        for manifest in self._fitting(folder, wanted, fresh):
            try:
                found = Found(manifest, self.store.read(manifest))
            except CorruptArtifact as error:
                self._note_damage(folder, error)
                self.store.set_aside(manifest)
            else:
                self.store.touch(manifest)
                return self._adopt(found, wanted)
        return None

    def _fitting(self, folder: str, wanted: Wanted, fresh: bool) -> Iterator[Manifest]:
        """For each graph that fits, this revision's entry if it has one."""

        def on_damage(error: CorruptArtifact) -> None:
            self._note_damage(folder, error)

        for manifest in self.store.scan(folder, fresh=fresh, on_damage=on_damage):
            if differences(manifest.key, wanted.request):
                continue
            if manifest.key.model.revision != wanted.revision:
                try:
                    own = self.store.at(manifest.key.with_revision(wanted.revision))
                except CorruptArtifact as error:
                    on_damage(error)
                else:
                    if own:
                        yield own
            if _serves(manifest, wanted):
                yield manifest

    def _fetch(self, wanted: Wanted) -> Found | None:
        fetched = self._remotes.fetch(
            wanted.request, share_revisions=wanted.share_revisions, folders=wanted.folders
        )
        if fetched is None:
            return None
        with self._storing():
            self.store.publish_signed(*fetched)
        return self._adopt(Found(fetched.manifest, fetched.blobs), wanted)

    def _adopt(self, found: Found, wanted: Wanted) -> Found:
        manifest = found.manifest
        if manifest.key.model.revision != wanted.revision:
            manifest = manifest.adopted(wanted.revision, wanted.model)
            if manifest.id in self._held:
                return self._held[manifest.id]
            with self._storing(quietly=True):  # A hit needs no write.
                self.store.publish(manifest, found.blobs)
        return self._hold(manifest, found.blobs)

    def _hold(self, manifest: Manifest, blobs: Blobs) -> Found:
        self._damage.pop(manifest.key.folder, None)
        return self._held.setdefault(manifest.id, Found(manifest, blobs))

    @contextlib.contextmanager
    def _storing(self, *, quietly: bool = False) -> Iterator[None]:
        try:
            yield
        except (StoreError, CorruptArtifact) as error:
            if self.must_store or not quietly:
                self._store_failed(error)

    @contextlib.contextmanager
    def _holding(
        self,
        lock: contextlib.AbstractContextManager[None],
        *,
        must_hold: bool = False,
        cancelled: threading.Event | None = None,
    ) -> Iterator[None]:
        """A lock only saves duplicate work, so past its deadline the work goes on without it."""
        with contextlib.ExitStack() as stack:
            try:
                stack.enter_context(lock)
            except LockTimeout as error:
                if must_hold or (cancelled and cancelled.is_set()):
                    raise
                logger.warning("%s Going on without the lock.", str(error))
            yield

    def _note_damage(self, folder: str, error: CorruptArtifact) -> None:
        if folder not in self._damage:
            logger.warning("passing over a damaged cache entry: %s", explain.printable(error))
        self._damage[folder] = explain.printable(error)

    def _store_failed(self, error: WarmpipeError) -> None:
        if self.must_store:
            raise error
        if not self._has_warned:
            self._has_warned = True
            logger.warning("%s Graphs are kept in memory only.", str(error))


def detailed(
    store: Store, manifest: Manifest, found: list[Difference], structure: bytes
) -> list[Difference]:
    """Names the submodules and attributes behind a difference in structure."""
    if any(difference.field == "structure" for difference in found):
        with contextlib.suppress(CorruptArtifact, StoreError):
            cached = store.read_blob(manifest.blobs["structure"])
            return explain.with_structure(found, cached, structure)
    return found


def _revision_difference(manifest: Manifest, wanted: Wanted) -> list[Difference]:
    cached = manifest.key.model.revision
    if wanted.share_revisions or cached == wanted.revision:
        return []
    return [Difference("revision", cached, wanted.revision)]


def _serves(manifest: Manifest, wanted: Wanted) -> bool:
    return not (differences(manifest.key, wanted.request) or _revision_difference(manifest, wanted))
