"""Chooses the sizes at which to test a dynamic graph: the edges of what its conditions allow."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from warmpipe.keys import conditions
from warmpipe.keys.conditions import Expression
from warmpipe.keys.key import CallKey, size_variable

Sizes = dict[str, float]

# A trial may be twice as large as the traced call, and may always reach these sizes.
_SMALL_SIZE, _SMALL_TENSOR = 64, 1 << 16


class Trial(NamedTuple):
    sizes: Sizes
    exclusions: list[Expression]
    """The conditions to add if the graph is wrong at these sizes, so that it never serves them."""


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

    def trials(self) -> list[Trial]:
        """Returns the sizes to try, in order: small ones, each size at its lowest, large ones.

        A failure narrows the key, so the caller must then make new `Edges` and ask again.
        """
        floor = self._lowered(self._traced, dict.fromkeys(self.free, 1))
        # At the floor some size in the graph is 1, which hides some faults and causes others.
        low = self._lowered(self._traced, {name: 2 * floor[name] for name in self.free})
        shrunk = [name for name in self.free if low[name] < self._traced[name]]
        trials = [Trial(low, [[">=", name, self._traced[name]] for name in shrunk])]
        floored = [name for name in self.free if floor[name] < low[name]]
        for name in floored:
            trials.append(Trial(self._lowered(low, {name: 1}), [[">=", name, low[name]]]))
        if len(floored) > 1:
            trials.append(Trial(floor, [["or", *([">", name, floor[name]] for name in floored)]]))
        for name in self.free:
            traced = int(self._traced[name])
            high = self._first_possible(low, name, range(max(2 * traced, _SMALL_SIZE), traced, -1))
            trials.append(Trial(high, [["<=", name, traced]]))
        return trials

    def resized(self, tensors: Mapping[str, torch.Tensor], sizes: Sizes) -> dict[str, torch.Tensor]:
        """Cuts or repeats the tensors to these sizes, which keeps indexes and values valid."""
        resized = dict(tensors)
        for name in tensors:
            for axis, size in enumerate(self._shape(name, sizes)):
                tensor = resized[name]
                if size != tensor.shape[axis]:
                    picks = torch.arange(size, device="cpu") % tensor.shape[axis]
                    resized[name] = tensor.index_select(axis, picks.to(tensor.device))
        return resized

    def _lowered(self, sizes: Sizes, least: Mapping[str, float]) -> Sizes:
        for name, start in least.items():
            sizes = self._first_possible(sizes, name, range(int(start), int(sizes[name])))
        return sizes

    def _first_possible(self, sizes: Sizes, name: str, candidates: Iterable[int]) -> Sizes:
        trials = (self._with_tied_sizes(sizes | {name: size}) for size in candidates)
        return next(filter(self._is_possible, trials), sizes)

    def _with_tied_sizes(self, sizes: Sizes) -> Sizes:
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
