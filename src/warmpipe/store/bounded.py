"""The store of attached models, which a hung mount delays by a bounded time."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

from warmpipe.store.locks.lock import Lock
from warmpipe.store.store import Store
from warmpipe.store.watchdog import CacheHung, Watchdog

Method = TypeVar("Method", bound=Callable[..., Any])


def _raising(method: Method) -> Method:
    def bounded(store: "BoundedStore", *args: Any, **kwargs: Any) -> Any:
        return store.watchdog.run(lambda: method(store, *args, **kwargs))

    return cast(Method, bounded)


def _skipping(method: Method) -> Method:
    def bounded(store: "BoundedStore", *args: Any, **kwargs: Any) -> None:
        with suppress(CacheHung):
            _raising(method)(store, *args, **kwargs)

    return cast(Method, bounded)


def _stepping(method: Method, *ends_quietly_on: type[Exception]) -> Method:
    """For a generator. It stays lazy: a slot may hold many entries, and a hit reads one."""

    def bounded(store: "BoundedStore", *args: Any, **kwargs: Any) -> Iterator[Any]:
        items = method(store, *args, **kwargs)
        with suppress(*ends_quietly_on):
            while item := store.watchdog.run(lambda: next(items, None)):
                yield item

    return cast(Method, bounded)


class BoundedStore(Store):
    """A store whose operations raise `CacheHung`, or are skipped, while its folder is silent."""

    def __init__(self, root: Path, *, read_only: bool = False, max_size: int | None = None) -> None:
        super().__init__(root, read_only=read_only, max_size=max_size)
        self.watchdog = Watchdog(self.root)

    exists = _raising(Store.exists)
    at = _raising(Store.at)
    get = _raising(Store.get)
    nearest = _raising(Store.nearest)
    describe = _raising(Store.describe)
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

    scan = _stepping(Store.scan)
    failures = _stepping(Store.failures, CacheHung)

    def _new_lock(self, name: str) -> Lock:
        return Lock(self.layout, name, self.watchdog)
