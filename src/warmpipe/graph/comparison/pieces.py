"""Cuts tensors into views that are small enough to compute with when memory is nearly full."""

import itertools
from collections.abc import Iterator, Mapping

import torch

MOST_ELEMENTS = 1 << 18
"""Limits memory: a comparison takes up to about 130 bytes for each complex element of a piece."""

MOST_COPIED_BYTES = 128 << 20
"""A comparison copies, or makes up, only so much of a call's tensors. A UNet's call has less."""


def of(*tensors: torch.Tensor, most: int = MOST_ELEMENTS) -> Iterator[tuple[torch.Tensor, ...]]:
    """Yields matching views of tensors of one shape. Together they cover each element once."""
    first = tensors[0]
    if first.numel() <= most:
        yield tensors
    elif len(first) == 1:
        yield from of(*(tensor[0] for tensor in tensors), most=most)
    else:
        rows = max(1, most // first[0].numel())
        for start in range(0, len(first), rows):
            yield from of(*(tensor[start : start + rows] for tensor in tensors), most=most)


def too_large(tensors: Mapping[str, torch.Tensor]) -> set[str]:
    """The names of those that are left once the smallest have used up `MOST_COPIED_BYTES`."""
    names = sorted(tensors, key=lambda name: tensors[name].nbytes)
    totals = itertools.accumulate(tensors[name].nbytes for name in names)
    return {name for name, total in zip(names, totals, strict=True) if total > MOST_COPIED_BYTES}


def every(step: int, tensor: torch.Tensor) -> torch.Tensor:
    """A view of every `step`th slice along a tensor's longest axis. A small tensor stays whole."""
    if step == 1 or tensor.numel() <= MOST_ELEMENTS:
        return tensor
    axis = tensor.shape.index(max(tensor.shape))
    return tensor[(*[slice(None)] * axis, slice(None, None, step))]
