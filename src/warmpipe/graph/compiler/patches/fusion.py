"""Adjusts which results of a GPU graph Inductor stores, and which it computes where they are used.

`tools/bench kernels` shows the effect. No result depends on it.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch._inductor import ir
from torch._inductor.ops_handler import OpCounterCSE

from warmpipe.graph.torch_compat.patching import for_speed

_NARROW = (torch.float16, torch.bfloat16)
_COSTLY = ("sin", "cos")
_JOINED = "masked"  # The operation by which a kernel reads one part of a concatenation.
_MANY_USES = 8


def prepare() -> None:
    for_speed(OpCounterCSE, "to_dtype", _not_counting_roundings)
    for_speed(ir.StorageBox, "should_realize_on_reuse", _storing_tables)


def drop_assertions(program: torch.fx.GraphModule) -> None:
    """Removes export's assertions of a tensor's dtype and device, which the trace has settled.

    Each one makes Inductor store its tensor, and so splits a kernel in two.
    """
    assertion = torch.ops.aten._assert_tensor_metadata.default
    for module in program.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in module.graph.find_nodes(op="call_function", target=assertion):
                module.graph.erase_node(node)
            module.recompile()


def _not_counting_roundings(count: Callable[..., Any]) -> Callable[..., Any]:
    """Inductor stores a result of over 30 operations, and each emulated rounding adds two."""

    def to_dtype(self: Any, value: Any, dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
        return value if dtype in _NARROW else count(self, value, dtype, *args, **kwargs)

    return to_dtype


def _storing_tables(decide: Callable[..., bool]) -> Callable[..., bool]:
    """Inductor may compute a rotary table again for each head of each block, even in float64."""

    def should_store(self: Any, users: int, **kwargs: Any) -> bool:
        if users > 1 and isinstance(self.data, ir.Pointwise):
            used = self.data.inner_fn_opcount().used_ops
            if any(name in used for name in _COSTLY) or (_JOINED in used and users >= _MANY_USES):
                return True
        return decide(self, users, **kwargs)

    return should_store
