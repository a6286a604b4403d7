"""Gives a graph's outputs the strides and the aliasing that they have in eager code.

Callers depend on both. Seeded noise follows a tensor's strides, `.view` needs them, and a write to
a view reaches its base. A compiled library keeps neither, so they are read from an eager run.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, Literal

import torch

from warmpipe.graph.errors import ModelFault
from warmpipe.keys.encoding import Strict

Tensors = Sequence[torch.Tensor]

_WIDEST_ELEMENT = 16


class Placement(Strict, frozen=True, omit_defaults=True):
    """How to get one output: as the library's result, an input, a view of an input, or a copy."""

    kind: Literal["result", "input", "view", "copy"]
    of: int = 0
    """For an input or a view, the input's index. Copies with the same number share their memory."""
    shape: list[int] = []  # noqa: RUF012
    strides: list[int] = []  # noqa: RUF012
    offset: int = 0
    memory: int = 0
    """The size in bytes of a copy's storage, or 0 if it is unshared and has no offset."""


def describe(expected: Tensors, given: Tensors) -> list[Placement]:
    """Describes the memory of eager outputs, relative to each other and to the `given` inputs."""
    users = Counter(map(_memory_of, expected))
    memories = [*map(_memory_of, given)]

    def placement(tensor: torch.Tensor) -> Placement:
        for index, source in enumerate(given):
            if source is tensor:
                return Placement("input", index)
        _require_plain(tensor)
        memory, layout = _memory_of(tensor), (list(tensor.shape), list(tensor.stride()))
        offset = int(tensor.storage_offset())
        if starts := {
            i: int(given[i].storage_offset()) for i, m in enumerate(memories) if m == memory
        }:
            # Several weights may share a buffer. Take the last that starts at or before the view.
            base = min(starts, key=lambda i: (starts[i] > offset, -starts[i]))
            if given[base].dtype != tensor.dtype:
                raise ModelFault("it returns a view of an input in another dtype", try_blocks=True)
            return Placement("view", base, *layout, offset - starts[base])
        size = tensor.untyped_storage().nbytes() if users[memory] > 1 or offset else 0
        return Placement("copy", list(users).index(memory), *layout, offset, size)

    return [*map(placement, expected)]


def simplified(placements: list[Placement], results: Tensors, inputs: Tensors) -> list[Placement]:
    """Drops the copy for each result that the library already lays out as eager code does."""
    users = Counter(map(_memory_of, (*results, *inputs)))

    def is_needless(at: Placement, result: torch.Tensor) -> bool:
        matches = (list(result.stride()), result.storage_offset()) == (at.strides, 0)
        return at.kind == "copy" and not at.memory and matches and users[_memory_of(result)] == 1

    pairs = zip(placements, results, strict=True)
    return [Placement("result") if is_needless(at, result) else at for at, result in pairs]


def place(results: Tensors, placements: Sequence[Placement], inputs: Tensors) -> list[torch.Tensor]:
    """Returns the output tensors, each laid out as its placement says."""
    memories: dict[int, torch.Tensor] = {}

    def placed(result: torch.Tensor, at: Placement) -> torch.Tensor:
        if at.kind == "result":
            return result
        if at.kind == "input":
            return inputs[at.of]
        if at.kind == "view":
            base = inputs[at.of]
            return base.as_strided(at.shape, at.strides, base.storage_offset() + at.offset)
        like: dict[str, Any] = {"dtype": result.dtype, "device": result.device}
        if list(result.shape) != at.shape:  # The shape depends on data. Keep the order of axes.
            order = sorted(range(result.dim()), key=lambda axis: -at.strides[axis])
            return torch.empty_permuted(result.shape, order, **like).copy_(result)
        if not at.memory:
            return _filled(torch.empty_strided(at.shape, at.strides, **like), result)
        if at.of not in memories:
            size = at.memory + -at.memory % _WIDEST_ELEMENT
            memories[at.of] = torch.zeros(size, dtype=torch.uint8, device=result.device)
        memory = memories[at.of].view(result.dtype)
        return _filled(memory.as_strided(at.shape, at.strides, at.offset), result)

    return [placed(*pair) for pair in zip(results, placements, strict=True)]


def _memory_of(tensor: torch.Tensor) -> int:
    """Returns a number that is the same for tensors that share their memory."""
    return tensor.untyped_storage().data_ptr() or id(tensor)


def _filled(target: torch.Tensor, source: torch.Tensor) -> torch.Tensor:
    """Copies into a tensor that may be expanded, which `copy_` refuses."""
    if all(strides := target.stride()):
        return target.copy_(source)
    once = tuple(slice(None if stride else 1) for stride in strides)
    target[once].copy_(source[once])
    return target


def _require_plain(tensor: torch.Tensor) -> None:
    if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.is_conj():
        raise ModelFault("it returns a tensor that is not a plain, dense one", try_blocks=True)
    if vars(tensor) or tensor.grad_fn:
        raise ModelFault("it returns a tensor with attributes or gradients", try_blocks=True)
