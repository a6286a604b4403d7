"""The fused attention kernels, which have no CPU twins. Their layouts are torch's meta kernels'."""

from collections import Counter
from functools import partial
from typing import Any

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._pytree import tree_map_only

from cuda_stand_in import operators, streams

calls: Counter[str] = Counter()
"""How often each kernel was launched."""


def operator(kind: str) -> Any:
    return getattr(torch.ops.aten, f"_scaled_dot_product_{kind}_attention").default


def install() -> None:
    for kind in ("flash", "efficient", "cudnn"):
        operators.replace(operator(kind).name(), partial(_attend, kind))


def _attend(kind: str, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    calls[kind] += 1
    names = [argument.name for argument in operator(kind)._schema.arguments]
    given = dict(zip(names, args, strict=False)) | kwargs
    with FakeTensorMode() as mode:
        layouts = operator(kind)(**tree_map_only(torch.Tensor, mode.from_tensor, given))
    device = given["query"].device
    results = tree_map_only(
        torch.Tensor,
        lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=device),
        layouts,
    )
    tensors = (results[0], *map(given.get, ("query", "key", "value", "attn_bias")))
    target, query, key, value, bias = map(operators.on_host, tensors)
    options = {"is_causal": given.get("is_causal", False), "scale": given.get("scale")}
    attend = partial(torch.nn.functional.scaled_dot_product_attention, **options)
    streams.submit(streams.current(device), lambda: target.copy_(attend(query, key, value, bias)))
    return tuple(results)
