"""Notices, cheaply enough for every call, that anything a fingerprint read has changed."""

import ctypes
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from operator import call
from typing import Any

import torch

from warmpipe.graph import internals

_POINTER = ctypes.sizeof(ctypes.c_void_p)


def _addresses(objects: tuple[object, ...]) -> bytes:
    """The ids of a tuple's items, read in one piece.

    `==` is no substitute: it takes 1 for 1.0, and compares tensors by value. `map(id, ...)` costs
    milliseconds on a large UNet.
    """
    return ctypes.string_at(id(objects) + tuple.__basicsize__, len(objects) * _POINTER)


class Watchlist:
    """The mutable things that a description was read from."""

    def __init__(self) -> None:
        self.objects: list[object] = []
        """Their classes are watched."""
        self.containers: list[Any] = []
        self.readers: list[Callable[[], object]] = []
        """Each must go on returning the same object."""
        self.measures: list[Callable[[], object]] = []
        """Each must go on returning an equal value."""


class _Contents:
    """Which objects a function returns."""

    def __init__(self, read: Callable[[], Iterable[object]]) -> None:
        self._read = read
        contents = tuple(read())
        self._addresses = _addresses(contents)
        # Kept alive, so that no new object can take an old address. Tensors must be free to go
        # when a model is offloaded; they are read afresh, and checked, on each call.
        tensors = {kind for kind in set(map(type, contents)) if issubclass(kind, torch.Tensor)}
        self._alive = [item for item in contents if type(item) not in tensors]

    def are_same(self) -> bool:
        return _addresses(tuple(self._read())) == self._addresses


def _views(containers: list[Any]) -> list[Iterable[object]]:
    return [*containers, *(each.values() for each in containers if isinstance(each, Mapping))]


class Snapshot:
    def __init__(self, watched: Watchlist) -> None:
        self._measures = watched.measures
        self._measured = self._measure()
        self._empty = [container for container in watched.containers if not container]
        filled = [container for container in watched.containers if container]
        # Nearly everything is in plain dicts, which need reading only after a write.
        self._dicts = [container for container in filled if type(container) is dict]
        self._versions = internals.dict_versions(self._dicts)
        items = _views(self._dicts)
        others = _views([container for container in filled if type(container) is not dict])
        self._in_dicts = _Contents(lambda: chain.from_iterable(items))
        self._elsewhere = _Contents(
            lambda: chain(map(type, watched.objects), *others, map(call, watched.readers))
        )

    def holds(self) -> bool:
        try:
            return (
                not any(self._empty)
                and self._dicts_hold()
                and self._elsewhere.are_same()
                and self._measure() == self._measured
            )
        except (AttributeError, LookupError, RuntimeError, ValueError):
            return False  # Something was deleted, or another thread is changing it.

    def _dicts_hold(self) -> bool:
        versions = internals.dict_versions(self._dicts)
        if versions is None or versions != self._versions:
            if not self._in_dicts.are_same():
                return False
            self._versions = versions
        return True

    def _measure(self) -> list[object]:
        return [measure() for measure in self._measures]
