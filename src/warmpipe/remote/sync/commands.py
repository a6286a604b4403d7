"""The `push` and `pull` commands. A bad entry's error is raised after the others are copied."""

import logging
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from functools import partial

from warmpipe.errors import CorruptArtifact, WarmpipeError
from warmpipe.keys.entry import Entry
from warmpipe.keys.explain import printable, quoted, shortened, suggestion
from warmpipe.keys.key import MachineKey
from warmpipe.keys.manifest import Blobs, Manifest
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
from warmpipe.store.contents import manifests
from warmpipe.store.upkeep.filters import models_named, parse_filters
from warmpipe.store.upkeep.folder import FolderInventory
from warmpipe.system.settings import PathLike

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
    """Returns a function that opens the remote. Rate limits are waited out, up to `patience`."""
    address, timeout = parse_address(remote), timeout_seconds()
    return connector(address, Access(timeout, max(patience, 2 * timeout), push, public))


def push(
    store: Store,
    remote: PathLike,
    ids: Iterable[str] = (),
    *,
    filters: Iterable[str] = (),
    sign_key: PathLike | None = None,
    trust_keys: Paths = None,
    trust_unsigned: bool | None = None,
    public: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> SyncReport:
    """Sends the entries with these ids, or all, if they pass the filters.

    The trust is that of the nodes. An entry in the remote that they would refuse gives way.
    """
    connect = opener(remote, push=True, public=public)
    passes = parse_filters(filters)
    trust = Trust(trust_keys, trust_unsigned, signing_keys.read_own(sign_key))
    damage: list[WarmpipeError] = []
    prefixes = [ids] if isinstance(ids, str) else list(ids)
    with store.tree.access("read"):
        inventory = FolderInventory(store.tree)
        paths = inventory.paths
        if prefixes:
            paths = [*manifests.locate(store.root, prefixes, paths).values()]
        chosen = []
        for reading in inventory.read(paths).values():
            if isinstance(reading, OSError):
                raise reading
            if isinstance(reading, CorruptArtifact):
                damage.append(reading)
            elif passes(inventory.describe(reading)[0]):
                chosen.append(reading)
    tally = SyncTally(len(chosen), progress)
    read = partial(_read_unless_removed, store)
    sending = Push(chosen, read, store.signatures, trust, tally, inventory.pins)
    return tally.report(sending.run(connect, dry_run=dry_run), damage, dry_run=dry_run)


def _read_unless_removed(store: Store, manifest: Manifest) -> Blobs | None:
    try:
        return store.read(manifest)
    except CorruptArtifact:
        if store.at(manifest.key, fresh=True) == manifest:
            raise
    _log.warning("entry %s was removed during the push", manifest.id[:8])
    return None


def pull(
    store: Store,
    remote: PathLike,
    *,
    filters: Iterable[str] = (),
    model: str | None = None,
    machine: list[MachineKey] | None = None,
    trust_keys: Paths = None,
    trust_unsigned: bool | None = None,
    replace: bool = False,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> SyncReport:
    """Takes the entries that pass the filters, and that can run on one of `machine` if given.

    With `replace`, they take the place of other builds that the cache has for their keys.
    """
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
            return manifests.read(store.root / path)
        return None

    source = opener(remote)()
    damage: list[WarmpipeError] = []
    offered = Catalog(source, own).manifests(None, damage)
    chosen = list(filter(wanted, offered))
    if not chosen and not damage:
        _log.warning("%s", _no_match(source, offered, texts, machine is not None))
    tally = SyncTally(len(chosen), progress)
    with uses.noting(source, [] if dry_run else [each.id for each in chosen], timeout_seconds()):
        Pull(store, source, trust, tally, replace=replace, dry_run=dry_run).run(chosen, wanted)
    return tally.report(source, damage, dry_run=dry_run)


def _no_match(
    remote: Remote, offered: Collection[Manifest], filters: list[str], this_machine: bool
) -> str:
    if not offered:
        return f"{remote.name} holds no entries. Check the address, or push some."
    asked = [*map(quoted, filters), *["this machine"] * this_machine]
    models = {manifest.model for manifest in offered}
    hints = (suggestion(name, models) for name in models_named(filters) if name not in models)
    advice = next(filter(None, hints), f"`cachectl list --remote {remote.name}` shows them.")
    return printable(
        f"none of the {len(offered)} entries in {remote.name} matches "
        f"{shortened(' and '.join(asked), 300)}. {advice}"
    )
