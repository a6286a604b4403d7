"""Offers a remote's entries to a node whose cache has missed."""

import logging
import math
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import suppress
from functools import partial

from warmpipe.errors import CorruptArtifact, RemoteError, UntrustedArtifact, WarmpipeError
from warmpipe.keys.encoding import sha256
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import BlobRef, Found, Manifest, Offer
from warmpipe.remote import addresses, client_settings, retries
from warmpipe.remote.addresses import Address
from warmpipe.remote.backends.schemes import connector
from warmpipe.remote.contract import Access
from warmpipe.remote.reading import download, shortlists
from warmpipe.remote.reading.answers import Answers
from warmpipe.remote.reading.search import Search
from warmpipe.remote.reading.shortlists import Row
from warmpipe.remote.trust.signing import Trust
from warmpipe.system import chance, forks, signals
from warmpipe.system.daemons import Result

# A remote that fails is skipped for about this long, so that a start waits for it only once.
REST_SECONDS = 300
# Nodes that have met the same limit come back over this long a time.
SPREAD_SECONDS = 60
MAX_TRIES = 16
"""How many entries of a shortlist, and then of a listing, one miss tries to download."""

_log = logging.getLogger("warmpipe")


class ReadThrough:
    """One remote as a source of entries. If this node writes back to it, it need not exist yet."""

    def __init__(self, address: Address, trust: Trust, *, is_written: bool = False) -> None:
        self.address, self._trust = address, trust
        self._timeout = addresses.timeout_seconds()
        self._access = Access(self._timeout, self._timeout, push=is_written, only_reads=True)
        self._failure: RemoteError | None = None
        self._rests_until = 0.0
        self._warned: set[type] = set()
        self.after_fork()
        forks.follow(self)

    def after_fork(self) -> None:
        self._opened: Search | None = None

    @property
    def is_resting(self) -> bool:
        """Whether the remote is being skipped, since it failed a short while ago."""
        return time.monotonic() < self._rests_until

    def offers(
        self,
        key: Key,
        folders: list[str],
        structure: bytes,
        problems: list[WarmpipeError],
        since: float = -math.inf,
    ) -> Iterator[Offer]:
        """Its entries in these slots: those on the class's shortlist, and then those it lists.

        One timeout covers it all. What goes wrong is logged once, and added to `problems`.
        """
        deadline = _Deadline(str(self.address), self._timeout)
        tries = 0

        def ask(work: Callable[[], Result], size: int = 0) -> Result | None:
            return self._ask(partial(deadline.run, work, size), problems)

        def take_row(row: Row) -> Found | None:
            nonlocal tries
            tries += 1
            if not self._trust.accepts(row.manifest, row.signatures):
                return None
            return ask(partial(self._take_row, row, structure), row.manifest.size_bytes)

        def take_listed(manifest: Manifest) -> Found | None:
            nonlocal tries
            tries += 1
            row = ask(partial(self._trusted_row, manifest, since))
            if row is None:
                return None
            return ask(partial(self._take, row, structure), manifest.size_bytes)

        rows = ask(lambda: self._search().shortlisted(key, folders, since))
        for row in rows or ():
            if tries < MAX_TRIES:
                yield Offer(row.manifest, partial(take_row, row))
        if rows is None or self.is_resting:
            return
        tries, passed_over = 0, list[WarmpipeError]()
        batches = self._search().listed(key, folders, since, passed_over)
        while tries < MAX_TRIES:
            batch = ask(lambda: next(batches, None))
            while passed_over:
                self._report(passed_over.pop(0), problems)
            if batch is None:
                return
            for manifest in batch:
                if tries < MAX_TRIES:
                    yield Offer(manifest, partial(take_listed, manifest))

    def offers_of_model(self, model: str) -> list[Offer]:
        """The trusted entries on a model's shortlist. These raise, and do not rest the remote."""
        if self.is_resting or not self.address.kind.has_hints:
            return []
        blobs = Answers(math.inf)  # The graphs of one module share its description.

        def get(ref: BlobRef) -> bytes:
            return blobs.get(ref, partial(download.blob, self._search().remote, ref))

        path = shortlists.of_model(model)
        rows = self._in_time(lambda: shortlists.read(self._search().remote, path))
        offers = []
        for row in rows:
            if self._trust.accepts(row.manifest, row.signatures):
                take = partial(self._take_row, row, b"", get)
                offers.append(self._offer(row.manifest, take))
        return offers

    def offers_of_class(self, key: Key) -> list[Offer]:
        """The entries of the key's class. These raise too, and do not rest the remote."""
        if self.is_resting:
            return []
        if self.address.kind.has_hints:
            rows = self._in_time(lambda: self._search().shortlist(key))
            return [self._offer(row.manifest, partial(self._take, row, b"")) for row in rows]

        def take(manifest: Manifest) -> Found:
            return self._take(self._trusted_row(manifest, -math.inf), b"")

        listed = self._in_time(lambda: self._search().of_class(key))
        return [self._offer(manifest, partial(take, manifest)) for manifest in listed]

    def _offer(self, manifest: Manifest, take: Callable[[], Found | None]) -> Offer:
        return Offer(manifest, partial(self._in_time, take, manifest.size_bytes))

    def _in_time(self, work: Callable[[], Result], size: int = 0) -> Result:
        return _Deadline(str(self.address), self._timeout).run(work, size)

    def _search(self) -> Search:
        if self._opened is None:
            self._opened = Search(connector(self.address, self._access)())
        return self._opened

    def _trusted_row(self, manifest: Manifest, since: float) -> Row:
        signatures = self._search().signatures(manifest, since)
        return Row(manifest, self._trust.admit(manifest, signatures, str(self.address)), b"")

    def _take_row(
        self, row: Row, structure: bytes, get: Callable[[BlobRef], bytes] | None = None
    ) -> Found | None:
        """A row may be stale or forged. The entry's own files then say what is wrong, if any."""
        with suppress(CorruptArtifact, UntrustedArtifact):
            return self._take(row, structure, get)
        return None

    def _take(
        self, row: Row, structure: bytes, get: Callable[[BlobRef], bytes] | None = None
    ) -> Found:
        manifest, remote = row.manifest, self._search().remote
        signatures = self._trust.admit(manifest, row.signatures, remote.name)
        held = {}
        for role, data in (("interface", row.interface), ("structure", structure)):
            if manifest.blobs[role] == BlobRef(sha256(data), len(data)):
                held[role] = data
        return Found(manifest, download.blobs(remote, manifest, held, get), signatures)

    def _ask(self, work: Callable[[], Result], problems: list[WarmpipeError]) -> Result | None:
        if not self.is_resting:
            try:
                return work()
            except (CorruptArtifact, UntrustedArtifact) as refusal:
                self._report(refusal, problems)
                return None
            except RemoteError as failure:
                self._rest(failure)
        assert self._failure is not None
        self._report(self._failure, problems)
        return None

    def _rest(self, failure: RemoteError) -> None:
        seconds = REST_SECONDS * chance.uniform(0.8, 1)
        if isinstance(failure, retries.QuotaSpent) and failure.seconds:
            seconds = failure.seconds + chance.uniform(0, SPREAD_SECONDS)
        self._failure, self._opened = failure.with_traceback(None), None
        self._rests_until = time.monotonic() + seconds

    def _report(self, problem: WarmpipeError, problems: list[WarmpipeError]) -> None:
        if str(problem) not in map(str, problems):
            problems.append(problem)
        if type(problem) not in self._warned:
            self._warned.add(type(problem))
            _log.warning("%s", problem)


class _Deadline:
    """The time that one miss gives a remote: the timeout, and more for each download."""

    def __init__(self, name: str, timeout: float) -> None:
        self._name, self._allowed, self._spent = name, timeout, 0.0

    def run(self, work: Callable[[], Result], size: int) -> Result:
        """Returns `work()`, or raises a `WarmpipeError`. `size` is what it may download."""
        self._allowed += size / retries.SLOWEST_BYTES_PER_SECOND
        started = time.monotonic()
        try:
            working = retries.start(work)
            if futures.wait([working], max(0, self._allowed - self._spent)).not_done:
                raise retries.RemoteTimeout(self._name, self._allowed)
            return working.result()
        except (RemoteError, CorruptArtifact, UntrustedArtifact):
            raise
        except Exception as error:
            signals.raise_interruption(error)
            # No error from a remote's data may keep the pipeline from compiling.
            said = client_settings.without_secrets(f"{type(error).__name__}: {error}")
        finally:
            self._spent += time.monotonic() - started
        raise RemoteError(f"{self._name} could not be read: {said}")
