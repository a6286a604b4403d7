"""Finds libraries that were compiled for other keys, and that may spare a build its compile."""

import logging
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from warmpipe.errors import WarmpipeError
from warmpipe.keys.key import Key, Request
from warmpipe.keys.manifest import Found, Manifest, Offer, program_hint
from warmpipe.keys.matching import differences
from warmpipe.lookup.caches import Caches
from warmpipe.lookup.sources import offers_of_class

logger = logging.getLogger("warmpipe")


class Libraries(NamedTuple):
    """The entries of a request's class that may have its program, in the cache and the remotes.

    They only save time, so a source that fails is passed over.
    """

    caches: Caches
    key: Key

    def exist(self) -> bool:
        """Whether a trace is worth its time on a machine that can't compile."""
        return any(self._offers())

    def of(self, program: str) -> Iterator[Found]:
        """The entries whose label names the program. Their packages say whether that is true."""
        hint, taken = program_hint(program), set()
        for manifest, take in self._offers():
            package = manifest.blobs["package"]
            if manifest.program_hint != hint or package in taken:
                continue
            try:
                found = take()
            except WarmpipeError as error:
                logger.info("can't reuse the library of %s: %s", manifest.id[:8], error)
                continue
            if found:
                taken.add(package)
                yield found

    def _offers(self) -> Iterator[Offer]:
        key = self.key
        sources: list[Callable[[Key], Iterable[Offer]]] = [
            partial(offers_of_class, self.caches.store),
            *(remote.offers_of_class for remote in self.caches.remotes),
        ]
        for source in sources:
            try:
                yield from (each for each in source(key) if may_be_reused(each.manifest, key))
            except WarmpipeError as error:
                logger.info("can't look for a library to reuse: %s", error)


def may_be_reused(manifest: Manifest, wanted: Key) -> bool:
    """Whether the entry names its program, and takes the same tensors on the same machine."""
    cached = manifest.key
    if (cached.recipe, cached.module.dtype) != (wanted.recipe, wanted.module.dtype):
        return False
    call = replace(wanted.call, tensors=cached.call.tensors, switches=cached.call.switches)
    as_built = replace(wanted, call=call, machine=cached.machine)
    return manifest.program_hint is not None and not differences(as_built, Request(wanted))
