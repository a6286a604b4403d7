"""Reads one field of thousands of objects at once, straight from CPython's object headers.

A Python loop waits for each object's memory in turn; a gather fetches many at a time, and is
several times quicker. Each field is first tried on objects made for the purpose. Where it doesn't
follow them, the loop is used.
"""

import ctypes
import functools
import sys
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

Reading = Callable[[], object]
"""Returns equal values for as long as the field is the same in every object."""

_WORD = ctypes.sizeof(ctypes.c_void_p)

# Places, in words from an object's address.
_SIZE = object.__basicsize__ // _WORD
_CLASS = _SIZE - 1
_VERSION = _SIZE + 1
_ATTRIBUTES = -3

_MANAGED_DICT = 1 << 4  # The flag of a class whose instances have `_ATTRIBUTES`.


def addresses(objects: tuple[object, ...]) -> bytes:
    """The ids of a tuple's items.

    `==` is no substitute: it takes 1 for 1.0, and compares tensors by value.
    """
    return ctypes.string_at(id(objects) + tuple.__basicsize__, len(objects) * _WORD)


def classes(objects: Sequence[object]) -> Reading:
    if _is_readable(_CLASS):
        return _Gather(objects, _CLASS)
    return lambda: addresses(tuple(map(type, objects)))


def attribute_dicts(objects: Sequence[object]) -> Reading:
    """Which dict is each object's `__dict__`."""
    flag = _MANAGED_DICT if _is_readable(_ATTRIBUTES) else 0
    managed = _Gather([each for each in objects if type(each).__flags__ & flag], _ATTRIBUTES)
    others = [each for each in objects if not type(each).__flags__ & flag]
    return lambda: (managed(), addresses(tuple(map(vars, others))))


def emptiness(containers: Sequence[Any]) -> Reading:
    """Whether containers that are empty still are."""
    kinds = (dict, OrderedDict) if _is_readable(_SIZE) else ()
    sizes = _Gather([each for each in containers if type(each) in kinds], _SIZE)
    others = [each for each in containers if type(each) not in kinds]
    return lambda: (sizes(), any(others))


def versions(dicts: Sequence[dict[Any, Any]]) -> Reading | None:
    """Changes at every write to the dicts. Python keeps no such field since 3.13."""
    return _Gather(dicts, _VERSION) if _is_readable(_VERSION) else None


@functools.cache
def counts_writes(version: Callable[[object], object]) -> bool:
    """Whether it sees each kind of write to a dict, also after Python has specialized the code."""
    probe: Any = type("Probe", (), {})()
    attributes, seen = vars(probe), []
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
    return len(set(seen)) == len(seen)


class _Gather:
    """It holds its objects, so that every address that it reads stays valid."""

    def __init__(self, objects: Sequence[object], place: int) -> None:
        self._objects = tuple(objects)
        words = np.frombuffer(addresses(self._objects), np.intp) // _WORD
        self._indexes = np.sort(words) + (place - 1)

    def __call__(self) -> bytes:
        return _take()(self._indexes).tobytes() if self._objects else b""

    def __reduce__(self) -> Any:
        raise TypeError("addresses can't be copied")


@functools.cache
def _take() -> Callable[[Any], Any]:
    """Indexes all memory, from its second word on. The array is hidden: printing it would crash."""
    everything = {
        "version": 3,
        "typestr": np.dtype(np.intp).str,
        "shape": (sys.maxsize // _WORD - 1,),
        "data": (_WORD, True),
    }
    return np.asarray(SimpleNamespace(__array_interface__=everything)).take


@functools.cache
def _is_readable(place: int) -> bool:
    def word(subject: object) -> int:
        return int.from_bytes(_Gather([subject], place)(), sys.byteorder)

    try:
        if place == _VERSION:
            return counts_writes(word)
        return all(word(subject) == expected for subject, expected in _samples(place))
    except (MemoryError, TypeError, ValueError):  # numpy refused the array.
        return False


def _samples(place: int) -> Iterator[tuple[object, int]]:
    """Objects as they change, and the word that each should hold."""
    probe: Any = type("Probe", (), {})()
    dicts: list[dict[Any, Any]] = [{}, OrderedDict(), vars(probe)]
    for number in range(3):
        if place == _CLASS:
            yield probe, id(type(probe))
            probe.__class__ = type("Other", (), {})
        elif place == _ATTRIBUTES:
            yield probe, id(vars(probe))
            probe.__dict__ = {}
        else:
            yield from ((each, number) for each in dicts)
            dicts[0][number] = dicts[1][number] = None
            setattr(probe, f"name{number}", None)
