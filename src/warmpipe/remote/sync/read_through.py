"""Asks the remotes for one graph, after the store has missed."""

import logging
import time
from concurrent import futures
from typing import TYPE_CHECKING, NamedTuple

from warmpipe.errors import RemoteError, WarmpipeError
from warmpipe.keys.key import Request
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import addresses
from warmpipe.remote.addresses import Address, Paths
from warmpipe.remote.contract import Access
from warmpipe.system import daemons, signals

if TYPE_CHECKING:
    from warmpipe.remote.reading.search import Query
    from warmpipe.remote.sync.write_back import WriteBack

# A remote that fails is skipped for this long, so that a start with many misses waits only once.
REST_SECONDS = 300

_log = logging.getLogger("warmpipe")


class Fetched(NamedTuple):
    """A trusted, verified entry from a remote. It may be of another revision."""

    manifest: Manifest
    blobs: dict[str, bytes]
    signatures: list[bytes]


class ReadThrough:
    """The remotes to look in, in order. An argument that is `None` comes from the settings.

    The remote of a `write_back` is asked last, and its key is trusted.
    """

    def __init__(
        self,
        remotes: Paths,
        *,
        trust_keys: Paths = None,
        trust_unsigned: bool | None = None,
        write_back: "WriteBack | None" = None,
        notes_use: bool = True,
    ) -> None:
        named = map(addresses.parse_address, addresses.paths_or_setting(remotes, "REMOTES"))
        self._written = [write_back.address] if write_back else []
        self._addresses = list(dict.fromkeys([*named, *self._written]))
        self._notes_use = notes_use
        self._resting: dict[Address, tuple[float, RemoteError]] = {}
        self._warned: set[tuple[Address, type]] = set()
        if self._addresses:
            from warmpipe.remote.trust.signing import Trust

            self._trust = Trust(trust_keys, trust_unsigned, write_back.key if write_back else None)
            self._timeout = addresses.timeout_seconds()

    def __bool__(self) -> bool:
        return bool(self._addresses)

    def is_resting(self, address: Address) -> bool:
        """Whether the remote failed recently, and is being skipped for now."""
        return address in self._resting and time.monotonic() < self._resting[address][0]

    def fetch(
        self,
        request: Request,
        folders: list[str],
        share_revisions: bool,
        problems: list[WarmpipeError],
    ) -> Fetched | None:
        """Downloads an entry for the request, without storing it. Errors go to `problems`."""
        from warmpipe.remote.reading.search import Query  # A hit does not need it.

        for address in self._addresses:
            own: list[WarmpipeError] = []
            query = Query(request, folders, share_revisions, self._notes_use)
            fetched = self._ask(address, query, own)
            # A copy, because a search that has timed out may still add to the list.
            for problem in list(own):
                problems.append(problem)
                if (cause := (address, type(problem))) not in self._warned:
                    self._warned.add(cause)
                    _log.warning("%s", problem)
            if fetched:
                return fetched
        return None

    def _ask(
        self, address: Address, query: "Query", problems: list[WarmpipeError]
    ) -> Fetched | None:
        if not self.is_resting(address):
            try:
                return self._search(address, query, problems)
            except RemoteError as error:
                failure = error
            except Exception as error:
                signals.raise_interruption(error)
                # No error from a remote's data may keep the pipeline from compiling.
                failure = RemoteError(f"{address} could not be read: {error!r}")
            self._resting[address] = (time.monotonic() + REST_SECONDS, failure)
        problems.append(self._resting[address][1])
        return None

    def _search(
        self, address: Address, query: "Query", problems: list[WarmpipeError]
    ) -> Fetched | None:
        """Gives the remote the timeout to find an entry, and more time for its download."""
        from warmpipe.remote.backends import retries, schemes  # A hit does not need these.
        from warmpipe.remote.reading import search

        access = Access(self._timeout, self._timeout, push=address in self._written)
        connect = schemes.connector(address, access)
        sizes: list[int] = []
        started = time.monotonic()
        searching = daemons.start(
            lambda: search.find(connect(), query, self._trust, problems, sizes.append)
        )
        while not searching.done():
            allowed = self._timeout + sum(sizes) / retries.SLOWEST_BYTES_PER_SECOND
            if (left := started + allowed - time.monotonic()) <= 0:
                raise retries.RemoteTimeout(str(address), allowed)
            futures.wait([searching], left)
        found = searching.result()
        return Fetched(*found) if found else None
