"""Notices, cheaply enough for every call, that anything a fingerprint read has changed."""

from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import call
from typing import Any

import torch

from warmpipe.graph import internals
from warmpipe.graph.state import headers


class Watchlist:
    """The mutable things that a description was read from."""

    def __init__(self) -> None:
        self.objects: list[object] = []
        """Their classes are watched."""
        self.owners: list[object] = []
        """Each must keep its `__dict__`."""
        self.containers: list[Any] = []
        self.readers: list[Callable[[], object]] = []
        """Each must go on returning the same object."""
        self.measures: list[Callable[[], object]] = []
        """Each must go on returning an equal value."""


class _Contents:
    """Which objects some containers hold, and some functions return."""

    def __init__(self, containers: list[Any], readers: Sequence[Callable[[], object]] = ()) -> None:
        self._containers = containers
        self._views = containers + [box.values() for box in containers if isinstance(box, Mapping)]
        self._readers = readers
        # An item could move from one container to the next, and leave their chain as it was.
        self._sizes = [*map(len, containers)]
        contents = self._read()
        self._addresses = headers.addresses(contents)
        # Kept alive, so that no new object can take an old address. Tensors must be free to go
        # when a model is offloaded; they are read afresh, and checked, on each call.
        tensors = {kind for kind in set(map(type, contents)) if issubclass(kind, torch.Tensor)}
        self._alive = [item for item in contents if type(item) not in tensors]

    def are_same(self) -> bool:
        sizes = [*map(len, self._containers)]
        return sizes == self._sizes and headers.addresses(self._read()) == self._addresses

    def _read(self) -> tuple[object, ...]:
        return tuple(chain(*self._views, map(call, self._readers)))


def _versions(dicts: list[dict[Any, Any]]) -> headers.Reading:
    """Changes at every write to the dicts. Where nothing counts writes, it always does."""
    if reading := headers.versions(dicts):
        return reading
    version = internals.dict_version
    if version and headers.counts_writes(version):
        return lambda: [*map(version, dicts)]
    return object


class Snapshot:
    def __init__(self, watched: Watchlist) -> None:
        self._classes = {*map(type, watched.objects)}  # Kept alive, like all that has an address.
        self._measures = [
            headers.classes(watched.objects),
            headers.attribute_dicts(watched.owners),
            headers.emptiness([container for container in watched.containers if not container]),
            *watched.measures,
        ]
        self._measured = self._measure()
        filled = [container for container in watched.containers if container]
        # Nearly everything is in plain dicts, which need reading only after a write.
        dicts = [container for container in filled if type(container) is dict]
        self._read_versions = _versions(dicts)
        self._versions = self._read_versions()
        self._in_dicts = _Contents(dicts)
        others = [container for container in filled if type(container) is not dict]
        self._elsewhere = _Contents(others, watched.readers)

    def holds(self) -> bool:
        try:
            return (
                self._measure() == self._measured
                and self._dicts_hold()
                and self._elsewhere.are_same()
            )
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return False  # Something was deleted, or another thread is changing it.

    def _dicts_hold(self) -> bool:
        versions = self._read_versions()
        if versions != self._versions:
            if not self._in_dicts.are_same():
                return False
            self._versions = versions
        return True

    def _measure(self) -> list[object]:
        return [measure() for measure in self._measures]
