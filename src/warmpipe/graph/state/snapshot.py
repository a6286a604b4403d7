"""Notices, cheaply enough for every call, that anything a fingerprint read has changed."""

import ctypes
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any

import torch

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


class Snapshot:
    def __init__(self, watched: Watchlist) -> None:
        self._watched = watched
        self._empty = [container for container in watched.containers if not container]
        self._filled = [container for container in watched.containers if container]
        mappings = [container for container in self._filled if isinstance(container, Mapping)]
        self._views: list[Iterable[object]] = [*self._filled, *(m.values() for m in mappings)]
        contents = self._contents()
        self._addresses = _addresses(contents)
        self._measures = self._measure()
        # Kept alive, so that no new object can take an old address. Tensors must be free to go
        # when a model is offloaded; they are read afresh, and checked, on each call.
        tensors = {kind for kind in set(map(type, contents)) if issubclass(kind, torch.Tensor)}
        self._alive = [item for item in contents if type(item) not in tensors]

    def holds(self) -> bool:
        try:
            return (
                not any(self._empty)
                and _addresses(self._contents()) == self._addresses
                and self._measure() == self._measures
            )
        except (AttributeError, LookupError, RuntimeError, ValueError):
            return False  # Something was deleted, or another thread is changing it.

    def _contents(self) -> tuple[object, ...]:
        contents: list[object] = [*map(type, self._watched.objects)]
        contents += chain.from_iterable(self._views)
        contents += [read() for read in self._watched.readers]
        return tuple(contents)

    def _measure(self) -> list[object]:
        return [measure() for measure in self._watched.measures]
