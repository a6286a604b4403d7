"""The sizes at which to try a dynamic graph: the edges of what its conditions allow."""

import math
from collections.abc import Iterable, Mapping

import torch

from warmpipe.keys import conditions
from warmpipe.keys.conditions import Expression
from warmpipe.keys.key import CallKey, size_variable

Sizes = dict[str, float]

# A trial may be twice as large as the traced call, or this large.
_SMALL_SIZE, _SMALL_TENSOR = 64, 1 << 16


class Edges:
    """Finds sizes that a graph's key admits, starting from those of the traced call."""

    def __init__(self, key: CallKey, traced: Mapping[str, float]) -> None:
        self._key = key
        self._traced = dict(traced)
        sizes = [
            size_variable(name, axis)
            for name, tensor in key.tensors.items()
            for axis, size in enumerate(tensor.shape)
            if size is None
        ]
        equations = (c for c in key.conditions if c[0] == "==" and c[1] in sizes)
        self._tied = {name: value for _, name, value in equations}
        self.free = [name for name in sizes if name not in self._tied]

    def lowest(self, start: int = 1) -> Sizes:
        sizes = self._traced
        for name in self.free:
            sizes = self._first(sizes, name, range(start, int(sizes[name])))
        return sizes

    def highest(self, name: str) -> Sizes:
        """One size as high as it goes, or as is affordable, and the others at their lowest."""
        traced = int(self._traced[name])
        return self._first(self.lowest(2), name, range(max(2 * traced, _SMALL_SIZE), traced, -1))

    def excluding(self, sizes: Sizes) -> list[Expression]:
        """Conditions that keep a graph from the traced sizes' side on which these lie."""
        raised = [name for name in self.free if sizes[name] > self._traced[name]]
        lowered = [name for name in self.free if sizes[name] < self._traced[name]]
        return [["<=" if raised else ">=", name, self._traced[name]] for name in raised or lowered]

    def resized(self, tensors: Mapping[str, torch.Tensor], sizes: Sizes) -> dict[str, torch.Tensor]:
        """The tensors, cut or repeated. So indexes stay valid, and values stay typical."""
        resized = dict(tensors)
        for name in tensors:
            for axis, size in enumerate(self._shape(name, sizes)):
                tensor = resized[name]
                if size != tensor.shape[axis]:
                    picks = torch.arange(size, device=tensor.device) % tensor.shape[axis]
                    resized[name] = tensor.index_select(axis, picks)
        return resized

    def _first(self, sizes: Sizes, name: str, candidates: Iterable[int]) -> Sizes:
        trials = (self._completed(sizes | {name: size}) for size in candidates)
        return next(filter(self._is_possible, trials), sizes)

    def _completed(self, sizes: Sizes) -> Sizes:
        for name, value in self._tied.items():
            try:
                sizes[name] = conditions.evaluate(value, sizes)
            except ArithmeticError:
                sizes[name] = 0
        return sizes

    def _is_possible(self, sizes: Sizes) -> bool:
        for name in self._key.tensors:
            shape, traced = self._shape(name, sizes), self._shape(name, self._traced)
            if math.prod(shape) > max(2 * math.prod(traced), _SMALL_TENSOR):
                return False
        return all(conditions.holds(condition, sizes) for condition in self._key.conditions)

    def _shape(self, name: str, sizes: Sizes) -> list[int]:
        rank = len(self._key.tensors[name].shape)
        return [int(sizes[size_variable(name, axis)]) for axis in range(rank)]
