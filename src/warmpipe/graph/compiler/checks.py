"""Leaves each operator that can fail on a tensor's values to torch's own kernel.

Inductor's kernels throw inside a parallel region, which ends the process. They also take a negative
index from the end, where an embedding refuses it.
"""

from typing import Any

import torch
from torch._inductor import decomposition, lowering

_aten: Any = torch.ops.aten

_REFUSING_NEGATIVES = ("embedding", "index_select", "index_add", "index_copy")
# On a GPU these end in a device-side assertion, as eager code's do.
_CHECKING_ON_CPU = (
    *("index", "index_put", "index_put_", "gather", "take", "_assert_async"),
    *("scatter", "scatter_", "scatter_add", "scatter_add_", "scatter_reduce", "scatter_reduce_"),
)
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")


def keep_in_torch(device_type: str) -> None:
    for operator in _overloads(_REFUSING_NEGATIVES):
        for table in (decomposition.decompositions, decomposition.fast_random_decomps()):
            table.pop(operator, None)
        _fall_back(operator, lambda args: True)
    if device_type == "cpu":
        for operator in _overloads(_CHECKING_ON_CPU):
            _fall_back(operator, lambda args: True)
        for operator in _overloads(_DIVISIONS):
            _fall_back(operator, _divides_by_integers)


def check_classes(module: torch.fx.GraphModule) -> None:
    """Looks up the classes of each `one_hot`, which checks them only when it runs eagerly."""
    for node in module.graph.find_nodes(op="call_function", target=_aten.one_hot.default):
        classes, example = node.args[-1], node.meta["val"]
        if len(node.args) == 2 and classes != -1:
            with module.graph.inserting_before(node):
                call = module.graph.call_function
                table = call(_aten.arange.default, (classes,), {"device": example.device})
                node.update_arg(0, call(_looked_up, (table, node.args[0])))
    module.recompile()


def _looked_up(table: torch.Tensor, indexes: torch.Tensor) -> torch.Tensor:
    return torch.embedding(table[:, None], indexes).squeeze(-1)


def _overloads(names: tuple[str, ...]) -> list[Any]:
    packets = [getattr(_aten, name) for name in names]
    return [getattr(packet, name) for packet in packets for name in packet.overloads()]


def _fall_back(operator: Any, applies: Any) -> None:
    own = lowering.lowerings.get(operator)
    torchs = lowering.fallback_handler(operator, add_to_fallback_set=False)

    def lower(*args: Any, **kwargs: Any) -> Any:
        return (torchs if own is None or applies(args) else own)(*args, **kwargs)

    if own or operator.overloadpacket.__name__ in _REFUSING_NEGATIVES:
        lowering.lowerings[operator] = lower


def _divides_by_integers(args: Any) -> bool:
    tensors = [arg for arg in args[:2] if hasattr(arg, "get_dtype")]
    return hasattr(args[1], "get_dtype") and not any(
        tensor.get_dtype().is_floating_point for tensor in tensors
    )
