"""Asks the remotes for one graph, after the store has missed."""

import logging
import time
from typing import TYPE_CHECKING, NamedTuple

from warmpipe.errors import RemoteError, WarmpipeError
from warmpipe.keys.key import Request
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import addresses
from warmpipe.remote.addresses import Address, Paths
from warmpipe.system import daemons

if TYPE_CHECKING:
    from warmpipe.remote.search import Query

# One start has many misses, and should wait once. A server should see the remote come back.
REST_SECONDS = 300

_log = logging.getLogger("warmpipe")


class Fetched(NamedTuple):
    """A trusted entry whose every byte was hashed. It may be of another revision."""

    manifest: Manifest
    blobs: dict[str, bytes]
    signatures: list[bytes]


class ReadThrough:
    """Remotes to look in, in order. For each argument, `None` stands for its setting."""

    def __init__(
        self, remotes: Paths, *, trust_keys: Paths = None, trust_unsigned: bool | None = None
    ) -> None:
        named = addresses.paths_or_setting(remotes, "REMOTES")
        self._addresses = list(dict.fromkeys(map(addresses.parse_address, named)))
        self._resting: dict[Address, tuple[float, RemoteError]] = {}
        self._warned: set[tuple[Address, type]] = set()
        if self._addresses:
            from warmpipe.remote.signing import Trust

            self._trust = Trust(trust_keys, trust_unsigned)
            self._timeout = addresses.timeout_seconds()

    def __bool__(self) -> bool:
        return bool(self._addresses)

    def fetch(
        self,
        request: Request,
        folders: list[str],
        share_revisions: bool,
        problems: list[WarmpipeError],
    ) -> Fetched | None:
        """Looks in those slots. It stores nothing, and adds what goes wrong to `problems`."""
        from warmpipe.remote.search import Query  # A hit does not need it.

        for address in self._addresses:
            own: list[WarmpipeError] = []
            fetched = self._ask(address, Query(request, folders, share_revisions), own)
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
        from warmpipe.remote import search  # A hit does not need it.
        from warmpipe.remote.backends import contract, schemes  # A hit needs none of them.

        until, failure = self._resting.get(address, (0, None))
        if failure is None or time.monotonic() >= until:
            try:
                connect = schemes.connector(address, self._timeout)
                found = daemons.start(
                    lambda: search.find(connect(), query, self._trust, problems)
                ).result(self._timeout)
                return Fetched(*found) if found else None
            except TimeoutError:
                failure = contract.RemoteTimeout(str(address), self._timeout)
            except RemoteError as error:
                failure = error
            except Exception as error:
                # Whatever a remote's bytes cause, the pipeline can still compile.
                failure = RemoteError(f"{address} could not be read: {error!r}")
            self._resting[address] = (time.monotonic() + REST_SECONDS, failure)
        problems.append(failure)
        return None
