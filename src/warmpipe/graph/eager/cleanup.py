"""Takes a trace's stand-ins out of the places that no copy of a module cuts off.

Those are globals, libraries' classes, what either holds, and memoized functions.
"""

import collections
import contextlib
import gc
import itertools
import types
from collections.abc import Iterator, Mapping
from typing import Any

import torch

from warmpipe.graph.eager.numbers import RuntimeNumber
from warmpipe.graph.eager.writes import put_back
from warmpipe.graph.fingerprint.patches import MEMOIZED
from warmpipe.graph.fingerprint.snapshot import Watchlist

_MAX_ITEMS = 10_000
_ABSENT = object()
_SYMBOLIC = (RuntimeNumber, torch.SymInt, torch.SymFloat, torch.SymBool)
_NO_DATA = (type, types.ModuleType, types.FunctionType, torch.Tensor)


class Surroundings:
    """What the code of a call can reach by its own routes, as it is now."""

    def __init__(self, *watchlists: Watchlist) -> None:
        scopes = [scope for watched in watchlists for scope in watched.scopes.values()]
        self._memoized = [(f, f.cache_info().misses) for f in scopes if isinstance(f, MEMOIZED)]
        self._assignable = {
            (id(namespace), name)
            for watched in watchlists
            for namespace, names in watched.variables
            for name in names
        }
        boxes = {id(box): (label, box) for scope in scopes for label, box in _boxes(scope)}
        self._saved = [(label, box, _items(box)) for label, box in boxes.values()]

    def clean(self, *, with_variables: bool) -> str | None:
        """Puts back what stand-ins displaced, and names the first place. Real values may stay.

        `with_variables` also takes back assignments to the variables of the user's modules.
        """
        if not with_variables:
            self._assignable.clear()
        for function, misses in self._memoized:
            if function.cache_info().misses != misses and holds_stand_in(function):
                function.cache_clear()
        changed = [name for saved in self._saved for name in self._clean(*saved)]
        return next(iter(changed), None)

    def _clean(self, label: str, box: Any, saved: dict[Any, Any]) -> Iterator[str]:
        for key, value in _items(box).items():
            if saved.get(key, _ABSENT) is value:
                continue
            if (id(box), key) in self._assignable or holds_stand_in((key, value)):
                _put_back(box, key, saved)
                yield label or str(key)


def _boxes(scope: Any) -> Iterator[tuple[str, Any]]:
    """A namespace or a class, and the containers and plain objects that lie directly in it."""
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


def _items(box: Any) -> dict[Any, Any]:
    if isinstance(box, type | dict):
        return dict(vars(box)) if isinstance(box, type) else dict(dict.items(box))
    return {id(item): item for item in list(box)}


def _put_back(box: Any, key: Any, saved: Mapping[Any, Any]) -> None:
    if isinstance(box, type | dict):
        put_back(box, key, saved)
    elif isinstance(box, set):
        box.difference_update([item for item in [*box] if id(item) == key])
    else:
        for index in reversed([index for index, item in enumerate([*box]) if id(item) == key]):
            del box[index]


def holds_stand_in(value: object) -> bool:
    """Searches what the value refers to, nearest first."""
    found, seen = [value], set()
    for item in itertools.islice(found, _MAX_ITEMS):
        cls = type(item)
        if cls in _SYMBOLIC or cls.__name__ in ("FakeTensor", "FunctionalTensor"):
            return True
        if id(item) not in seen and not issubclass(cls, _NO_DATA):
            seen.add(id(item))
            found += gc.get_referents(item)
    return False
