"""Saves what a container holds, and puts that back after a run of the model has changed it.

A container is a dict, a class, a list, a deque or a set. Items are compared by identity, since `==`
would take 1 for 1.0, and compare tensors by value.
"""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from operator import is_
from typing import Any

_ABSENT = object()


class Contents:
    """What one container held at one moment."""

    def __init__(self, container: Any) -> None:
        self.container = container
        self.has_keys = isinstance(container, Mapping | type)
        self.items = _items_of(container)
        """By key. The items of a list or a deque are by index, and those of a set by id."""

    def now(self) -> "Contents":
        return Contents(self.container)

    def objects(self) -> list[Any]:
        """All that the container held: its keys if it has any, and its values."""
        if self.has_keys:
            return [*self.items, *self.items.values()]
        return [*self.items.values()]

    def is_same(self, later: "Contents") -> bool:
        """Whether both have the same objects, in the same order."""
        return _are_same(self.objects(), later.objects())

    def written(self, later: "Contents") -> dict[Any, Any]:
        """The items that `later` has added or replaced."""
        return {
            key: value
            for key, value in later.items.items()
            if self.items.get(key, _ABSENT) is not value
        }

    def undo(self, later: "Contents") -> None:
        """Undoes all that led to `later`. As far as possible, it keeps what was written since."""
        container = self.container
        if self.has_keys:
            deleted = [key for key in self.items if key not in later.items]
            overwrite(container, self.items, [*self.written(later), *deleted])
            return
        before, after = self.objects(), later.objects()
        if isinstance(container, set):
            container.symmetric_difference_update({*before} ^ {*after})
        elif _starts_with(after, before) and _starts_with([*container], after):
            for _ in range(len(after) - len(before)):
                del container[len(before)]
        else:
            container.clear()
            container.extend(before)

    def take_back(self, key: Any, value: Any) -> None:
        """Undoes the write of one item, and leaves all others."""
        container = self.container
        if self.has_keys:
            overwrite(container, self.items, [key])
        elif isinstance(container, set):
            container.discard(value)
        else:  # Another thread may have moved the item.
            indexes = [index for index, item in enumerate([*container]) if item is value]
            for index in reversed(indexes):
                if len(container) > len(self.items):
                    del container[index]
                else:
                    container[index] = self.items[index]


def overwrite(target: Any, source: Mapping[Any, Any], keys: Iterable[Any] | None = None) -> None:
    """Copies `keys`, or all keys, into a dict or class. It deletes those that `source` lacks."""
    for key in source if keys is None else keys:
        if isinstance(target, type):
            if key in source:
                setattr(target, key, source[key])
            else:
                delattr(target, key)
        elif key in source:
            _base_of(target).__setitem__(target, key, source[key])
        else:
            _base_of(target).pop(target, key, None)


def _items_of(container: Any) -> dict[Any, Any]:
    if isinstance(container, type):
        return dict(vars(container))
    if isinstance(container, dict):
        return dict(_base_of(container).items(container))
    if isinstance(container, Mapping):
        return dict(container)
    if isinstance(container, set):
        return {id(item): item for item in list(container)}
    return dict(enumerate(list(container)))


def _base_of(mapping: dict[Any, Any]) -> Any:
    """The class whose methods to use. Those of a subclass may refuse, or do more."""
    return OrderedDict if isinstance(mapping, OrderedDict) else dict


def _are_same(one: list[Any], other: list[Any]) -> bool:
    return len(one) == len(other) and all(map(is_, one, other))


def _starts_with(whole: list[Any], start: list[Any]) -> bool:
    return _are_same(whole[: len(start)], start)
