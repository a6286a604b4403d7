"""Packed weights: tensor subclasses that stand for a tree of plain tensors, as quantized ones do.

A wrapper has no memory, and computes with the tensors in its attributes. Any other packed weight
has its own bytes, and attributes that say how to read them. Offloading swaps the attributes at each
step, so they are compared by value, and reached afresh through the weight.
"""

import enum
import functools
import types
from collections.abc import Callable, Mapping, Set
from typing import Any, NamedTuple

import torch

from warmpipe.graph.ranks import groups
from warmpipe.graph.torch_compat import internals

PLAIN = (torch.Tensor, torch.nn.Parameter)
MAX_DEPTH = 8

_HEAP_TYPE = 1 << 9
_SIMPLE = frozenset({type(None), bool, int, float, str, torch.dtype, torch.Size})
_NO_RECORDS = (type, enum.Enum, torch.nn.Module, types.ModuleType, torch.SymInt, torch.SymFloat)


class Scheme(NamedTuple):
    """How a weight is packed."""

    name: str
    activations: torch.dtype | None = None
    """The dtype to which its layer rounds its inputs, if any."""


def is_wrapper(value: object) -> bool:
    return isinstance(value, torch.Tensor) and wraps(type(value))


def own_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """A plain tensor in the memory of a packed weight that is no wrapper."""
    return internals.with_class(tensor, torch.Tensor)


def parts(value: Any) -> Mapping[Any, Any] | None:
    """The parts of a packed weight, or of a value in it. `None` if it has no parts."""
    cls: type = type(value)
    read = _reader(cls)
    return read(value) if read else None


def outline(value: Any, skipped: Set[str], depth: int = MAX_DEPTH) -> object:
    """Describes a weight without its tensors. Two outlines are equal while nothing else changes."""
    cls: type = type(value)
    read = _reader(cls)
    if read is None:
        return cls, id(value) if issubclass(cls, torch.Tensor | torch.nn.Module) else value
    found: list[object] = [cls, wraps(cls) and internals.outer_layout(value)]
    for name, part in read(value).items() if depth else ():
        if name in skipped:
            continue
        if (kind := type(part)) in _SIMPLE:
            found += name, kind, part
        else:
            found += name, None if kind in PLAIN else outline(part, skipped, depth - 1)
    return found


def twin(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Copies a packed weight, and applies `convert` to each tensor and other leaf in it."""
    if (found := parts(value)) is None:
        return convert(value)
    cls: type = type(value)
    copies = {name: twin(part, convert) for name, part in found.items()}
    if cls in (list, tuple):
        return cls(copies.values())
    if cls is dict:
        return copies
    if groups.is_spread(cls):
        return groups.spread_like(value, copies)
    if isinstance(value, torch.Tensor):
        result = internals.empty_wrapper(value) if wraps(cls) else internals.with_class(value, cls)
    else:
        result = object.__new__(cls)
    vars(result).update(copies)
    return result


@functools.cache
def wraps(cls: type) -> bool:
    return hasattr(cls, "__tensor_flatten__") and internals.has_own_dispatch(cls)


@functools.cache
def _reader(cls: type) -> Callable[[Any], Mapping[Any, Any]] | None:
    if cls in (list, tuple):
        return lambda items: dict(enumerate(items))
    if cls is dict:
        return lambda mapping: mapping
    if groups.is_spread(cls):
        return groups.parts_of_spread
    if cls in PLAIN or issubclass(cls, _NO_RECORDS) or groups.is_distributed(cls):
        return None
    if issubclass(cls, torch.Tensor) and internals.has_own_dispatch(cls) and not wraps(cls):
        return None
    own = [base for base in cls.__mro__ if base not in torch.Tensor.__mro__]
    is_record = all(base.__flags__ & _HEAP_TYPE and not vars(base).get("__slots__") for base in own)
    is_data = issubclass(cls, torch.Tensor) or "__call__" not in dir(cls)
    return vars if own and is_record and is_data and cls.__dictoffset__ else None
