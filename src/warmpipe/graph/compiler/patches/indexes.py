"""Has torch's own kernels check each index and integer divisor, before a graph uses it.

Inductor's kernels throw inside a parallel region, which ends the process. They also take a negative
index from the end, where an embedding refuses it.
"""

from typing import Any

import torch
from torch._inductor import decomposition, lowering
from torch._inductor.fx_passes import reinplace

from warmpipe.graph.torch_compat.patching import original, refuse

_aten: Any = torch.ops.aten

_LOOK_UPS = (_aten.embedding.default, _aten.index_select.default)
# On a GPU these end in a device-side assertion, as eager code's do.
_ON_CPU = (
    *(_aten.index.Tensor, _aten.index_put.default, _aten.gather.default),
    *(_aten._assert_async.default, _aten._assert_async.msg),
)
# A library can't call these in torch with every kind of argument, so a look-up goes before them.
_WRITES = ("scatter", "scatter_add", "scatter_reduce", "index_add", "index_copy", "index_reduce")
_DIVISIONS = ("div", "divide", "floor_divide", "remainder", "fmod")


class LookUps:
    """Stops Inductor from generating the operators that read by an index, and proves that."""

    def __init__(self, device_type: str) -> None:
        self._operators = _LOOK_UPS + (_ON_CPU if device_type == "cpu" else ())
        tables = (
            original(decomposition, "decompositions"),
            original(decomposition, "fast_random_decomps")(),
        )
        # Inductor would not know that such a call returns its input, and would reuse that memory.
        in_place = original(reinplace, "inplaceable_ops")
        for operator in self._operators:
            for table in (*tables, in_place):
                table.pop(operator, None)
            original(lowering, "lowerings")[operator] = lowering.fallback_handler(operator, False)

    def prove(self, graph: Any) -> None:
        lowered = {node.target for node in graph.module.graph.nodes}
        left = {getattr(each, "op_overload", None) for each in graph.operations}
        decomposed = decomposition.select_decomp_table()
        for operator in self._operators:
            if operator in decomposed or (operator in lowered and operator not in left):
                refuse(f"generates {operator} by itself")
        if _aten.index_put.default in self._operators and _aten.index_put_.default in lowered:
            refuse(f"generates {_aten.index_put_.default} by itself")


def insert(program: torch.fx.GraphModule) -> None:
    """Passes the remaining indexes, and each divisor, through a look-up that rejects bad ones."""
    for module in program.modules():
        if isinstance(module, torch.fx.GraphModule):
            for node in list(module.graph.nodes):
                with module.graph.inserting_before(node):
                    _guard(node)
            module.recompile()


def _guard(node: Any) -> None:
    name = getattr(getattr(node.target, "overloadpacket", None), "__name__", "").rstrip("_")
    call, args = node.graph.call_function, node.args
    if name == "one_hot" and args[1:] not in ((), (-1,)):
        node.update_arg(0, call(_below, args))
    elif name in _WRITES:
        node.update_arg(2, call(_along, args[:3]))
    elif name in _DIVISIONS and all(map(_is_integer_on_cpu, (node, args[1]))):
        node.update_arg(1, call(_nonzero, (args[1],)))


def _is_integer_on_cpu(node: Any) -> bool:
    value = getattr(node, "meta", {}).get("val")
    if not isinstance(value, torch.Tensor):
        return False
    return value.device.type == "cpu" and not (value.is_floating_point() or value.is_complex())


def _below(indexes: torch.Tensor, size: int) -> torch.Tensor:
    table = torch.arange(size, dtype=indexes.dtype, device=indexes.device)
    return torch.embedding(table[:, None], indexes).squeeze(-1)


def _along(tensor: torch.Tensor, axis: int, indexes: torch.Tensor) -> torch.Tensor:
    return _below(indexes, tensor.shape[axis] if tensor.dim() else 1)


def _nonzero(divisor: torch.Tensor) -> torch.Tensor:
    return divisor + _below((divisor == 0).long(), 1).to(divisor.dtype)
