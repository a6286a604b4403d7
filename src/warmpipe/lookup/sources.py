"""Offers the entries that are in memory or in the cache. `ReadThrough` offers a remote's.

A source gives its best entries first, and does not judge whether they fit.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial

from warmpipe.errors import CorruptArtifact, StoreError
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Found, Manifest, Offer
from warmpipe.store import Store
from warmpipe.store.contents.manifests import OnDamage


def offers_in_memory(entries: Iterable[Found], key: Key) -> dict[str, list[Offer]]:
    """The entries of the key's module by slot, each one once, and those of its revision first."""
    distinct = {entry.manifest.checksum: entry for entry in entries}.values()
    of_module = [entry for entry in distinct if entry.manifest.key.module == key.module]
    of_module.sort(key=lambda entry: entry.manifest.key.model.revision != key.model.revision)
    held: dict[str, list[Offer]] = {}
    for entry in of_module:
        offer = Offer(entry.manifest, partial(_as_it_is, entry))
        held.setdefault(entry.manifest.key.folder, []).append(offer)
    return held


def offers_in_store(
    store: Store, folder: str, revision: str, *, fresh: bool, on_damage: OnDamage
) -> Iterator[Offer]:
    """The entries of a slot. Of each graph, that of `revision` comes first."""
    tried: set[str] = set()
    for manifest in store.scan(folder, fresh=fresh, on_damage=on_damage):
        own_key = manifest.key.with_revision(revision)
        if own_key != manifest.key and own_key.id not in tried:
            tried.add(own_key.id)
            try:
                if own := store.at(own_key):
                    yield Offer(own, partial(_read, store, own))
            except CorruptArtifact as error:
                on_damage(error)
        if manifest.id not in tried:
            tried.add(manifest.id)
            yield Offer(manifest, partial(_read, store, manifest))


def offers_of_class(store: Store, key: Key) -> Iterator[Offer]:
    """The entries of the key's class. Taking one does not count as a use of it."""
    for manifest in store.scan(key.module.family, fresh=True):
        yield Offer(manifest, partial(_read_unnoted, store, manifest))


def _read_unnoted(store: Store, manifest: Manifest) -> Found:
    return Found(manifest, store.read(manifest))


def _as_it_is(entry: Found) -> Found:
    return entry


def _read(store: Store, manifest: Manifest) -> Found:
    try:
        blobs = store.read(manifest)
    except CorruptArtifact as error:
        message = str(error).replace(manifest.id[:8], store.original_id(manifest)[:8], 1)
        raise CorruptArtifact(message) from None
    with suppress(StoreError):
        store.touch(manifest)
    return Found(manifest, blobs)
