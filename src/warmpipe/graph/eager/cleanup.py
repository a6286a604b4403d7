"""Removes a trace's stand-ins, its fake tensors and symbolic numbers, from shared state.

The trace runs on a copy of the module, but can still reach globals, classes and memoized functions.
A stand-in that stayed there would break the next eager call.
"""

import collections
import contextlib
import gc
import itertools
import types
from collections.abc import Iterator
from typing import Any

import torch

from warmpipe.graph.eager.numbers import RuntimeNumber
from warmpipe.graph.eager.writes import overwrite
from warmpipe.graph.fingerprint.patches import MEMOIZED
from warmpipe.graph.fingerprint.snapshot import Watchlist

_MAX_ITEMS = 10_000
_ABSENT = object()
_SYMBOLIC = (RuntimeNumber, torch.SymInt, torch.SymFloat, torch.SymBool)
_NO_DATA = (type, types.ModuleType, types.FunctionType, torch.Tensor)


class SharedState:
    """A snapshot of the globals, classes and memoized functions that a call's code can reach."""

    def __init__(self, *watchlists: Watchlist) -> None:
        scopes = [scope for watched in watchlists for scope in watched.scopes.values()]
        self._memoized = [(f, f.cache_info().misses) for f in scopes if isinstance(f, MEMOIZED)]
        self._assignable = {
            (id(namespace), name)
            for watched in watchlists
            for namespace, names in watched.variables
            for name in names
        }
        found = {id(c): (label, c) for scope in scopes for label, c in _containers_in(scope)}
        self._saved = [(label, container, _items(container)) for label, container in found.values()]

    def containers(self) -> list[Any]:
        return [container for _, container, _ in self._saved]

    def clean(self, *, with_variables: bool) -> str | None:
        """Undoes each write of a stand-in, and returns the name of the first. Real values stay.

        With `with_variables`, it also undoes any assignment to a global of the user's own modules.
        """
        if not with_variables:
            self._assignable.clear()
        for function, misses in self._memoized:
            if function.cache_info().misses != misses and holds_stand_in(function):
                function.cache_clear()
        changed = [name for saved in self._saved for name in self._clean(*saved)]
        return next(iter(changed), None)

    def _clean(self, label: str, container: Any, saved: dict[Any, Any]) -> Iterator[str]:
        for key, value in _items(container).items():
            if saved.get(key, _ABSENT) is value:
                continue
            if (id(container), key) in self._assignable or holds_stand_in((key, value)):
                _put_back(container, key, saved)
                yield label or str(key)


def _containers_in(scope: Any) -> Iterator[tuple[str, Any]]:
    """Yields a namespace or class, and the containers and plain objects directly in it."""
    if isinstance(scope, MEMOIZED):
        return
    yield "", scope
    for name, value in _items(scope).items():
        cls = type(value)
        if name.startswith("__"):
            continue
        if issubclass(cls, dict | list | set | collections.deque):
            yield from [(name, value)] if len(value) <= _MAX_ITEMS else []
        elif issubclass(cls, type):
            yield name, value
        elif not issubclass(cls, _NO_DATA) and cls.__dictoffset__:
            with contextlib.suppress(AttributeError):  # Python 3.12's TypeVar hides its own.
                yield name, object.__getattribute__(value, "__dict__")


def _items(container: Any) -> dict[Any, Any]:
    if isinstance(container, type | dict):
        return dict(vars(container)) if isinstance(container, type) else dict(dict.items(container))
    return {id(item): item for item in list(container)}


def _put_back(container: Any, key: Any, saved: dict[Any, Any]) -> None:
    if isinstance(container, type | dict):
        overwrite(container, saved, [key])
    elif isinstance(container, set):
        container.difference_update([item for item in [*container] if id(item) == key])
    else:
        indexes = [index for index, item in enumerate([*container]) if id(item) == key]
        for index in reversed(indexes):
            del container[index]


def holds_stand_in(value: object) -> bool:
    """Whether the value is or refers to a stand-in. It searches only the nearest objects."""
    found, seen = [value], set()
    for item in itertools.islice(found, _MAX_ITEMS):
        cls = type(item)
        if cls in _SYMBOLIC or cls.__name__ in ("FakeTensor", "FunctionalTensor"):
            return True
        if id(item) not in seen and not issubclass(cls, _NO_DATA):
            seen.add(id(item))
            found += gc.get_referents(item)
    return False
