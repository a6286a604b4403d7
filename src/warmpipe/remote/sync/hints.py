"""Keeps a remote's shortlists, index and README up to date."""

import logging
import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial

from warmpipe.errors import RemoteError
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import threads
from warmpipe.remote.contract import Changes, Remote
from warmpipe.remote.reading import shortlists
from warmpipe.remote.reading.catalog import Catalog, Own
from warmpipe.remote.reading.shortlists import Row
from warmpipe.remote.retries import until_settled
from warmpipe.remote.sync import readme

_log = logging.getLogger("warmpipe")


def withdraw(remote: Remote, removed: Collection[Manifest]) -> None:
    """Takes entries off their shortlists, or raises. Call it under the removal's claim."""
    if not remote.kind.has_hints:
        return
    gone = {manifest.id for manifest in removed}
    paths = {path for manifest in removed for path in shortlists.naming(manifest)}

    def without(_: str, rows: list[Row]) -> list[Row]:
        return [row for row in rows if row.manifest.id not in gone]

    remote.change(_edited(remote, sorted(paths), without))


def renew(
    remote: Remote,
    connect: Callable[[], Remote],
    *,
    added: Iterable[Row] = (),
    own: Own | None = None,
) -> Remote:
    """Adds rows to the shortlists, and returns the remote as this leaves it.

    With `own`, which gives the manifests that we hold, it also renews the index and the README.
    A failure is only logged, as nodes can do without.
    """
    if not remote.kind.has_hints:
        return remote
    new = defaultdict(list)
    for row in added:
        for path in shortlists.naming(row.manifest):
            new[path].append(row)
    # Only a repo is opened again. Any other remote stays under the caller's claim.
    reopen = connect if remote.kind.has_commits else lambda: remote
    # Commits are scarce, so all is tried in one. If that fails, the shortlists go alone.
    for also in (own, None) if own and new else (own,):
        try:
            return until_settled(reopen, partial(_renew, new, also), first=remote)
        except RemoteError as error:
            _log.info("the hints in %s were not renewed: %s", remote.name, error)
    return remote


def _renew(new: Mapping[str, list[Row]], own: Own | None, remote: Remote) -> Remote:
    def with_new(path: str, rows: list[Row]) -> list[Row]:
        return _merged(rows, new[path])

    overview = _overview(remote, own) if own else {}
    changes = _edited(remote, [*new], with_new)
    if changes and not remote.kind.has_commits:
        # Pushes may overlap, and each would write the shortlists without the others' rows.
        with remote.claimed(os.urandom(8).hex(), among="hints") as alone:
            alone.change(_edited(remote, [*changes], with_new))
        changes = {}
    remote.change({**changes, **overview})
    return remote


def _overview(remote: Remote, own: Own) -> Changes:
    """The index and the README, if they are out of date."""
    catalog = Catalog(remote, own)
    new_readme = readme.renewed(remote, catalog) if remote.commit else {}
    return catalog.new_index() | new_readme


def _edited(
    remote: Remote, paths: list[str], edit: Callable[[str, list[Row]], list[Row]]
) -> Changes:
    """The shortlists that `edit` changes. One that it empties is to be deleted."""
    changes = {}
    lists = threads.concurrently(partial(shortlists.read, remote), paths)
    for path, before in zip(paths, lists, strict=True):
        after = edit(path, before)
        data = shortlists.encode(after)
        if data != shortlists.encode(before):
            changes[path] = data if after else None
    return changes


def _merged(old: list[Row], new: list[Row]) -> list[Row]:
    """The rows of both. An entry that is in both keeps the signatures that others gave it."""
    rows = {row.manifest.id: row for row in old}
    for row in new:
        before = rows.get(row.manifest.id)
        others = before.signatures if before and before.manifest == row.manifest else []
        rows[row.manifest.id] = row._replace(signatures=sorted({*row.signatures, *others}))
    return [*rows.values()]
