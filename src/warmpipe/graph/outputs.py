"""The shape of a module's return value, as data, so that it can be rebuilt around new tensors."""

import collections
import dataclasses
import sys
from collections.abc import Sequence
from typing import Any, Literal

import torch

from warmpipe.graph.faults import ModelFault, Unsupported
from warmpipe.keys.records import Record

_CONTAINERS: dict[type, Literal["tuple", "list", "dict", "ordered"]] = {
    tuple: "tuple",
    list: "list",
    dict: "dict",
    collections.OrderedDict: "ordered",
}


class Node(Record, frozen=True, omit_defaults=True):
    kind: Literal["tensor", "constant", "tuple", "list", "dict", "ordered", "record"]
    value: bool | int | float | str | None = None
    """A tensor's position among the graph's outputs, a constant, or a record's `module:class`."""
    names: list[str] = []  # noqa: RUF012
    items: list["Node"] = []  # noqa: RUF012


def flatten(output: Any, tensors: list[torch.Tensor]) -> Node:
    """Describes `output`, and appends its tensors to the list."""
    cls = type(output)
    if isinstance(output, torch.Tensor):
        if not any(output is known for known in tensors):
            tensors.append(output)
        return Node("tensor", next(i for i, known in enumerate(tensors) if known is output))
    if output is None or cls in (bool, int, str) or (cls is float and abs(output) < float("inf")):
        return Node("constant", output)
    if cls in (tuple, list):
        return Node(_CONTAINERS[cls], items=[flatten(item, tensors) for item in output])
    if cls in _CONTAINERS and all(type(name) is str for name in output):
        items = [flatten(item, tensors) for item in output.values()]
        return Node(_CONTAINERS[cls], names=list(output), items=items)
    name = f"{cls.__module__}:{cls.__qualname__}"
    if (names := _field_names(cls)) is None or _find_class(name) is not cls:
        raise ModelFault(f"it returns a {cls.__name__}, which can't be rebuilt", try_blocks=True)
    return Node("record", name, names, [flatten(getattr(output, n), tensors) for n in names])


def rebuild(node: Node, tensors: Sequence[torch.Tensor]) -> Any:
    if node.kind == "tensor":
        return tensors[int(node.value or 0)]
    if node.kind == "constant":
        return node.value
    items = [rebuild(item, tensors) for item in node.items]
    if node.kind in ("tuple", "list"):
        return tuple(items) if node.kind == "tuple" else items
    fields = dict(zip(node.names, items, strict=True))
    if node.kind in ("dict", "ordered"):
        return fields if node.kind == "dict" else collections.OrderedDict(fields)
    cls = _find_class(str(node.value))
    if cls is None or _field_names(cls) != node.names:
        raise Unsupported(f"the output class {node.value} is not imported, or has other fields")
    return cls(**fields)


def _field_names(cls: type) -> list[str] | None:
    if dataclasses.is_dataclass(cls):
        fields = dataclasses.fields(cls)
        return [field.name for field in fields] if all(field.init for field in fields) else None
    return list(cls._fields) if issubclass(cls, tuple) and hasattr(cls, "_fields") else None


def _find_class(name: str) -> type | None:
    """Looks only in modules that are imported already: a cache must not choose what to import."""
    module_name, _, path = name.partition(":")
    found: Any = sys.modules.get(module_name)
    for part in path.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None
