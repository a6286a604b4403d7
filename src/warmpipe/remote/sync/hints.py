"""Brings a remote's index, shortlists and README up to date, after a push or a removal."""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable

from warmpipe.errors import RemoteError
from warmpipe.keys.manifest import Manifest
from warmpipe.remote import threads
from warmpipe.remote.contract import Remote
from warmpipe.remote.reading import shortlists
from warmpipe.remote.reading.catalog import Catalog, Own
from warmpipe.remote.reading.shortlists import Offer
from warmpipe.remote.retries import until_settled
from warmpipe.remote.sync import card

_log = logging.getLogger("warmpipe")


def renew(
    remote: Remote,
    connect: Callable[[], Remote],
    *,
    added: Iterable[Offer] = (),
    removed: Collection[Manifest] = (),
    own: Own | None = None,
) -> Remote:
    """Returns the remote as this leaves it. A failure is only logged, as nodes can do without.

    With `own`, which gives the manifests that we hold, it also renews the index and the README.
    """
    gone = {manifest.checksum for manifest in removed}
    new: dict[str, list[Offer]] = defaultdict(list)
    new.update((path, []) for manifest in removed for path in shortlists.naming(manifest))
    for offer in added:
        for path in shortlists.naming(offer.manifest):
            new[path].append(offer)

    def attempt(remote: Remote) -> Remote:
        changes: dict[str, bytes | None] = {}
        if own:
            catalog = Catalog(remote, own)
            changes |= catalog.new_index()
            changes |= card.renewed(remote, catalog) if remote.commit else {}
        lists = threads.concurrently(lambda path: shortlists.read(remote, path), new)
        for path, old in zip(new, lists, strict=True):
            offers = _merged([o for o in old if o.manifest.checksum not in gone], new[path])
            if (data := shortlists.encode(offers)) != shortlists.encode(old):
                changes[path] = data if offers else None
        remote.change(changes)
        return remote

    try:
        return until_settled(connect, attempt, first=remote) if remote.has_hints else remote
    except RemoteError as error:
        _log.info("the hints in %s were not renewed: %s", remote.name, error)
        return remote


def _merged(old: list[Offer], new: list[Offer]) -> list[Offer]:
    """The offers of both. An entry that is in both keeps the signatures that others gave it."""
    offers = {offer.manifest.id: offer for offer in old}
    for offer in new:
        before = offers.get(offer.manifest.id)
        others = before.signatures if before and before.manifest == offer.manifest else []
        offers[offer.manifest.id] = offer._replace(signatures=sorted({*offer.signatures, *others}))
    return [*offers.values()]
