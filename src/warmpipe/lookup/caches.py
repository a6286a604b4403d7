"""The store and the remotes that look-ups ask, as a user's arguments and settings name them."""

import logging
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

from warmpipe.errors import UsageError
from warmpipe.keys import explain
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import addresses, client_settings
from warmpipe.remote.addresses import Address, Paths
from warmpipe.store import Store
from warmpipe.store.contents import pins_and_uses
from warmpipe.store.log import Log
from warmpipe.system import background, settings
from warmpipe.system.settings import PathLike

if TYPE_CHECKING:
    from warmpipe.remote.sync.read_through import ReadThrough
    from warmpipe.remote.sync.write_back import WriteBack

logger = logging.getLogger("warmpipe")


class Caches(NamedTuple):
    store: Store
    remotes: Sequence["ReadThrough"] = ()
    """In the order in which they are asked. That of `write_back` is last, unless it is named."""
    lock_timeout: float | None = None
    write_back: "WriteBack | None" = None
    uses: Sequence[Log] = ()
    """The logs that tell the cache and the remotes which graphs are in use."""
    downloads: Store | None = None
    """The store that keeps what remotes send, if `store` is read-only."""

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
        """For an argument that is `None`, the settings apply."""
        shared = _write_back(write_back, sign_key, trust_keys, trust_unsigned)
        wanted = [*map(addresses.parse_address, addresses.paths_or_setting(remotes, "REMOTES"))]
        if shared:
            wanted.append(shared.address)
        sources = _sources(wanted, shared, trust_keys, trust_unsigned) if wanted else []
        uses = [] if store.read_only else _logs_of_uses(store, sources)
        return cls(store, sources, lock_timeout, shared, uses)

    @property
    def can_take_lease(self) -> bool:
        """Whether the remote of `write_back` has leases, and is not being skipped."""
        address = self.write_back.address if self.write_back else None
        own = [remote for remote in self.remotes if remote.address == address]
        return any(remote.address.kind.has_leases and not remote.is_resting for remote in own)

    def note_use(self, manifest: Manifest) -> None:
        """Counts that an entry serves. It touches no file."""
        use = pins_and_uses.Use(manifest.id, manifest.graph)
        for log in self.uses:
            log.count(use)

    def wait(self, timeout: float | None) -> bool:
        """Waits for the pushes and prunes under way. Returns false if `timeout` came first."""
        works = [self.store.pruning]
        if self.write_back:
            works.append(self.write_back.work)
        return background.wait(works, timeout)


def _write_back(
    named: PathLike | bool | None,
    sign_key: PathLike | None,
    trust_keys: Paths,
    trust_unsigned: bool | None,
) -> "WriteBack | None":
    target = settings.text("WRITE_BACK") if named is None else named
    if not target:
        return None
    if not isinstance(target, str | os.PathLike):
        raise UsageError(
            f"write_back is {explain.quoted(target)}. Name one remote, such as "
            '"s3://bucket/graphs".'
        )
    from warmpipe.remote.sync.write_back import WriteBack  # Most starts do not need it.

    return WriteBack(target, sign_key, trust_unsigned, trust_keys)


def _sources(
    wanted: list[Address],
    shared: "WriteBack | None",
    trust_keys: Paths,
    trust_unsigned: bool | None,
) -> list["ReadThrough"]:
    """A remote whose client has a bad setting is named here, and is then left out."""
    from warmpipe.remote.sync.read_through import ReadThrough
    from warmpipe.remote.trust.signing import Trust

    trust = Trust(trust_keys, trust_unsigned, shared.key if shared else None)
    sources = []
    for address in dict.fromkeys(wanted):
        is_written = shared is not None and address == shared.address
        try:
            client_settings.check(address)
        except client_settings.BadSetting as error:
            logger.warning("%s", error)
        else:
            sources.append(ReadThrough(address, trust, is_written=is_written))
    return sources


def _logs_of_uses(store: Store, sources: list["ReadThrough"]) -> list[Log]:
    logs = [pins_and_uses.log_of_uses(store.tree)]
    for source in sources:
        if source.address.kind.notes_use:
            from warmpipe.remote.sync import noting_uses

            logs.append(noting_uses.log_of_uses(source.address, store.tree))
    return logs
