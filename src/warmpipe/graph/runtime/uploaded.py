"""Keeps a GPU's copies of the weights that lie on the CPU, and renews one if its values change."""

from typing import NamedTuple

import torch
from torch.utils.weak import WeakIdKeyDictionary

from warmpipe.graph.results.interface import Tensors
from warmpipe.graph.torch_compat import internals


class _Copies(NamedTuple):
    on_cpu: torch.Tensor
    on_gpu: torch.Tensor


class UploadedWeights:
    """The copies for one graph. Each lasts as long as its weight does."""

    def __init__(self, indexes: list[int], device: torch.device) -> None:
        self._indexes, self._device = indexes, device
        self._copies = WeakIdKeyDictionary()

    def among(self, weights: Tensors) -> Tensors:
        """Returns the weights, with each copy in place of its original."""
        if not self._indexes:
            return weights
        weights = [*weights]
        for index in self._indexes:
            weights[index] = self._on_gpu(weights[index])
        return weights

    def _on_gpu(self, weight: torch.Tensor) -> torch.Tensor:
        copies: _Copies | None = self._copies.get(weight)
        # Only the values show a write through `.data` or NumPy.
        if copies is None or not torch.equal(*map(internals.bits, (copies.on_cpu, weight))):
            on_cpu = internals.clone_with_strides(weight)
            flat = on_cpu.as_strided([internals.extent(on_cpu)], [1])
            # This copy waits until it is done, so any stream may read it.
            on_gpu = flat.to(self._device).as_strided(weight.shape, weight.stride())
            copies = self._copies[weight] = _Copies(on_cpu, on_gpu)
        copies.on_gpu.record_stream(torch.cuda.current_stream(self._device))
        return copies.on_gpu
