"""Lists, pins, removes, prunes and verifies a remote's entries. This cache's pins count too."""

import logging
from collections.abc import Collection, Iterable
from pathlib import Path

from warmpipe.errors import UsageError
from warmpipe.keys.manifest import NewerEntry
from warmpipe.remote import remote_paths
from warmpipe.remote.addresses import Paths, parse_address
from warmpipe.remote.contract import Remote
from warmpipe.remote.reading.download import manifest_paths
from warmpipe.remote.reading.proof import Careful
from warmpipe.remote.retries import until_settled
from warmpipe.remote.sync.commands import LISTING_PATIENCE_SECONDS, opener
from warmpipe.remote.trust import signing_keys
from warmpipe.remote.trust.signing import Trust
from warmpipe.remote.upkeep.inventory import Inventory, pins_in
from warmpipe.remote.upkeep.removal import Removal
from warmpipe.remote.upkeep.repair import verify_remote
from warmpipe.store import Store
from warmpipe.store.contents import manifests, pins_and_uses
from warmpipe.store.layout import Layout, id_of
from warmpipe.store.upkeep import commands as upkeep
from warmpipe.store.upkeep.prune import Described, PruneReport, Rules, choose, prune
from warmpipe.store.upkeep.verify import VerifyReport
from warmpipe.system.settings import PathLike

_log = logging.getLogger("warmpipe")


class RemoteUpkeep:
    """The upkeep commands on a remote. A folder is changed by the store's own code and locks."""

    def __init__(self, remote: PathLike, local: Store, lock_timeout: float | None) -> None:
        address = parse_address(remote)
        self._remote, self._local, self._timeout = remote, local, lock_timeout
        self._name = str(address)
        self._connect = opener(remote)
        self._folder = Layout(address) if isinstance(address, Path) else None
        self._has_warned = False
        if self._folder:
            self._connect()  # Raises for a mistyped path, which would look like an empty cache.

    def entries(self) -> list[Described]:
        inventory = Inventory(opener(self._remote, LISTING_PATIENCE_SECONDS)())
        for problem in inventory.damage:
            _log.warning("%s", problem)
        return inventory.described()

    def prune(self, rules: Rules, *, dry_run: bool) -> PruneReport:
        pins, among = self._local_pins(), rules.among
        rules = rules._replace(among=lambda entry: entry.id not in pins and among(entry))
        if self._folder:
            if rules.judges_use:
                rules = self._sparing_unrecorded(rules, Inventory(self._connect()))
            return prune(self._folder, rules, dry_run=dry_run, timeout=self._timeout)

        def chosen(remote: Remote, inventory: Inventory) -> Collection[str]:
            if not remote.records_use:
                self._check_without_uses(rules)
            ids = choose(self._sparing_unrecorded(rules, inventory), inventory.described())
            if rules.records_older_than == 0:  # When everything goes, damaged manifests go too.
                whole = {each.id for each in inventory.manifests}
                whole |= {each.id for each in NewerEntry.among(inventory.damage)}
                ids |= {*map(id_of, inventory.catalog.listed)} - whole - pins
            return ids

        return Removal(chosen, dry_run=dry_run).run(self._connect)

    def remove(self, names: Iterable[str], *, dry_run: bool) -> PruneReport:
        pins, names = self._local_pins(), list(names)
        if self._folder:
            folder = upkeep.Upkeep(self._folder, self._timeout)
            return folder.remove(names, dry_run=dry_run, local_pins=pins)
        ids: set[str] = set()

        def chosen(remote: Remote, inventory: Inventory) -> Collection[str]:
            if not ids:  # Resolve the names once: a later attempt may find the entries gone.
                paths = list(inventory.catalog.listed)
                ids.update(upkeep.named(self._name, names, paths, lambda: inventory.manifests))
            upkeep.refuse_pinned(ids & inventory.pins, self._name)
            upkeep.refuse_pinned(ids & pins)
            return ids

        return Removal(chosen, dry_run=dry_run).run(self._connect)

    def pin(self, prefixes: Collection[str]) -> list[str]:
        if self._folder:
            return upkeep.Upkeep(self._folder, self._timeout).pin(prefixes)

        def attempt(opened: Remote) -> list[str]:
            with opened.claimed("pin") as remote:
                paths = manifests.locate(self._name, prefixes, manifest_paths(remote))
                new = paths.keys() - pins_in(remote)
                remote.change(dict.fromkeys(map(remote_paths.pin, sorted(new)), b""))
            return list(paths)

        return until_settled(self._connect, attempt)

    def unpin(self, prefixes: Collection[str]) -> list[str]:
        if self._folder:
            return upkeep.Upkeep(self._folder, self._timeout).unpin(prefixes)

        def attempt(remote: Remote) -> list[str]:
            pins = pins_in(Careful(remote))
            ids = manifests.locate(self._name, prefixes, [*pins, *manifest_paths(remote)])
            remote.change(dict.fromkeys(map(remote_paths.pin, pins & ids.keys())))
            return list(ids)

        return until_settled(self._connect, attempt)

    def verify(
        self,
        *,
        repair: bool,
        sign_key: PathLike | None = None,
        trust_keys: Paths = None,
        trust_unsigned: bool | None = None,
    ) -> VerifyReport:
        self._local.check_access()
        own = signing_keys.read_own(sign_key) if repair else None
        trust = Trust(trust_keys, trust_unsigned, own)
        return verify_remote(self._local, self._connect, trust, self._local_pins(), repair)

    def _sparing_unrecorded(self, rules: Rules, inventory: Inventory) -> Rules:
        """No record of use is no proof of disuse, since a node may lack the right to write one."""
        if not rules.judges_use:
            return rules
        unknown = inventory.without_record
        if spared := unknown & choose(rules, inventory.described()):
            self._warn_once(
                f"{self._name} has no record of use for {len(spared)} of the old entries, so they "
                "stay. To remove them, prune with a filter such as 'created>90d'."
            )
        return rules._replace(among=lambda entry: entry.id not in unknown and rules.among(entry))

    def _warn_once(self, message: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning("%s", message)

    def _local_pins(self) -> set[str]:
        with self._local.layout.access("read"):
            return pins_and_uses.pinned(self._local.layout)

    def _check_without_uses(self, rules: Rules) -> None:
        if rules.judges_use:
            raise UsageError(
                f"{self._name} is a repo, which records no use, so a graph that nodes pull every "
                "day would look unused. Pin what you serve, and prune with a filter such as "
                "'torch_version<2.13' or 'created>90d'."
            )
        if rules.max_size is not None:
            self._warn_once(
                f"{self._name} records no use, so the oldest builds go first. Pin what you serve."
            )
