"""Notices, cheaply enough for every call, that anything a fingerprint read has changed."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from itertools import chain, repeat
from operator import attrgetter, call, is_
from types import FunctionType, MappingProxyType
from typing import Any

import torch

from warmpipe.graph.torch_compat import internals

_attributes_of = attrgetter("__dict__")  # Quicker than `vars`.
_parts_of = attrgetter("__code__", "__defaults__", "__kwdefaults__")


class Watchlist:
    """The mutable things that a description was read from."""

    def __init__(self) -> None:
        self.objects: list[object] = []
        """Each must keep its class."""
        self.owners: list[object] = []
        """Each must keep its `__dict__`."""
        self.containers: list[Any] = []
        self.functions: set[FunctionType] = set()
        """Each must keep its code and its defaults."""
        self.readers: list[Callable[[], object]] = []
        """Each must go on returning the same object."""
        self.measures: list[Callable[[], object]] = []
        """Each must go on returning an equal value."""
        self.lookups: list[tuple[Mapping[str, Any], Collection[str]]] = []
        """Namespaces, each with the names that must keep their values."""
        self.scopes: dict[int, Any] = {}
        """The namespaces, classes and memoized functions in which the code could store values."""
        self.variables: list[tuple[dict[str, Any], Set[str]]] = []
        """The users' Python modules whose variables the code could assign to, with those names."""
        self._first_seen: list[tuple[Callable[[], Any], tuple[object, ...]]] = []

    def add(self, container: Any) -> None:
        """Watches what a container holds. Call this before reading it."""
        self.containers.append(container)
        read = functools.partial(_items, container)
        self._first_seen.append((read, read()))

    def follow(self, read: Callable[[], Any]) -> Any:
        """Watches what a function returns, and returns that."""
        value = read()
        self.readers.append(read)
        self._first_seen.append((lambda: (read(),), (value,)))
        return value

    def has_changed_since_read(self) -> bool:
        """Whether another thread has changed something that is described already."""
        seen, self._first_seen = self._first_seen, []
        try:
            pairs = ((read(), before) for read, before in seen)
            return any(len(a) != len(b) or not all(map(is_, a, b)) for a, b in pairs if a or b)
        except (AttributeError, LookupError, RuntimeError, ValueError):
            return True

    def reaches(self, scope: object) -> None:
        self.scopes[id(scope)] = scope

    def follow_clearing(self, memoized: Any) -> None:
        """Watches for `cache_clear`, after which a memoized function may return another value."""
        calls, kept = 0, list[object]()

        def was_cleared() -> bool:
            nonlocal calls, kept
            info, held = memoized.cache_info(), gc.get_referents(memoized)
            held += gc.get_referents(*(each for each in held if type(each) is dict))
            # After a clear, the count of calls may have caught up. Then the results are new ones.
            may_have_evicted = info.misses > info.currsize == info.maxsize
            has_lost = not (may_have_evicted or {*map(id, kept)} <= {*map(id, held)})
            now = info.hits + info.misses
            calls, kept = sys.maxsize if has_lost or now < calls else now, held
            return calls == sys.maxsize

        self.measures.append(was_cleared)

    def hold_weakly(self, root: object) -> None:
        """Goes on watching an object's class and `__dict__`, without keeping it alive."""
        self.objects = [each for each in self.objects if each is not root]
        self.owners = [each for each in self.owners if each is not root]
        reference = weakref.ref(root)
        self.readers += [lambda: type(reference()), lambda: vars(reference())]


class Snapshot:
    """A watchlist's state at one moment."""

    def __init__(self, watched: Watchlist) -> None:
        self._watched = watched
        self._classes = [*map(type, watched.objects)]
        self._attributes = [*map(_attributes_of, watched.owners)]
        self._functions = [*watched.functions]
        self._function_parts = [*chain(*map(_parts_of, self._functions))]
        self._measured = [*map(call, watched.measures)]
        self._empty = [container for container in watched.containers if not container]
        filled = [_unwrapped(container) for container in watched.containers if container]
        # Nearly everything is in plain dicts, which need reading only after a write.
        dicts = [container for container in filled if type(container) is dict]
        lookups = [(_unwrapped(namespace), names) for namespace, names in watched.lookups]
        self._dicts = [*{id(each): each for each in (*dicts, *(n for n, _ in lookups))}.values()]
        self._versions = _versions(self._dicts)
        self._in_dicts = _Contents(dicts, lookups=lookups)
        self._texts = [each for each in filled if _is_set_of_texts(each)]
        self._copied_texts = [*map(set, self._texts)]
        others = [each for each in filled if not (type(each) is dict or _is_set_of_texts(each))]
        self._elsewhere = _Contents(others, watched.readers) if others or watched.readers else None
        self._is_valid = not watched.has_changed_since_read()

    @classmethod
    def of_all(cls, snapshots: Sequence["Snapshot"]) -> "Snapshot":
        """One new snapshot of everything that these snapshots watch."""
        merged = Watchlist()
        for snapshot in snapshots:
            merged.functions |= snapshot._watched.functions
            for name in ("objects", "owners", "containers", "readers", "measures", "lookups"):
                getattr(merged, name).extend(getattr(snapshot._watched, name))
        return cls(merged)

    def holds(self) -> bool:
        watched = self._watched
        try:
            return (
                self._is_valid
                and [*map(type, watched.objects)] == self._classes
                and all(map(is_, map(_attributes_of, watched.owners), self._attributes))
                and all(map(is_, chain(*map(_parts_of, self._functions)), self._function_parts))
                and not any(self._empty)
                and [*map(call, watched.measures)] == self._measured
                and self._dicts_hold()
                and self._texts == self._copied_texts
                and (self._elsewhere is None or self._elsewhere.are_same())
            )
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError):
            return False  # Something was deleted, or another thread is changing it.

    def _dicts_hold(self) -> bool:
        versions = _versions(self._dicts)
        if versions != self._versions:
            if not self._in_dicts.are_same():
                return False
            self._versions = versions
        return True


def outline(root: torch.nn.Module) -> Snapshot:
    """A snapshot of just a module's tree, hooks and patches. It does not keep the root alive."""
    watched = Watchlist()
    for module in root.modules():
        attributes = vars(module)
        watched.objects.append(module)
        watched.containers += map(attributes.get, ("_modules", *internals.MODULE_HOOKS))
        watched.lookups.append((attributes, ("forward", "processor")))
    watched.hold_weakly(root)
    return Snapshot(watched)


class _Contents:
    """The objects that some containers hold, some functions return and some names stand for."""

    def __init__(
        self,
        containers: list[Any],
        readers: Sequence[Callable[[], object]] = (),
        lookups: Sequence[tuple[Mapping[str, Any], Collection[str]]] = (),
    ) -> None:
        self._containers = containers
        self._views = containers + [box.values() for box in containers if isinstance(box, Mapping)]
        self._readers, self._lookups = readers, lookups
        # An item could move from one container to the next, and leave their chain as it was.
        self._sizes = [*map(len, containers)]
        contents = [*self._read()]
        self._ids = [*map(id, contents)]  # `==` would take 1 for 1.0, and compare tensors by value.
        # Kept alive, so that no new object can take an old id. Tensors must be free to go
        # when a model is offloaded; they are read afresh, and checked, on each call.
        tensors = {kind for kind in set(map(type, contents)) if issubclass(kind, torch.Tensor)}
        self._alive = [item for item in contents if type(item) not in tensors]

    def are_same(self) -> bool:
        sizes = [*map(len, self._containers)]
        return sizes == self._sizes and [*map(id, self._read())] == self._ids

    def _read(self) -> "chain[object]":
        named = (map(namespace.get, names, repeat(...)) for namespace, names in self._lookups)
        return chain(*self._views, map(call, self._readers), *named)


def _items(container: Any) -> tuple[object, ...]:
    if not container:
        return ()
    return (*container, *container.values()) if hasattr(container, "values") else (*container,)


def _is_set_of_texts(container: object) -> bool:
    """Comparing such a set with a copy is exact, and much quicker than reading its items."""
    return type(container) is set and all(type(item) is str for item in container)


def _unwrapped(container: Any) -> Any:
    """The dict behind a class's namespace."""
    return gc.get_referents(container)[0] if type(container) is MappingProxyType else container


def _versions(dicts: list[dict[Any, Any]]) -> object:
    """A value that changes at each write to the dicts. If writes can't be counted, it is new."""
    version = internals.dict_version
    return [*map(version, dicts)] if version and _counts_writes(version) else object()


@functools.cache
def _counts_writes(version: Callable[[object], object]) -> bool:
    """Whether `version` notices each kind of write, also once Python has specialized the code."""
    probe: Any = type("Probe", (), {})()
    attributes, members, seen = vars(probe), _unwrapped(vars(type(probe))), []
    of_class = []
    for number in range(64):
        probe.value = object()
        seen.append(version(attributes))
        probe.value = number
        seen.append(version(attributes))
        setattr(probe, "value", None)  # noqa: B010
        seen.append(version(attributes))
        attributes["value"] = number
        seen.append(version(attributes))
        del probe.value
        seen.append(version(attributes))
    for _ in range(64):
        type(probe).member = object()
        of_class.append(version(members))
        del type(probe).member
        of_class.append(version(members))
    return all(len(set(each)) == len(each) for each in (seen, of_class))
