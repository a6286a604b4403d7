"""Lets one dynamic graph serve a batch of 1 as well as larger ones.

The compiler reasons about strides, where a size of 1 is special. Given a batch of 1 it assumes
just that, and given more it assumes more. So a graph is always compiled for 2 or more, and serves
1 once it has agreed with eager code there.
"""

from typing import Any

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.torch_compat import internals


def batch_size(call: Call) -> int:
    """The first size of the argument with the most dimensions, or 0 if none has any."""
    shapes = [tensor.shape for tensor in call.arguments.tensors.values() if tensor.dim()]
    return max(shapes, key=len)[0] if shapes else 0


def with_batch(call: Call, size: int) -> Call:
    """The call with that many copies of the first item of each batch."""
    batch = batch_size(call)

    def resize(value: Any) -> Any:
        is_batch = torch.is_tensor(value) and value.shape[:1] == (batch,)
        return torch.cat([value.detach()[:1]] * size) if is_batch else value

    return call.with_arguments(internals.map_leaves(resize, call.arguments.named))
