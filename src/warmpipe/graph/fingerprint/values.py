"""Describes data as facts, one text for each path. It refuses what it can't describe."""

import collections
import functools
import itertools
import logging
import math
import operator
import os
import threading
import types
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint import packed
from warmpipe.graph.fingerprint.literals import literal
from warmpipe.graph.fingerprint.snapshot import Watchlist
from warmpipe.graph.ranks import groups
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.encoding import sha256
from warmpipe.keys.key import ANY_FLOAT, ANY_SIZE, Pattern

MAX_FACTS = 1_000_000

# They can't change a result. What a call takes from the environment is recorded by name.
_INERT = (type(os.environ), logging.Logger, type(threading.Lock()), type(threading.RLock()))
_DICTS = (dict, collections.OrderedDict, collections.defaultdict)
# torch treats sizes of 0 and 1 as special cases. A larger int than these is more likely a seed.
_SIZES = range(2, 2**31)
_HEAP_TYPE = 1 << 9
_IMMUTABLE_TYPE = 1 << 8


class Place(NamedTuple):
    """Where a value is kept, so that it can be read afresh."""

    holder: Any
    key: Any

    def read(self) -> Any:
        return self.holder[self.key]

    def write(self, value: object) -> None:
        self.holder[self.key] = value

    def address(self) -> object:
        """A value that is equal for two ways to the same place."""
        is_in_tuple = type(self.holder) is InTuple
        return self.holder.place.address() if is_in_tuple else id(self.holder), self.key


class InTuple:
    """Holds the items of the tuple that is in a place. A write puts a new tuple there."""

    def __init__(self, place: Place) -> None:
        self.place = place

    def __getitem__(self, index: int) -> Any:
        items = self.place.read()
        if type(items) is not tuple:
            raise IndexError(index)
        return items[index]

    def __setitem__(self, index: int, value: object) -> None:
        items = self.place.read()
        self.place.write((*items[:index], value, *items[index + 1 :]))


class _Parts(NamedTuple):
    """Looks up the parts of the weight that is in a place now. It keeps none of them alive."""

    place: Place

    def __getitem__(self, name: Any) -> Any:
        return (packed.parts(self.place.read()) or {})[name]


def is_inside_weight(holder: object) -> bool:
    return type(holder) is _Parts


class ValueWalker:
    """Describes data, and lists the tensors and numbers in it that a graph takes as inputs."""

    ignored_attributes: frozenset[str] = frozenset()
    plain_subclasses: frozenset[str] = frozenset()
    """The full names of packed weights' classes whose operations are those of their own bytes."""
    weight_bookkeeping: frozenset[str] = frozenset({"_is_param"})
    """Attributes of packed weights that no result depends on."""

    def __init__(self) -> None:
        self.facts: dict[str, str] = {}
        self.tensors: dict[str, Place] = {}
        self.numbers: dict[str, Place] = {}
        """Numbers that a graph takes as inputs. The facts or the patterns hold only their types."""
        self.ints: dict[str, Place] = {}
        """The ints in arguments that a dynamic graph takes as sizes."""
        self.patterns: dict[str, Pattern] = {}
        """For each fact that states such an int, or a float in a tuple, its text without those."""
        self.packed: dict[str, Place] = {}
        """Weights that are trees of tensors."""
        self.groups: dict[str, groups.Group] = {}
        """The process groups, other than the default one."""
        self.watched = Watchlist()
        self.floats_are_inputs = False
        self.is_in_arguments = False
        self.renames: dict[object, str | None] | None = None
        """The labels to use for some keys and member names. `None` leaves that item out."""
        self._watches_world = False
        self._seen: dict[int, tuple[str, object]] = {}

    def walk(self, value: Any, path: str, place: Place | None = None) -> None:
        if self.floats_are_inputs and type(value) is float and place:
            self.add_number(path, place)
        elif (text := literal(value)) is not None:
            self.facts[path] = text
            if self.is_in_arguments:
                self._add_pattern(value, path, place)
        elif isinstance(value, tuple):
            self._sequence(value, path, place)
        elif groups.is_distributed(type(value)):
            self._layout(value, path)
        elif self.is_new(value, path):
            self.walk_mutable(value, path, place)
        elif place and self.packed and self._seen[id(value)][0] in self.tensors:
            self._watch_tie(value, place)

    def is_new(self, value: object, path: str) -> bool:
        """Whether the object is new to this walk. If not, the facts say where it was first met."""
        if id(value) in self._seen:
            self.facts[path] = f"same as {self._seen[id(value)][0] or 'self'}"
            return False
        if len(self.facts) > MAX_FACTS:
            raise Unsupported(f"the module holds more than {MAX_FACTS} values, reaching {path}")
        self._seen[id(value)] = path, value
        return True

    def add_number(self, path: str, place: Place) -> None:
        self.facts[path] = f"any {type(place.read()).__name__}"
        self.numbers[path] = place

    def walk_mutable(self, value: Any, path: str, place: Place | None) -> None:
        if isinstance(value, torch.Tensor):
            self._tensor(value, path, place or Place((value,), 0))
        elif type(value) in _DICTS:
            self.facts[path] = f"{type(value).__name__}({', '.join(self.walk_items(value, path))})"
            if isinstance(value, collections.defaultdict):
                self.walk(value.default_factory, f"{path}.default_factory")
        elif type(value) in (list, collections.deque):
            self.watch(value)
            self._sequence(value, path)
        elif type(value) in (set, frozenset):
            self._set(value, path)
        elif isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
            self.facts[path] = _describe_array(value)
            self.watched.measures.append(functools.partial(_describe_array, value))
        elif isinstance(value, _INERT) or type(value) is object:
            self.facts[path] = type(value).__name__
        else:
            self.walk_object(value, path)

    def walk_object(self, value: Any, path: str) -> None:
        """Describes an instance of a Python class by its class and its attributes."""
        cls = type(value)
        native = [base for base in cls.__mro__ if not is_python_class(base)]
        self.watched.objects.append(value)
        if not {*native} <= {object, types.SimpleNamespace, list, *_DICTS}:
            raise Unsupported(f"{path} is a {cls.__name__}, whose state can't be read")
        self.facts[path] = self.describe_class(cls)
        if isinstance(value, dict):
            self.facts[f"{path} keys"] = ", ".join(self.walk_items(value, path))
        elif isinstance(value, list):
            self.watch(value)
            self._sequence(value, f"{path}[:]")
        if hasattr(value, "__dict__"):
            self.walk_attributes(value, f"{path}.", self.ignored_attributes)
        for name in slot_names(cls):
            read = functools.partial(getattr, value, name, ...)
            self.walk(self.watched.follow(read), f"{path}.{name}")

    def walk_attributes(self, owner: object, prefix: str, skipped: Collection[str]) -> None:
        for name, value in list(self.watch_attributes(owner).items()):
            if name in skipped:
                continue
            if (text := literal(value)) is not None and type(value) is not float:
                self.facts[prefix + name] = text  # Nearly every attribute takes this path.
                if self.is_in_arguments:
                    self._add_pattern(value, prefix + name, Place(vars(owner), name))
            else:
                self.walk_attribute(owner, name, prefix + name)

    def walk_attribute(self, owner: object, name: str, path: str) -> None:
        self.walk(vars(owner)[name], path, Place(vars(owner), name))

    def walk_items(self, mapping: Mapping[Any, Any], path: str) -> list[str]:
        """Describes a mapping's values. Returns its keys' labels, in order."""
        self.watch(mapping)
        labels = []
        for key, value in list(mapping.items()):
            if self.renames and key in self.renames:
                if (label := self.renames[key]) is None:
                    continue
            elif (label := self.label(key)) is None:
                raise Unsupported(f"{path} has a {type(key).__name__} as a key")
            labels.append(label)
            self.walk(value, f"{path}[{label}]", Place(mapping, key))
        return labels

    def label(self, key: object) -> str | None:
        """The text of a key, or of an item of a set."""
        return literal(key)

    def walk_tensor_attributes(self, names: set[str]) -> None:
        """Describes the tensors' attributes that have these names. Others are bookkeeping."""
        done = 0
        while waiting := list(self.tensors.items())[done:]:  # An attribute may be a tensor.
            done += len(waiting)
            for path, place in waiting:
                if path not in self.packed and not names.isdisjoint(
                    attributes := vars(place.read())
                ):
                    self.walk_attributes(place.read(), f"{path}.", attributes.keys() - names)
        plain = [place for path, place in self.tensors.items() if path not in self.packed]
        self.watched.measures.append(functools.partial(_attribute_dicts, plain, names))

    def watch(self, container: Any) -> None:
        self.watched.add(container)

    def watch_attributes(self, owner: object) -> dict[str, Any]:
        self.watched.owners.append(owner)
        self.watch(attributes := vars(owner))
        return attributes

    def describe_class(self, cls: type) -> str:
        raise NotImplementedError

    def scheme(self, weight: torch.Tensor) -> packed.Scheme:
        return packed.Scheme(type(weight).__name__)

    def _layout(self, value: Any, path: str) -> None:
        """Describes a group, a mesh or a placement. Only a group's identity can matter."""
        if not self._watches_world:
            self._watches_world = True
            self.watched.follow(groups.world)
        is_own_group = groups.is_group(value) and value is not groups.world()
        if is_own_group and not self.is_new(value, path):
            return
        self.facts[path], inside = groups.describe(value, path)
        if is_own_group:
            self.groups[path] = value
        for inner_path, inner in inside.items():
            self._layout(inner, inner_path)

    def _tensor(self, tensor: torch.Tensor, path: str, place: Place) -> None:
        if not self._is_packed(tensor):
            self._input(tensor, path, place)
            return
        skipped = self.weight_bookkeeping
        self.packed[path] = place
        self.watched.measures.append(lambda: packed.outline(place.read(), skipped))
        self._part(tensor, path, place, packed.MAX_DEPTH)

    def _is_packed(self, tensor: torch.Tensor) -> bool:
        cls = type(tensor)
        return packed.parts(tensor) is not None and (
            packed.is_wrapper(tensor) or f"{cls.__module__}.{cls.__name__}" in self.plain_subclasses
        )

    def _part(self, value: Any, path: str, place: Place, depth: int) -> None:
        """Describes a packed weight or a value in it. `packed.outline` notices later changes."""
        parts = packed.parts(value)
        if isinstance(value, torch.Tensor) and not self._is_packed(value):
            if self.is_new(value, path):
                self._input(value, path, place)
            else:
                self._watch_tie(value, place)
        elif parts is None or (type(value) is tuple and literal(value) is not None):
            self.walk(value, path)
        elif not depth:
            raise Unsupported(f"{path} is nested too deeply in a weight")
        else:
            self._describe_whole(value, path, place)
            for name, part in list(parts.items()):
                if name not in self.weight_bookkeeping:
                    if (label := literal(name)) is None:
                        raise Unsupported(f"{path} has a {type(name).__name__} as a key")
                    self._part(part, f"{path}.{label}", Place(_Parts(place), name), depth - 1)

    def _describe_whole(self, value: Any, path: str, place: Place) -> None:
        cls = type(value)
        self.facts[path] = cls.__name__ if cls in (list, tuple, dict) else self.describe_class(cls)
        if cls is dict:
            self.facts[path] += f"({', '.join(map(str, map(literal, value)))})"
        elif packed.is_wrapper(value):
            layout = internals.outer_layout(value)
            self.facts[f"{path} dtype"] = str(layout["dtype"]).removeprefix("torch.")
            self.facts[f"{path} layout"] = f"{[*layout['size']]} strides {[*layout['strides']]}"
        elif isinstance(value, torch.Tensor):
            self._input(packed.own_bytes(value), path, place)

    def _watch_tie(self, tensor: torch.Tensor, place: Place) -> None:
        """Watches that two places still hold one tensor, since the graph takes it as one input."""
        first = self.tensors[self._seen[id(tensor)][0]]
        self.watched.measures.append(lambda: place.read() is first.read())

    def _input(self, tensor: torch.Tensor, path: str, place: Place) -> None:
        if problem := _unfit(tensor):
            self.watched.measures.append(lambda: _state(place.read()))
            raise Unsupported(f"{path} is {problem}")
        if self.tensors.setdefault(path, place) is not place:
            raise Unsupported(f"two tensors are called {path}")

    def _sequence(self, items: Any, path: str, place: Place | None = None) -> None:
        cls = type(items)
        name = cls.__name__ if cls.__module__ == "builtins" else self.describe_class(cls)
        self.facts[path] = f"{name} of {len(items)}"
        writable = InTuple(place) if place and cls is tuple and self._can_write(place) else items
        for index, item in enumerate(list(items)):
            holder = writable if type(item) in (int, float, tuple) else items
            self.walk(item, f"{path}[{index}]", Place(holder, index))

    def _can_write(self, place: Place) -> bool:
        """Whether a trace can put a stand-in there, in its copy of the arguments."""
        is_plain = type(place.holder) in (dict, list, InTuple)
        return is_plain and self.is_in_arguments and self.floats_are_inputs

    def _add_pattern(self, value: Any, path: str, place: Place | None) -> None:
        if type(value) in (int, tuple) and place and self._can_write(place):
            pattern = self._pattern(value, path, place)
            if pattern.dynamic != self.facts[path]:
                self.patterns[path] = pattern

    def _pattern(self, value: Any, path: str, place: Place) -> Pattern:
        """Lists the ints and floats in a literal value, and returns its text without them."""
        if type(value) is tuple:
            holder = InTuple(place)
            items = [
                self._pattern(item, f"{path}[{index}]", Place(holder, index))
                for index, item in enumerate(value)
            ]
            exact = ", ".join(item.exact for item in items)
            dynamic = ", ".join(item.dynamic for item in items)
            return Pattern(f"({exact})", f"({dynamic})")
        if type(value) is float and math.isfinite(value):
            self.numbers[path] = place
            return Pattern(ANY_FLOAT, ANY_FLOAT)
        text = str(literal(value))
        if type(value) is int and value in _SIZES:
            self.ints[path] = place
            return Pattern(text, ANY_SIZE)
        return Pattern(text, text)

    def _set(self, items: Any, path: str) -> None:
        self.watch(items)
        texts = [self.label(item) for item in list(items)]
        if None in texts:
            raise Unsupported(f"{path} is a set of objects, which have no fixed order")
        self.facts[path] = f"{{{', '.join(sorted(map(str, texts)))}}}"


def _unfit(tensor: torch.Tensor) -> str | None:
    """Why a graph can't take the tensor as one input."""
    if type(tensor) not in packed.PLAIN:
        return f"a tensor subclass that can't be taken apart ({type(tensor).__name__})"
    if tensor.is_quantized:
        return "quantized with torch.ao. The schemes of torchao can be served"
    if tensor.is_meta:
        return "offloaded: it is on the meta device"
    if tensor.layout != torch.strided or tensor.is_nested:
        return "not a dense tensor"
    return "a lazily conjugated or negated view" if tensor.is_conj() or tensor.is_neg() else None


def _state(tensor: torch.Tensor) -> object:
    """A value that changes when a refused tensor may have become usable."""
    return _unfit(tensor), tensor.device


def slot_names(cls: type) -> list[str]:
    """The attributes that instances keep in `__slots__`."""
    return [
        name
        for base in cls.__mro__
        if "__slots__" in vars(base)
        for name, member in vars(base).items()
        if isinstance(member, types.MemberDescriptorType)
    ]


def is_python_class(cls: type) -> bool:
    """Whether the class adds no state but what `__dict__` and `__slots__` show."""
    if cls.__module__ == "typing":
        return True
    if not cls.__flags__ & _HEAP_TYPE or cls.__flags__ & _IMMUTABLE_TYPE:
        return False
    return not isinstance(vars(cls).get("__new__"), types.BuiltinFunctionType)


def _attribute_dicts(tensors: list[Place], names: set[str]) -> list[int]:
    """The ids of the tensors' `__dict__`s that have any of the names."""
    filled = filter(None, map(vars, itertools.starmap(operator.getitem, tensors)))
    return [id(attributes) for attributes in filled if not names.isdisjoint(attributes)]


def _describe_array(array: Any) -> str:
    return f"numpy {array.dtype} {list(array.shape)} {sha256(array.tobytes())[:16]}"
