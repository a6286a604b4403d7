"""Values at which a rewrite that holds for ordinary numbers goes wrong."""

import torch


def _sprinkled(*values):
    def spoil(tensor):
        flat = tensor.flatten().clone()
        for place, value in enumerate(values):
            flat[place * 3 :: 7 * len(values)] = value(tensor) if callable(value) else value
        return flat.view(tensor.shape)

    return spoil


def _with_first_row(value):
    def spoil(tensor):
        spoiled = tensor.clone(memory_format=torch.contiguous_format)
        spoiled[(0,) * max(0, tensor.dim() - 1)] = value
        return spoiled

    return spoil


INF = float("inf")
EXTREMES = {
    "NaN": _sprinkled(float("nan")),
    "infinities": _sprinkled(INF, -INF),
    "large": _sprinkled(
        lambda t: torch.finfo(t.dtype).max / 2, lambda t: torch.finfo(t.dtype).min / 4
    ),
    "tiny": _sprinkled(lambda t: torch.finfo(t.dtype).tiny),
    "some zeros": _sprinkled(0.0, -0.0),
    "zeros": torch.zeros_like,
    "a masked row": _with_first_row(-INF),
}
