"""The store that attached models use. Their calls wait for no prune, and for no hung mount."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from warmpipe.keys.manifest import Manifest
from warmpipe.store.store import Store
from warmpipe.store.watchdog import CacheHung, Watchdog
from warmpipe.system import forks

Method = TypeVar("Method", bound=Callable[..., Any])

_one_prune = forks.ChildSafeLock()


def _raising(method: Method) -> Method:
    def bounded(store: "BoundedStore", *args: Any, **kwargs: Any) -> Any:
        return store._watchdog.run(lambda: method(store, *args, **kwargs))

    return cast(Method, bounded)


def _skipping(method: Method) -> Method:
    def bounded(store: "BoundedStore", *args: Any, **kwargs: Any) -> Any:
        with suppress(CacheHung):
            return _raising(method)(store, *args, **kwargs)
        return None

    return cast(Method, bounded)


def _stepping(method: Method, *ends_quietly_on: type[Exception]) -> Method:
    """Bounds each step of a generator, so that a hit still reads only the entries it needs."""

    def bounded(store: "BoundedStore", *args: Any, **kwargs: Any) -> Iterator[Any]:
        items = method(store, *args, **kwargs)
        with suppress(*ends_quietly_on):
            while item := store._watchdog.run(lambda: next(items, None)):
                yield item

    return cast(Method, bounded)


class BoundedStore(Store):
    """A store whose operations raise `CacheHung`, or are skipped, while its folder hangs."""

    _watchdog: Watchdog

    def __init__(self, root: Path, *, read_only: bool = False, max_size: int | None = None) -> None:
        super().__init__(root, read_only=read_only, max_size=max_size)
        self._watchdog = Watchdog(self.root)

    def _keep_to_limit(self, newest: Manifest) -> None:
        def prune() -> None:
            for module in ("contents.usage", "upkeep.folder"):
                forks.imported(f"{__package__}.{module}")
            with _one_prune():
                Store._keep_to_limit(self, newest)

        self.pruning.start(prune)

    def original_id(self, manifest: Manifest) -> str:
        return _skipping(Store.original_id)(self, manifest) or manifest.id

    exists = _raising(Store.exists)
    existing = _raising(Store.existing)
    is_crowded = _raising(Store.is_crowded)
    at = _raising(Store.at)
    get = _raising(Store.get)
    nearest = _raising(Store.nearest)
    describe = _raising(Store.describe)
    pins = _raising(Store.pins)
    read = _raising(Store.read)
    read_blob = _raising(Store.read_blob)
    touch = _raising(Store.touch)
    publish = _raising(Store.publish)
    publish_signed = _raising(Store.publish_signed)
    signatures = _raising(Store.signatures)
    add_signature = _raising(Store.add_signature)

    check_access = _skipping(Store.check_access)  # Each operation checks again.
    set_aside = _skipping(Store.set_aside)
    remember = _skipping(Store.remember)
    forget = _skipping(Store.forget)
    create = _skipping(Store.create)
    was_compared = _skipping(Store.was_compared)
    note_compared = _skipping(Store.note_compared)

    scan = _stepping(Store.scan)
    failures = _stepping(Store.failures, CacheHung)
