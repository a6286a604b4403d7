"""Removes entries, and then the blobs that no entry names."""

import math
import time
from collections import Counter
from collections.abc import Collection, Iterable
from contextlib import AbstractContextManager
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple, Self

import msgspec

from warmpipe.errors import CorruptArtifact, UsageError
from warmpipe.keys.entry import Entry
from warmpipe.keys.manifest import BlobRef, Claims, Manifest, NewerEntry
from warmpipe.store import files
from warmpipe.store.contents import blobs, manifests, pins_and_uses
from warmpipe.store.layout import DIGEST, Layout, id_of
from warmpipe.store.locks.lock import Lock
from warmpipe.store.units import parse_age, parse_size
from warmpipe.store.upkeep import sweep
from warmpipe.store.upkeep.filters import Predicate, fields_tested, parse_filters

Described = tuple[Entry, Manifest]


class PruneReport(msgspec.Struct, frozen=True, kw_only=True):
    """What was removed, or in a dry run what would be."""

    removed: list[Entry]
    leftovers: int
    """The number of other files, such as unused blobs, damaged manifests and old failures."""
    freed_bytes: int
    kept_bytes: int
    dry_run: bool


class Rules(NamedTuple):
    """What to prune. Of the unpinned entries that pass `among`, old ones go, then the excess."""

    among: Predicate = lambda entry: True
    older_than: float = math.inf
    max_size: int | None = None
    records_older_than: float = math.inf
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


class Plan(NamedTuple):
    victims: list[Described]
    kept: set[BlobRef]
    """The blobs of the entries that stay."""
    damaged: list[str]
    leftovers: list[str]


def upkeep_lock(layout: Layout, timeout: float | None) -> AbstractContextManager[None]:
    return Lock(layout, "upkeep").held("tidying the cache", timeout)


def prune(
    layout: Layout, rules: Rules, *, dry_run: bool = False, timeout: float | None = None
) -> PruneReport:
    with layout.access("read"):
        report = _report(layout, _plan(layout, rules), dry_run)
    # With nothing to do, create no lock file: the folder may not be a cache at all.
    if dry_run or not (report.removed or report.leftovers):
        return report
    with layout.access("write to"), upkeep_lock(layout, timeout):
        report = _carry_out(layout, _plan(layout, rules))
        sweep.clear_empty_folders(layout)
    return report


def prune_ids(
    layout: Layout, ids: Collection[str], paths: list[str], *, dry_run: bool, timeout: float | None
) -> PruneReport:
    """Removes the entries with these ids. It is quick, because it decodes no other manifest."""
    if dry_run:
        with layout.access("read"):
            return _report(layout, _plan_for_ids(layout, ids, paths), dry_run)
    with layout.access("write to"), upkeep_lock(layout, timeout):
        return _carry_out(layout, _plan_for_ids(layout, ids, paths))


def _plan_for_ids(layout: Layout, ids: Collection[str], paths: list[str]) -> Plan:
    pins = pins_and_uses.pinned(layout)
    plan = Plan([], set(), [], [])
    for path in paths:
        if id_of(path) not in ids or id_of(path) in pins:
            plan.kept.update(manifests.blobs_of(path))
            continue
        try:
            if manifest := manifests.read(path):
                plan.victims.append((pins_and_uses.describe(layout, manifest, False), manifest))
        except CorruptArtifact:
            plan.damaged.append(path)
    plan.victims.sort(key=_by_last_use)
    return plan


def _plan(layout: Layout, rules: Rules) -> Plan:
    pins = pins_and_uses.pinned(layout)
    live, newer, damaged = [], [], []
    for path in manifests.all_paths(layout):
        try:
            if manifest := manifests.read(path):
                live.append(manifest)
        except NewerEntry as entry:
            newer.append(entry.claims)
        except CorruptArtifact:
            is_old = sweep.is_older(files.status(path), rules.records_older_than)
            if id_of(path) not in pins and is_old:
                damaged.append(path)
    described = [(pins_and_uses.describe(layout, each, each.id in pins), each) for each in live]
    going = choose(rules, described)
    victims = sorted((pair for pair in described if pair[0].id in going), key=_by_last_use)
    kept = blob_refs(each for each in live if each.id not in going) | blob_refs(newer)
    leftovers = sweep.leftovers(layout, [*live, *newer], rules.records_older_than)
    return Plan(victims, kept, damaged, leftovers)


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
        users.subtract(refs := blob_refs([manifest]))
        size -= sum(ref.size for ref in refs if not users[ref])
    # Removing an entry whose blobs all stay would free nothing.
    return {each.id for each in evicted if not all(users[ref] for ref in blob_refs([each]))}


def _report(layout: Layout, plan: Plan, dry_run: bool) -> PruneReport:
    unused = _unused_blobs(layout, plan)
    of_victims = _digests(manifest for _, manifest in plan.victims)
    strays = [path for path in unused if path.stem not in of_victims]
    return PruneReport(
        removed=[entry for entry, _ in plan.victims],
        leftovers=len(strays) + len(plan.damaged) + len(plan.leftovers),
        freed_bytes=sum(unused.values()),
        kept_bytes=sum(ref.size for ref in plan.kept),
        dry_run=dry_run,
    )


def _unused_blobs(layout: Layout, plan: Plan) -> dict[Path, int]:
    """The sizes of the blobs to delete. A new, unused blob stays, as a writer may still need it."""
    needed = {ref.digest for ref in plan.kept}
    released = _digests(manifest for _, manifest in plan.victims)
    return {
        path: found.st_size
        for digest, path, found in blobs.stored(layout, but=needed)
        if digest not in needed
        and (digest in released or path.suffix or sweep.is_older(found, sweep.GRACE_SECONDS))
    }


def _carry_out(layout: Layout, plan: Plan) -> PruneReport:
    report = _report(layout, plan, dry_run=False)
    removed = [pair for pair in plan.victims if _remove_entry(layout, pair[1])]
    sweep.clear(plan.damaged + plan.leftovers)
    sweep.clear_emptied(layout.entries, plan.damaged)
    _collect_blobs(layout, plan._replace(victims=removed))
    return msgspec.structs.replace(report, removed=[entry for entry, _ in removed])


def _remove_entry(layout: Layout, manifest: Manifest) -> bool:
    path = layout.manifest(manifest.key)
    if pins_and_uses.is_pinned(layout, manifest.id) or not files.remove(path):
        return False
    if pins_and_uses.is_pinned(layout, manifest.id):  # It was pinned just now, despite the lock.
        layout.write(path, manifest.encode())
        return False
    signatures = [child.path for child in files.children(layout.signatures_of(manifest), DIGEST)]
    sweep.clear([str(layout.used / manifest.id), *signatures])
    sweep.clear_emptied(layout.signatures, signatures)
    sweep.clear_emptied(layout.entries, [path])
    return True


def _collect_blobs(layout: Layout, plan: Plan) -> None:
    """Deletes unused blobs. It renames them, looks for new entries, and only then deletes.

    A writer publishes its manifest and then checks its blobs. So either we see its manifest
    here, or it sees that the blob has lost its name and writes it again.
    """
    for path in _unused_blobs(layout, plan):
        if not path.suffix:
            files.move(path, path.with_suffix(blobs.DOOMED))
    stored = blobs.stored(layout, but={ref.digest for ref in plan.kept})
    doomed = {digest: path for digest, path, _ in stored if path.suffix}
    if not doomed:
        return
    naming = (
        path
        for path in manifests.all_paths(layout)
        if any(ref.digest in doomed for ref in manifests.blobs_of(path))
    )
    problems: list[CorruptArtifact] = []
    needed = {*_digests(manifests.read_each(naming, problems.append))}
    needed.update(_digests(NewerEntry.among(problems)))
    for digest, path in doomed.items():
        if digest in needed:
            files.move(path, layout.blob(digest))
        else:
            files.remove(path)
    sweep.clear_emptied(layout.blobs, doomed.values())


def blob_refs(entries: Iterable[Manifest | Claims]) -> set[BlobRef]:
    return {ref for manifest in entries for ref in manifest.blobs.values()}


def _digests(entries: Iterable[Manifest | Claims]) -> Collection[str]:
    return {ref.digest for ref in blob_refs(entries)}
