"""Push, pull and list. A bad entry is left out, and raised once the others are through."""

import logging
from collections.abc import Iterable

from warmpipe.errors import WarmpipeError
from warmpipe.keys.entry import Entry
from warmpipe.keys.key import MachineKey
from warmpipe.keys.manifest import Manifest
from warmpipe.keys.matching import machine_differences
from warmpipe.remote import download, signing_keys
from warmpipe.remote.addresses import Paths, parse_address, timeout_seconds
from warmpipe.remote.backends.contract import Remote
from warmpipe.remote.backends.schemes import connector
from warmpipe.remote.pulling import Pull
from warmpipe.remote.pushing import Push
from warmpipe.remote.report import Progress, SyncReport, SyncTally
from warmpipe.remote.signing import Trust
from warmpipe.store import Store, marks
from warmpipe.store import manifests as stored_manifests
from warmpipe.store.filters import parse_filters
from warmpipe.system.settings import PathLike

__all__ = ["Progress", "SyncReport", "list_remote", "pull", "push"]

_log = logging.getLogger("warmpipe")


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
    """Sends the entries named, or all, that pass the filters. `public` is for a new Hub repo."""
    connect = connector(parse_address(remote), timeout_seconds(), push=True, public=public)
    passes = parse_filters(filters)
    key = None if sign_key is None else signing_keys.read_private(sign_key)
    damage: list[WarmpipeError] = []
    named = _named(store, [ids] if isinstance(ids, str) else list(ids))
    found = {each.id: each for each in named or store.scan("", on_damage=damage.append)}
    with store.layout.access("read"):
        pins = marks.pinned(store.layout)
        chosen = [
            each
            for each in found.values()
            if passes(marks.describe(store.layout, each, each.id in pins))
        ]
    tally = SyncTally(len(chosen), progress)
    target = Push(store, chosen, key, tally).run(connect, dry_run=dry_run)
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
    passes = parse_filters(filters)
    is_model = parse_filters([] if model is None else [f"model={model}"])
    trust = Trust(trust_keys, trust_unsigned)
    store.check_access()

    def wanted(manifest: Manifest) -> bool:
        entry = Entry.from_manifest(manifest)
        runs = machine is None or any(
            not list(machine_differences(manifest.key.machine, here)) for here in machine
        )
        return runs and is_model(entry) and passes(entry)

    source, manifests, damage = _read_manifests(remote)
    chosen = list(filter(wanted, manifests))
    tally = SyncTally(len(chosen), progress)
    Pull(store, source, trust, tally, dry_run=dry_run).run(chosen)
    return tally.report(source, damage, dry_run=dry_run)


def list_remote(remote: PathLike) -> list[Manifest]:
    """What the remote says that it has: no signature is checked. Damage is logged."""
    _, manifests, damage = _read_manifests(remote)
    for problem in damage:
        _log.warning("%s", problem)
    return manifests


def _named(store: Store, prefixes: list[str]) -> list[Manifest]:
    layout, found = store.layout, []
    with layout.access("read"):
        paths = stored_manifests.all_paths(layout) if prefixes else []
        for entry_id, path in stored_manifests.locate_all(layout, prefixes, paths).items():
            if not (manifest := stored_manifests.read(path)):
                raise stored_manifests.no_entry(layout, entry_id)
            found.append(manifest)
    return found


def _read_manifests(remote: PathLike) -> tuple[Remote, list[Manifest], list[WarmpipeError]]:
    source = connector(parse_address(remote), timeout_seconds())()
    damage: list[WarmpipeError] = []
    manifests = list(download.manifests(source, download.manifest_paths(source), damage))
    return source, manifests, damage
