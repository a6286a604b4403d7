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

from warmpipe.graph.containers import Contents
from warmpipe.graph.eager.numbers import RuntimeNumber
from warmpipe.graph.fingerprint.patches import MEMOIZED
from warmpipe.graph.fingerprint.snapshot import Watchlist

_MAX_ITEMS = 10_000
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
        self._saved = [(label, Contents(container)) for label, container in found.values()]

    def containers(self) -> list[Any]:
        return [saved.container for _, saved in self._saved]

    def clean(self, *, with_variables: bool) -> str | None:
        """Undoes each write of a stand-in, and returns the name of the first. Real values stay.

        With `with_variables`, it also undoes any assignment to a global of the user's own modules.
        """
        if not with_variables:
            self._assignable.clear()
        for function, misses in self._memoized:
            if function.cache_info().misses != misses and holds_stand_in(function):
                function.cache_clear()
        changed = [name for label, saved in self._saved for name in self._clean(label, saved)]
        return next(iter(changed), None)

    def _clean(self, label: str, saved: Contents) -> Iterator[str]:
        # An item that has only moved within its list needs no search.
        old = set() if saved.has_keys else {*map(id, saved.objects())}
        for key, value in saved.written(saved.now()).items():
            if id(value) in old:
                continue
            if (id(saved.container), key) in self._assignable or holds_stand_in((key, value)):
                saved.take_back(key, value)
                yield label or str(key)


def _containers_in(scope: Any) -> Iterator[tuple[str, Any]]:
    """Yields a namespace or class, and the containers and plain objects directly in it."""
    if isinstance(scope, MEMOIZED):
        return
    yield "", scope
    for name, value in Contents(scope).items.items():
        cls = type(value)
        if name.startswith("__"):
            continue
        if issubclass(cls, dict | list | set | collections.deque):
            if len(value) <= _MAX_ITEMS:
                yield name, value
        elif issubclass(cls, type):
            yield name, value
        elif not issubclass(cls, _NO_DATA) and cls.__dictoffset__:
            with contextlib.suppress(AttributeError):  # Python 3.12's TypeVar hides its own.
                yield name, object.__getattribute__(value, "__dict__")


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
