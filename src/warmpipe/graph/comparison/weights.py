"""A call's weights as they were when it was made. A pipeline may cast or move them afterwards."""

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.eager.shadow import lasting
from warmpipe.graph.errors import Disagreement
from warmpipe.graph.results.interface import Tensors
from warmpipe.graph.torch_compat import internals


class TracedWeights:
    """It holds no GPU memory once the model has moved off."""

    def __init__(self, call: Call) -> None:
        weights = [lasting(call, weight) for weight in call.weights]
        self._tensors = [weight if weight.is_cuda else weight.detach() for weight in weights]
        self._layouts = [*map(_layout, weights)]
        self._stamps = self._stamp()

    def as_traced(self) -> Tensors:
        return [*map(_laid_out, self._tensors, self._layouts)]

    def bytes_moved(self) -> int:
        pairs = zip(self._tensors, self._layouts, strict=True)
        moved = (layout for tensor, layout in pairs if _layout(tensor) != layout)
        return sum(shape.numel() * dtype.itemsize for shape, _, dtype, _ in moved)

    def have_changed(self) -> bool:
        return self._stamp() != self._stamps

    def _stamp(self) -> list[int]:
        checksums = map(_checksum, map(_laid_out, self._tensors, self._layouts))
        return [*checksums, *map(internals.write_count, self._tensors)]


def stamp(tensor: torch.Tensor) -> tuple[int, int]:
    """A checksum and the write count. The count alone would miss a write through `.data`."""
    return _checksum(tensor), internals.write_count(tensor)


_Layout = tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]


def _layout(tensor: torch.Tensor) -> _Layout:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


def _laid_out(weight: torch.Tensor, layout: _Layout) -> torch.Tensor:
    tensor = weight.detach()
    if _layout(tensor) == layout:
        return tensor
    shape, strides, dtype, device = layout
    if tensor.shape != shape:
        raise Disagreement("a weight was resized while its graph was being built")
    return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(tensor)


def _checksum(weight: torch.Tensor) -> int:
    bits = internals.bits(weight)
    return int(bits.sum(dtype=bits.dtype))
