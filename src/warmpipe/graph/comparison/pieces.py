"""Cuts tensors into views that are small enough to compute with when memory is nearly full."""

from collections.abc import Iterator

import torch

MOST_ELEMENTS = 1 << 18
"""Limits memory: a comparison takes up to about 130 bytes for each complex element of a piece."""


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
