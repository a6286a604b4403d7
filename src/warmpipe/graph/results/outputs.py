"""Describes the structure of a module's output as data, to rebuild it around new tensors."""

import collections
import contextlib
import enum
import sys
from collections.abc import Callable, Mapping, Sequence, Set
from typing import Any, Literal, NamedTuple

import torch

from warmpipe.graph.errors import ModelFault, Unsupported
from warmpipe.graph.fingerprint.literals import has_path
from warmpipe.graph.fingerprint.values import is_python_class, slot_names
from warmpipe.graph.ranks import collectives
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.encoding import Strict

Kind = Literal[
    "tensor",
    "constant",
    "size",
    "tuple",
    "list",
    "dict",
    "ordered",
    "object",
    "changed",
    "named",
    "again",
    "given",
]

_WOULD_BE_PUBLISHED = "holds a path that its entry would publish"
_CONTAINERS: dict[Kind, Any] = {
    "tuple": tuple,
    "list": list,
    "ordered": collections.OrderedDict,
    "dict": dict,
}


class Node(Strict, frozen=True, omit_defaults=True):
    kind: Kind
    value: bool | int | float | str | None = None
    """A tensor's index among the graph's outputs, a constant, or an object's `module:class`.

    An `again` node repeats a mutable value, and has its index among those completed so far.
    A `given` node is one of the call's own arguments, or an object in one, and has its path.
    A `size` node is an int that depends on dynamic sizes. Eager code gives it for each layout.
    """
    names: list[str] = []  # noqa: RUF012
    items: list["Node"] = []  # noqa: RUF012
    contents: "Node | None" = None
    """The items of an object that is also a tuple, list or dict. `items` has its attributes."""


class Changed(NamedTuple):
    """A call's output together with the changes that it made to its state. See `state.py`."""

    output: Any
    changes: tuple[Any, ...]
    given: Mapping[str, object] = {}
    """By path, the lists, dicts and objects in the arguments. The output may refer to them."""


class Given(NamedTuple):
    """Stands for an object in the arguments, where a call is only checked."""

    path: str


def flatten(output: Any, held: Set[int] = frozenset()) -> tuple[Node, list[torch.Tensor]]:
    """Describes `output` and lists its tensors. It must contain no object whose id is in `held`."""
    flattener = _Flattener(held)
    return flattener.node(output), flattener.tensors


def refers_to(output: Any, given: Mapping[str, object]) -> bool:
    """Whether any of the given objects is in the output."""
    flattener = _Flattener(frozenset())
    with contextlib.suppress(ModelFault):  # It is raised again when the output is described.
        flattener.node(Changed(output, (), given))
    return flattener.has_given


class _Flattener:
    def __init__(self, held: Set[int]) -> None:
        self.tensors: list[torch.Tensor] = []
        self.has_given = False
        self._held = held
        self._given: dict[int, str] = {}
        self._entered: set[int] = set()
        self._complete: dict[int, int] = {}

    def node(self, value: Any) -> Node:
        cls = type(value)
        if isinstance(value, torch.Tensor):
            value = collectives.arrived(value)
            if not any(value is known for known in self.tensors):
                self.tensors.append(value)
            return Node("tensor", next(i for i, known in enumerate(self.tensors) if known is value))
        if has_path(value):
            raise _refusal(value, _WOULD_BE_PUBLISHED)
        if value is None or cls in (bool, int, str) or (cls is float and abs(value) < float("inf")):
            return Node("constant", value)
        if cls is torch.SymInt and not internals.depends_on_data(value):
            return Node("size")
        if cls is Changed:
            self._given = {id(each): path for path, each in value.given.items()}
            return Node("changed", items=[self.node(value.output), self.node(value.changes)])
        if cls is Given or id(value) in self._given:
            self.has_given = True
            return Node("given", value.path if cls is Given else self._given[id(value)])
        if name := _name_of(value):
            return Node("named", name)
        if isinstance(value, tuple):
            return self._compound(value)
        if id(value) in self._complete:
            return Node("again", self._complete[id(value)])
        if id(value) in self._held:  # A rebuilt copy would miss later changes to the original.
            raise _refusal(value, "is also kept elsewhere")
        if id(value) in self._entered:
            raise _refusal(value, "holds itself")
        self._entered.add(id(value))
        node = self._compound(value)
        self._complete[id(value)] = len(self._complete)
        return node

    def _compound(self, value: Any) -> Node:
        cls, contents = type(value), self._contents(value)
        if contents and cls is _CONTAINERS[contents.kind]:
            return contents
        name = f"{cls.__module__}:{cls.__qualname__}"
        if not _is_plain(cls) or _find_class(name) is not cls:
            raise _refusal(value, "can't be rebuilt")
        slots = {slot: getattr(value, slot) for slot in slot_names(cls) if hasattr(value, slot)}
        attributes = getattr(value, "__dict__", {}) | slots
        items = [*map(self.node, attributes.values())]
        return Node("object", name, list(attributes), items, contents)

    def _contents(self, value: Any) -> Node | None:
        for kind, base in _CONTAINERS.items():
            if not isinstance(value, base):
                continue
            if not isinstance(value, dict):
                return Node(kind, items=[*map(self.node, base.__iter__(value))])
            names = list(base.keys(value))
            if any(type(name) is not str for name in names):
                raise _refusal(value, "has keys that are not texts")
            if any(map(has_path, names)):
                raise _refusal(value, _WOULD_BE_PUBLISHED)
            items = [self.node(dict.__getitem__(value, name)) for name in names]
            return Node(kind, names=names, items=items)
        return None


def rebuild(
    node: Node, tensors: Sequence[torch.Tensor], given: Callable[[str], object] = Given
) -> Any:
    """The reverse of `flatten`. `given` finds an object in the call's arguments by its path."""
    return _Builder(tensors, given).value(node)


class _Builder:
    def __init__(self, tensors: Sequence[torch.Tensor], given: Callable[[str], object]) -> None:
        self._tensors, self._given = tensors, given
        self._complete: list[Any] = []

    def value(self, node: Node) -> Any:
        if node.kind == "tensor":
            return self._tensors[int(node.value or 0)]
        if node.kind == "constant":
            return node.value
        if node.kind == "named":
            return _named(str(node.value), self._tensors)
        if node.kind == "again":
            return self._complete[int(node.value or 0)]
        if node.kind == "given":
            return self._given(str(node.value))
        value = self._compound(node)
        if not isinstance(value, tuple):
            self._complete.append(value)
        return value

    def _compound(self, node: Node) -> Any:
        contents = node.contents and self._compound(node.contents)
        items = [*map(self.value, node.items)]
        if node.kind == "changed":
            return Changed(*items)
        if node.kind in ("tuple", "list"):
            return _CONTAINERS[node.kind](items)
        fields = dict(zip(node.names, items, strict=True))
        if node.kind in _CONTAINERS:
            return _CONTAINERS[node.kind](fields)
        cls = _find_class(str(node.value))
        if cls is None or not _is_plain(cls):
            raise Unsupported(f"the output class {node.value} is not imported")
        return _restored(cls, fields, contents)


def sources(wanted: Node, traced: Node) -> list[int] | None:
    """Returns, for each tensor of `wanted`, the index of the tensor at that place in `traced`.

    Returns `None` if the structures differ. Equal structures can have different indexes, because
    the strides of `x` decide whether `(x, x.contiguous())` is one tensor or two.
    """
    found: dict[Any, Any] = {}

    def match(one: Node | None, other: Node | None) -> bool:
        if one is None or other is None:
            return one is other
        if one.kind == other.kind == "tensor":
            found.setdefault(one.value, other.value)
            return True
        if other.kind == "size":
            return one.kind == "constant" and type(one.value) is int
        shapes = [(n.kind, repr(n.value), n.names, len(n.items)) for n in (one, other)]
        parts = zip((*one.items, one.contents), (*other.items, other.contents), strict=False)
        return shapes[0] == shapes[1] and all(match(*pair) for pair in parts)

    return [found[index] for index in sorted(found)] if match(wanted, traced) else None


def _restored(cls: type, attributes: dict[str, Any], contents: Any) -> Any:
    """Creates an object without running its class's code, whose work the graph has already done."""
    base: Any = object if contents is None else type(contents)
    result = base.__new__(cls, contents) if base is tuple else base.__new__(cls)
    if isinstance(contents, dict):
        for name, item in contents.items():
            base.__setitem__(result, name, item)
    elif base is list:
        list.extend(result, contents)
    slots = slot_names(cls)
    for name, item in attributes.items():
        if name in slots:
            object.__setattr__(result, name, item)
        else:
            vars(result)[name] = item
    return result


def _refusal(value: object, reason: str) -> ModelFault:
    return ModelFault(f"it returns a {type(value).__name__}, which {reason}", try_blocks=True)


def _is_plain(cls: type) -> bool:
    """Whether an instance can be rebuilt from its attributes and its items alone."""
    native = {base for base in cls.__mro__ if not is_python_class(base)}
    has_identity = issubclass(cls, enum.Enum) or hasattr(cls, "__del__")
    return cls is not object and native <= {object, *_CONTAINERS.values()} and not has_identity


def _name_of(value: object) -> str | None:
    """Returns the name of a dtype, device or class. A device's index is left out."""
    if isinstance(value, torch.dtype):
        return str(value).replace(".", ":")
    if isinstance(value, torch.device):
        return value.type
    name = isinstance(value, type) and f"{value.__module__}:{value.__qualname__}"
    return name if name and _find_class(name) is value else None


def _named(name: str, tensors: Sequence[torch.Tensor]) -> object:
    if ":" not in name:
        return next((t.device for t in tensors if t.device.type == name), torch.device(name))
    if isinstance(found := _find(name), type | torch.dtype):
        return found
    raise Unsupported(f"the output class {name} is not imported")


def _find_class(name: str) -> type | None:
    return found if isinstance(found := _find(name), type) else None


def _find(name: str) -> object:
    """Looks up `module:name` in modules already imported, so that a cache can't cause an import."""
    module_name, _, path = name.partition(":")
    found: Any = sys.modules.get(module_name)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found
