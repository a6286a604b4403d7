"""Lists, removes and prunes the entries of any back end."""

import logging
import shlex
from collections.abc import Callable, Collection, Iterable
from functools import cache

from warmpipe.errors import CacheMiss, UsageError
from warmpipe.keys.explain import suggestion
from warmpipe.keys.manifest import Manifest
from warmpipe.store.contents import manifests
from warmpipe.store.tree import id_of
from warmpipe.store.upkeep.backend import Backend
from warmpipe.store.upkeep.inventory import Described, Inventory
from warmpipe.store.upkeep.plans import Plan, PruneReport, Rules, choose, plan_for_ids, plan_prune

logger = logging.getLogger("warmpipe")


def entries(backend: Backend) -> list[Described]:
    """Lists all entries. A manifest that is damaged or unreadable is logged and left out."""

    def described(inventory: Inventory) -> list[Described]:
        for path, reading in inventory.readings.items():
            if not isinstance(reading, Manifest):
                logger.warning("%s", inventory.warning(path, reading))
        return inventory.described

    return backend.inspect(described)


def prune(backend: Backend, rules: Rules, own_pins: set[str], *, dry_run: bool) -> PruneReport:
    """Removes what the rules choose. `own_pins` are this cache's, which a remote heeds too."""
    warn_once = cache(lambda message: logger.warning("%s", message))
    if backend.uses_known == "none":
        _check_without_uses(backend.name, rules)

    def plan(inventory: Inventory) -> Plan:
        inventory.pins |= own_pins
        if not (rules.judges_use and backend.uses_known == "some"):
            return plan_prune(rules, inventory)
        return plan_prune(_sparing_unnoted(backend.name, rules, inventory, warn_once), inventory)

    return backend.remove(plan, dry_run=dry_run)


def remove(
    backend: Backend, names: Collection[str], own_pins: set[str], *, dry_run: bool
) -> PruneReport:
    """Removes all the named entries, or none if one is unknown or pinned."""
    ids: set[str] = set()

    def plan(inventory: Inventory) -> Plan:
        if not ids:  # Resolve the names once: a later attempt may find the entries gone.
            ids.update(_named(backend.name, names, inventory))
        remote = f"--remote {shlex.quote(backend.name)} " if backend.is_remote else ""
        _refuse_pinned(ids & inventory.pins, remote)
        _refuse_pinned(ids & own_pins, "")
        return plan_for_ids(ids, inventory)

    return backend.remove(plan, dry_run=dry_run)


def _check_without_uses(place: str, rules: Rules) -> None:
    if rules.judges_use:
        raise UsageError(
            f"{place} is a repo, which notes no use, so a graph that nodes pull every "
            "day would look unused. Pin what you serve, and prune with a filter such as "
            "'torch_version<2.13' or 'created>90d'."
        )
    if rules.max_size is not None:
        logger.warning("%s notes no use, so the oldest builds go first. Pin what you serve.", place)


def _sparing_unnoted(
    place: str, rules: Rules, inventory: Inventory, warn: Callable[[str], None]
) -> Rules:
    """No note of use is no proof of disuse, since a node may lack the right to write one."""
    unknown = {each.id for _, each in inventory.described if not inventory.has_note_of_use(each)}
    if spared := unknown & choose(rules, inventory.described):
        warn(
            f"{place} has no note of use for {len(spared)} of the old entries, so they "
            "stay. To remove them, prune with a filter such as 'created>90d'."
        )
    return rules.sparing(unknown)


def _named(place: str, names: Iterable[str], inventory: Inventory) -> set[str]:
    """The ids that `names` stand for. Each is a prefix of an id, or else the name of a model."""
    ids = sorted(map(id_of, inventory.paths))
    prefixes, models = [], []
    for name in names:
        if manifests.starting_with(name, ids):
            prefixes.append(name)
        else:
            models.append(name)
    found = {*manifests.locate(place, prefixes, inventory.paths)}
    for name in models:
        found |= _of_model(place, name, inventory)
    return found


def _of_model(place: str, name: str, inventory: Inventory) -> set[str]:
    labels = {entry.id: entry.model for entry, _ in inventory.described}
    ids = {each for each, model in labels.items() if model.lower() == name.strip().lower()}
    if not ids:
        advice = suggestion(name, {*labels.values()}) or "`cachectl list` shows both."
        raise CacheMiss(f"there is no entry {name[:80]!r} in {place}, and no such model. {advice}")
    return ids


def _refuse_pinned(ids: Collection[str], options: str) -> None:
    if ids:
        pinned = " ".join(sorted(entry_id[:8] for entry_id in ids))
        raise UsageError(
            f"a pinned entry can't be removed. Run `cachectl unpin {options}{pinned}` first."
        )
