"""Asks the remotes for one graph, after the store has missed."""

import logging
import time
from typing import TYPE_CHECKING, NamedTuple

from warmpipe.errors import RemoteError, WarmpipeError
from warmpipe.key import Request
from warmpipe.manifest import Manifest
from warmpipe.remote import arguments
from warmpipe.remote.arguments import Address, Paths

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
        self.problems: list[WarmpipeError] = []
        """What went wrong in the last fetch."""
        named = arguments.paths_or_setting(remotes, "REMOTES")
        self._addresses = list(dict.fromkeys(map(arguments.parse_address, named)))
        self._resting: dict[Address, tuple[float, RemoteError]] = {}
        self._warned: set[tuple[Address, type]] = set()
        if self._addresses:
            from warmpipe.remote.signing import Trust

            self._trust = Trust(trust_keys, trust_unsigned)
            self._timeout = arguments.timeout_seconds()

    def __bool__(self) -> bool:
        return bool(self._addresses)

    def fetch(
        self, request: Request, *, share_revisions: bool, folders: list[str] | None = None
    ) -> Fetched | None:
        """Looks in `folders`, by default all of the request's.

        Stores nothing, and raises for no remote: see `problems`.
        """
        from warmpipe.remote.search import Query  # A hit does not need it.

        query = Query(request, folders or request.folders, share_revisions)
        self.problems = []
        for address in self._addresses:
            problems: list[WarmpipeError] = []
            fetched = self._ask(address, query, problems)
            # A copy, because a search that has timed out may still add to the list.
            for problem in list(problems):
                self._report(address, problem)
            if fetched:
                return fetched
        return None

    def _ask(
        self, address: Address, query: "Query", problems: list[WarmpipeError]
    ) -> Fetched | None:
        from warmpipe.remote import backend, search, threads  # A hit needs none of them.

        until, failure = self._resting.get(address, (0, None))
        if failure is None or time.monotonic() >= until:
            try:
                connect = backend.connector(address, self._timeout)
                found = threads.start(
                    lambda: search.find(connect(), query, self._trust, problems)
                ).result(self._timeout)
                return Fetched(*found) if found else None
            except TimeoutError:
                failure = backend.RemoteTimeout(str(address), self._timeout)
            except RemoteError as error:
                failure = error
            except Exception as error:
                # Whatever a remote's bytes cause, the pipeline can still compile.
                failure = RemoteError(f"{address} could not be read: {error!r}")
            self._resting[address] = (time.monotonic() + REST_SECONDS, failure)
        problems.append(failure)
        return None

    def _report(self, address: Address, problem: WarmpipeError) -> None:
        self.problems.append(problem)
        if (cause := (address, type(problem))) not in self._warned:
            self._warned.add(cause)
            _log.warning("%s", problem)
