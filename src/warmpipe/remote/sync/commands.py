"""Push, pull and list. A bad entry is left out, and raised once the others are through."""

import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from warmpipe.errors import CorruptArtifact, WarmpipeError
from warmpipe.keys.entry import Entry
from warmpipe.keys.explain import printable, quoted, shortened, suggestion
from warmpipe.keys.key import MachineKey
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.matching import machine_differences
from warmpipe.remote.addresses import Paths, parse_address, timeout_seconds
from warmpipe.remote.backends.schemes import connector
from warmpipe.remote.contract import Access, Remote
from warmpipe.remote.reading import uses
from warmpipe.remote.reading.catalog import Catalog
from warmpipe.remote.sync.pulling import Pull
from warmpipe.remote.sync.pushing import Push
from warmpipe.remote.sync.report import Progress, SyncReport, SyncTally
from warmpipe.remote.trust import signing_keys
from warmpipe.remote.trust.signing import Trust
from warmpipe.store import Store
from warmpipe.store.contents import manifests as stored_manifests
from warmpipe.store.contents import pins_and_uses
from warmpipe.store.upkeep.filters import models_named, parse_filters
from warmpipe.system.settings import PathLike

__all__ = ["Progress", "SyncReport", "list_remote", "opener", "pull", "push"]

# The Hub's quota of requests lasts five minutes, and that of commits an hour.
LISTING_PATIENCE_SECONDS = 600
PATIENCE_SECONDS = 7200

_log = logging.getLogger("warmpipe")


def opener(
    remote: PathLike,
    patience: float = PATIENCE_SECONDS,
    *,
    push: bool = False,
    public: bool = False,
) -> Callable[[], Remote]:
    """A function that opens the remote for a command, which waits out rate limits."""
    address, timeout = parse_address(remote), timeout_seconds()
    return connector(address, Access(timeout, max(patience, 2 * timeout), push, public))


def push(
    store: Store,
    remote: PathLike,
    ids: Iterable[str] = (),
    *,
    filters: Iterable[str] = (),
    sign_key: PathLike | None = None,
    public: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> SyncReport:
    """Sends the entries named, or all, that pass the filters. `public` is for what it creates."""
    connect = opener(remote, push=True, public=public)
    passes = parse_filters(filters)
    key = None if sign_key is None else signing_keys.read_private(sign_key)
    damage: list[WarmpipeError] = []
    named = _named(store, [ids] if isinstance(ids, str) else list(ids))
    found = {each.id: each for each in named or store.scan("", on_damage=damage.append)}
    with store.layout.access("read"):
        pins = pins_and_uses.pinned(store.layout)
        chosen = [
            each
            for each in found.values()
            if passes(pins_and_uses.describe(store.layout, each, each.id in pins))
        ]
    tally = SyncTally(len(chosen), progress)
    target = Push(store, chosen, key, tally, pins).run(connect, dry_run=dry_run)
    return tally.report(target, damage, dry_run=dry_run)


def pull(
    store: Store,
    remote: PathLike,
    *,
    filters: Iterable[str] = (),
    model: str | None = None,
    machine: list[MachineKey] | None = None,
    trust_keys: Paths = None,
    trust_unsigned: bool | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> SyncReport:
    """Takes the entries that pass the filters, and that can run on one of `machine` if given."""
    texts = [filters] if isinstance(filters, str) else list(filters)
    texts += [] if model is None else [f"model={model}"]
    passes = parse_filters(texts)
    trust = Trust(trust_keys, trust_unsigned)
    store.check_access()

    def wanted(manifest: Manifest) -> bool:
        entry = Entry.from_manifest(manifest)
        runs = machine is None or any(
            not list(machine_differences(manifest.key.machine, here)) for here in machine
        )
        return runs and passes(entry)

    def own(path: str) -> Manifest | None:
        with suppress(CorruptArtifact, OSError):
            return stored_manifests.read(store.root / path)
        return None

    source = opener(remote)()
    damage: list[WarmpipeError] = []
    manifests = Catalog(source, own).manifests(None, damage)
    chosen = list(filter(wanted, manifests))
    if not chosen and not damage:
        _log.warning("%s", _no_match(source, manifests, texts, machine is not None))
    tally = SyncTally(len(chosen), progress)
    with uses.noting(source, [] if dry_run else [each.id for each in chosen], timeout_seconds()):
        Pull(store, source, trust, tally, dry_run=dry_run).run(chosen)
    return tally.report(source, damage, dry_run=dry_run)


def list_remote(remote: PathLike) -> list[Manifest]:
    """What the remote says that it has: no signature is checked. Damage is logged."""
    damage: list[WarmpipeError] = []
    manifests = Catalog(opener(remote, LISTING_PATIENCE_SECONDS)()).manifests(None, damage)
    for problem in damage:
        _log.warning("%s", problem)
    return manifests


def _no_match(
    remote: Remote, manifests: Collection[Manifest], filters: list[str], this_machine: bool
) -> str:
    if not manifests:
        return f"{remote.name} holds no entries. Check the address, or push some."
    asked = [*map(quoted, filters), *["this machine"] * this_machine]
    models = {manifest.model for manifest in manifests}
    hints = (suggestion(name, models) for name in models_named(filters) if name not in models)
    advice = next(filter(None, hints), f"`cachectl list --remote {remote.name}` shows them.")
    return printable(
        f"none of the {len(manifests)} entries in {remote.name} matches "
        f"{shortened(' and '.join(asked), 300)}. {advice}"
    )


def _named(store: Store, prefixes: list[str]) -> list[Manifest]:
    layout, found = store.layout, []
    with layout.access("read"):
        paths = stored_manifests.all_paths(layout) if prefixes else []
        for entry_id, path in stored_manifests.locate_all(store.root, prefixes, paths).items():
            if not (manifest := stored_manifests.read(path)):
                raise stored_manifests.no_entry(store.root, entry_id)
            found.append(manifest)
    return found
