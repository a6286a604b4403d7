"""Asks the remotes for one graph, after the store has missed."""

import logging
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from warmpipe.errors import RemoteError, WarmpipeError
from warmpipe.keys.key import Key, Request
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import addresses, client_settings
from warmpipe.remote.addresses import Address, Paths
from warmpipe.remote.contract import Access, Remote
from warmpipe.system import forks, signals
from warmpipe.system.daemons import Result

if TYPE_CHECKING:
    from warmpipe.remote.reading.search import OnDownload, Query
    from warmpipe.remote.reading.shortlists import Offer
    from warmpipe.remote.sync.write_back import WriteBack

# A remote that fails is skipped for this long, so that a start with many misses waits only once.
REST_SECONDS = 300

_log = logging.getLogger("warmpipe")


class Fetched(NamedTuple):
    """A trusted, verified entry from a remote. It may be of another revision."""

    manifest: Manifest
    blobs: dict[str, bytes]
    signatures: list[bytes]


Downloads = list[tuple[Key, futures.Future[Fetched | None]]]


class ReadThrough:
    """The remotes to look in, in order. An argument that is `None` comes from the settings.

    The remote of a `write_back` is asked last, and its key is trusted. A remote whose client has
    a bad setting is named here, and is then left out.
    """

    def __init__(
        self,
        remotes: Paths,
        *,
        trust_keys: Paths = None,
        trust_unsigned: bool | None = None,
        write_back: "WriteBack | None" = None,
    ) -> None:
        named = map(addresses.parse_address, addresses.paths_or_setting(remotes, "REMOTES"))
        self._written = [write_back.address] if write_back else []
        wanted = list(dict.fromkeys([*named, *self._written]))
        self._resting: dict[Address, tuple[float, RemoteError]] = {}
        self._warned: set[tuple[Address, type]] = set()
        if wanted:
            from warmpipe.remote.trust.signing import Trust

            self._trust = Trust(trust_keys, trust_unsigned, write_back.key if write_back else None)
            self._timeout = addresses.timeout_seconds()
        self.addresses = [*filter(_has_sound_settings, wanted)]
        self.after_fork()
        forks.follow(self)

    def after_fork(self) -> None:
        self.ahead: set[futures.Future[Downloads]] = set()
        """For each prefetch that has not stored all its graphs yet, the downloads that it began."""

    def arriving(self, folders: list[str]) -> Iterator[Fetched]:
        """Waits for the prefetched entries of these folders, and yields them in that order."""
        downloads = [each for begun in [*self.ahead] for each in begun.result()]
        for folder in folders:
            found = (download.result() for key, download in downloads if key.folder == folder)
            yield from filter(None, found)

    def __bool__(self) -> bool:
        return bool(self.addresses)

    def is_resting(self, address: Address) -> bool:
        """Whether the remote is being skipped, since it failed recently or has a bad setting."""
        until = self._resting[address][0] if address in self._resting else 0
        return address not in self.addresses or time.monotonic() < until

    def fetch(
        self,
        request: Request,
        folders: list[str],
        share_revisions: bool,
        problems: list[WarmpipeError],
        structure: bytes = b"",
    ) -> Fetched | None:
        """Downloads an entry for the request, without storing it. Errors go to `problems`."""
        from warmpipe.remote.reading.search import Query  # A hit does not need it.

        query = Query(request, folders, share_revisions, structure)
        for address in self.addresses:
            own: list[WarmpipeError] = []
            fetched = self._ask(address, partial(self._find, address, query, own), own)
            # A copy, because a search that has timed out may still add to the list.
            for problem in list(own):
                problems.append(problem)
                if (cause := (address, type(problem))) not in self._warned:
                    self._warned.add(cause)
                    _log.warning("%s", problem)
            if fetched:
                return fetched
        return None

    def offers(self, model: str) -> Iterator[tuple[Manifest, Callable[[], Fetched | None]]]:
        """The trusted entries on a model's shortlists, each with a function that downloads it."""
        from warmpipe.remote.reading import search, shortlists

        def read(address: Address, _: "OnDownload") -> tuple[Remote, list["Offer"]]:
            remote = self._open(address, only_reads=True)
            return remote, shortlists.read(remote, shortlists.of_model(model))

        def take(remote: Remote, offer: "Offer", on_download: "OnDownload") -> Fetched | None:
            found = search.take(remote, offer, self._trust, on_download)
            return Fetched(*found) if found else None

        for address in (each for each in self.addresses if not isinstance(each, Path)):
            if answer := self._ask(address, partial(read, address), []):
                remote, offers = answer
                for offer in offers:
                    if self._trust.accepts(offer.manifest, offer.signatures):
                        download = partial(take, remote, offer)
                        yield offer.manifest, partial(self._ask, address, download, [])

    def _find(
        self,
        address: Address,
        query: "Query",
        problems: list[WarmpipeError],
        on_download: "OnDownload",
    ) -> Fetched | None:
        from warmpipe.remote.reading import search

        remote = self._open(address, only_reads=True)
        found = search.find_shortlisted(remote, query, self._trust, on_download) or search.find(
            self._open(address), query, self._trust, problems, on_download
        )
        return Fetched(*found) if found else None

    def _open(self, address: Address, *, only_reads: bool = False) -> Remote:
        from warmpipe.remote.backends.schemes import connector

        push = address in self._written
        return connector(address, Access(self._timeout, self._timeout, push, False, only_reads))()

    def _ask(
        self,
        address: Address,
        work: Callable[["OnDownload"], Result],
        problems: list[WarmpipeError],
    ) -> Result | None:
        if not self.is_resting(address):
            try:
                return self._in_time(address, work)
            except RemoteError as error:
                failure = error
            except Exception as error:
                signals.raise_interruption(error)
                # No error from a remote's data may keep the pipeline from compiling.
                said = client_settings.without_secrets(f"{type(error).__name__}: {error}")
                failure = RemoteError(f"{address} could not be read: {said}")
            self._resting[address] = (time.monotonic() + REST_SECONDS, failure)
        problems.append(self._resting[address][1])
        return None

    def _in_time(self, address: Address, work: Callable[["OnDownload"], Result]) -> Result:
        """Gives the remote the timeout to find an entry, and more time for its download."""
        from warmpipe.remote import retries  # A hit does not need it.

        sizes: list[int] = []
        started = time.monotonic()
        working = retries.start(partial(work, sizes.append))
        while not working.done():
            allowed = self._timeout + sum(sizes) / retries.SLOWEST_BYTES_PER_SECOND
            if (left := started + allowed - time.monotonic()) <= 0:
                raise retries.RemoteTimeout(str(address), allowed)
            futures.wait([working], left)
        return working.result()


def _has_sound_settings(address: Address) -> bool:
    try:
        client_settings.check(address)
    except client_settings.BadSetting as error:
        _log.warning("%s", error)
        return False
    return True
