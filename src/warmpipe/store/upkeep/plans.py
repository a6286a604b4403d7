"""Decides which entries a prune or `rm` removes. It changes nothing."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta
from typing import NamedTuple, Self

import msgspec

from warmpipe.errors import UsageError
from warmpipe.keys.entry import Entry
from warmpipe.keys.manifest import BlobRef, Claims, Manifest, NewerEntry
from warmpipe.store.tree import id_of
from warmpipe.store.units import parse_age, parse_size
from warmpipe.store.upkeep.filters import Predicate, fields_tested, parse_filters
from warmpipe.store.upkeep.inventory import Described, Inventory


class PruneReport(msgspec.Struct, frozen=True, kw_only=True):
    """What was removed, or in a dry run what would be."""

    removed: list[Entry]
    leftovers: int
    """The number of other files, such as unused blobs, damaged manifests and old failures."""
    freed_bytes: int
    kept_bytes: int
    dry_run: bool
    header_bytes: int = 0
    """The part of `freed_bytes` that is this machine's precompiled headers, outside the cache."""


class Rules(NamedTuple):
    """What to prune. Of the unpinned entries that pass `among`, old ones go, then the excess."""

    among: Predicate = lambda entry: True
    older_than: float = math.inf
    max_size: int | None = None
    leftovers_older_than: float = math.inf
    """The age limit for failures and damaged files, to which `among` does not apply."""
    judges_use: bool = False
    """Whether the rules depend on when an entry was last used."""

    @classmethod
    def parse(
        cls,
        max_size: int | str | None,
        older_than: float | str | timedelta | None,
        filters: Iterable[str],
        everything: bool,
    ) -> Self:
        texts = [filters] if isinstance(filters, str) else list(filters)
        has_limit = max_size is not None or older_than is not None
        if everything and (texts or has_limit):
            raise UsageError("pruning all entries can't be combined with a size, age or filter.")
        age = math.inf if older_than is None else parse_age(older_than)
        if everything or (texts and not has_limit):
            age = 0
        size = None if max_size is None else parse_size(max_size)
        judges_use = older_than is not None or "last_used" in fields_tested(texts)
        return cls(parse_filters(texts), age, size, math.inf if texts else age, judges_use)

    def sparing(self, ids: Collection[str]) -> Self:
        return self._replace(among=lambda entry: entry.id not in ids and self.among(entry))


class Plan(NamedTuple):
    victims: list[Described]
    damaged: list[str]
    """The paths of manifests that go, and that can't be read."""
    kept: set[BlobRef]
    """The blobs of the entries that stay."""
    leftovers_older_than: float | None = None
    """As in `Rules`. With `None`, a folder is not searched for leftovers."""


def plan_prune(rules: Rules, inventory: Inventory) -> Plan:
    going = choose(rules, inventory.described)
    victims = [pair for pair in inventory.described if pair[0].id in going]
    damaged = []
    for path, reading in inventory.readings.items():
        if isinstance(reading, OSError):  # It may need any blob.
            raise reading
        if isinstance(reading, Manifest | NewerEntry) or id_of(path) in inventory.pins:
            continue
        if inventory.is_discarded(path, rules.leftovers_older_than):
            damaged.append(path)
    kept = blob_refs(each for each in inventory.owners().values() if each.id not in going)
    return Plan(sorted(victims, key=_by_last_use), damaged, kept, rules.leftovers_older_than)


def plan_for_ids(ids: Collection[str], inventory: Inventory) -> Plan:
    """The plan that removes these entries. It is quick, because it decodes no other manifest."""
    plan, going = Plan([], [], set()), []
    for path in inventory.paths:
        if id_of(path) in ids:
            going.append(path)
        else:
            plan.kept.update(inventory.blobs_of(path))
    for path, reading in inventory.read(going).items():
        if isinstance(reading, OSError):
            raise reading
        if isinstance(reading, Manifest):
            plan.victims.append(inventory.describe(reading))
        else:
            plan.damaged.append(path)
    plan.victims.sort(key=_by_last_use)
    return plan


def blob_refs(entries: Iterable[Manifest | Claims]) -> set[BlobRef]:
    return {ref for manifest in entries for ref in manifest.blobs.values()}


def choose(rules: Rules, described: list[Described]) -> set[str]:
    """The ids of the entries that are to go."""
    candidates = [pair for pair in described if not pair[0].pinned and rules.among(pair[0])]
    candidates.sort(key=_by_last_use)
    now = time.time()
    going = {
        entry.id
        for entry, _ in candidates
        if max(0.0, now - entry.last_used.timestamp()) >= rules.older_than
    }
    if rules.max_size is not None:
        rest = [each for _, each in described if each.id not in going]
        oldest_first = [each for _, each in candidates if each.id not in going]
        going |= _evict(rest, oldest_first, rules.max_size)
    return going


def _by_last_use(pair: Described) -> tuple[datetime, str]:
    return pair[0].last_used, pair[0].id


def _evict(live: list[Manifest], oldest_first: list[Manifest], max_size: int) -> set[str]:
    users = Counter(ref for each in live for ref in blob_refs([each]))
    size = sum(ref.size for ref in users)
    evicted = []
    for manifest in oldest_first:
        if size <= max_size:
            break
        evicted.append(manifest)
        refs = blob_refs([manifest])
        users.subtract(refs)
        size -= sum(ref.size for ref in refs if not users[ref])
    # Removing an entry whose blobs all stay would free nothing.
    return {each.id for each in evicted if not all(users[ref] for ref in blob_refs([each]))}
