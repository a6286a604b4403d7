"""Lets a run-time number pick a slice of a tensor, as a rank picks its share of a sequence.

Eager code gets a view, and the graph a copy. So the slice must only be read.
"""

from typing import Any

import torch

from warmpipe.graph.eager.numbers import RuntimeNumber
from warmpipe.graph.errors import ModelFault
from warmpipe.graph.torch_compat import internals
from warmpipe.keys import conditions

_SPLITS = ("chunk", "split", "tensor_split")


class Slices:
    """Traces `x.chunk(n)[i]`, `x.narrow(dim, i, n)` and `x[i : i + n]` for a run-time `i`."""

    def __init__(self) -> None:
        self._picked: list[torch.Tensor] = []
        self._versions: list[tuple[torch.Tensor, int]] = []

    def apply(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Calls one of those functions. For any other call it returns `NotImplemented`."""
        name, base = getattr(func, "__name__", ""), args[0] if args else None
        if type(base).__name__ != "FakeTensor":
            return NotImplemented
        if name in _SPLITS and not any(map(_is_number, internals.leaves((args, kwargs)))):
            dim = args[2] if len(args) > 2 else kwargs.get("dim", 0)
            return self._pieces(func(*args, **kwargs), args[0], dim)
        if name == "narrow" and [*map(type, args[1:])] == [int, RuntimeNumber, int]:
            return self._between(args[0], args[1], args[2], args[2] + args[3])
        if name == "__getitem__":
            return self._indexed(args[0], args[1] if type(args[1]) is tuple else (args[1],))
        return NotImplemented

    def require_only_read(self, results: list[torch.Tensor]) -> None:
        """Raises `ModelFault` if a view would have acted otherwise. The next try pins numbers."""
        copies = {tensor.untyped_storage() for tensor in self._picked}
        is_returned = any(result.untyped_storage() in copies for result in results if copies)
        if is_returned or any(internals.version(t) != old for t, old in self._versions):
            raise ModelFault("it changes or returns a slice that a number picks", try_blocks=True)

    def _pieces(self, pieces: Any, base: torch.Tensor, dim: int) -> Any:
        take = self._take

        # It is local, so that no output can be rebuilt as one.
        class Pieces(tuple[torch.Tensor, ...]):
            def __getitem__(self, index: Any) -> Any:
                size = pieces[0].shape[dim] if _is_number(index) else None
                is_even = size is not None and all(each.shape[dim] == size for each in pieces)
                is_whole = issubclass(index.__class__, int)
                if not (is_even and is_whole and 0 <= index < len(pieces)):
                    return pieces[index]
                return take(base, dim, index.tensor().long() * size, size)

        return Pieces(pieces)

    def _indexed(self, base: torch.Tensor, index: tuple[Any, ...]) -> Any:
        at = [i for i, each in enumerate(index) if not (each is ... or _is_everything(each))]
        if len(at) != 1 or type(part := index[at[0]]) is not slice or part.step is not None:
            return NotImplemented
        if not (_is_number(part.start) and _is_number(part.stop)):
            return NotImplemented
        from_end = any(each is ... for each in index[: at[0]])
        return self._between(base, at[0] - len(index) if from_end else at[0], part.start, part.stop)

    def _between(self, base: torch.Tensor, dim: int, start: Any, stop: Any) -> Any:
        length = conditions.evaluate((stop - start).expression, start.table.concrete)
        size = base.shape[dim]
        # Each comparison becomes a condition.
        if (
            type(length) is type(size) is int
            and stop - start == length
            and 0 <= start < stop <= size
        ):
            return self._take(base, dim, start.tensor().long(), length)
        return NotImplemented

    def _take(self, base: torch.Tensor, dim: int, start: torch.Tensor, length: Any) -> torch.Tensor:
        rows = torch.arange(length, device=base.device) + start.to(base.device)
        picked = base.index_select(dim, rows)
        self._picked.append(picked)
        self._versions += ((tensor, internals.version(tensor)) for tensor in (base, picked))
        return picked


def _is_number(value: object) -> bool:
    return type(value) is RuntimeNumber


def _is_everything(part: Any) -> bool:
    return type(part) is slice and part.start is part.stop is part.step is None
