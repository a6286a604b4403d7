"""Has a CPU graph read a large image only once, to find the statistics of a group norm.

In a channels-last image, a group is a few values of each pixel. Inductor would walk the whole image
for each group. Here it walks short runs of pixels for all channels, and then combines the runs.
"""

import math
from typing import Any

import torch
from torch._inductor import lowering
from torch.fx.experimental.symbolic_shapes import has_free_symbols

_aten: Any = torch.ops.aten

_FEWEST_ELEMENTS = 1 << 19  # A smaller image stays in the CPU's caches.
_LONGEST_RUN, _SHORTEST_RUN = 64, 16


def lowerings() -> dict[Any, Any]:
    return {_aten.var_mean.correction: _var_mean}


def _var_mean(
    groups: Any, axes: Any = None, *, correction: Any = None, keepdim: Any = False
) -> Any:
    """Takes `[batch, groups, channels, pixels]`. Returns `None` for any other reduction."""
    sizes = groups.get_size()
    is_of_norm = (len(sizes), axes, correction, keepdim) == (4, [2, 3], 0, True)
    if not is_of_norm or groups.get_dtype() != torch.float32 or has_free_symbols(sizes):
        return None
    run = math.gcd(int(sizes[3]), _LONGEST_RUN)
    if math.prod(sizes) < _FEWEST_ELEMENTS or run < _SHORTEST_RUN:
        return None

    batch, count, channels, pixels = sizes
    runs = lowering.view(groups, [batch, count * channels, pixels // run, run])
    runs = lowering.permute(runs, [0, 2, 1, 3])
    variances, means = (
        lowering.view(each, [batch, pixels // run, count, channels])
        for each in lowering.var_mean(runs, [3], correction=0)
    )
    mean = _mean_of_runs(means)
    offsets = lowering.sub(means, mean)
    variance = _mean_of_runs(lowering.add(variances, lowering.mul(offsets, offsets)))
    return lowering.view(variance, [batch, count, 1, 1]), lowering.view(mean, [batch, count, 1, 1])


def _mean_of_runs(values: Any) -> Any:
    """A second pass takes out the rounding errors of the first, which adds thousands of values."""
    rough = lowering.mean(values, [1, 3], True)
    return lowering.add(rough, lowering.mean(lowering.sub(values, rough), [1, 3], True))
