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
    has_sums = kind == "flash" or given["compute_log_sumexp"]  # Ring attention needs them.
    tensors = (*results[:2], *map(given.get, ("query", "key", "value", "attn_bias")))
    target, sums, query, key, value, bias = map(operators.on_host, tensors)
    is_causal, scale = given.get("is_causal", False), given.get("scale")

    def work() -> None:  # A capture keeps this, so it must hold none of the device's tensors.
        scores = _scores(query, key, bias, is_causal, scale)
        values = value.float().repeat_interleave(query.shape[1] // value.shape[1], 1)
        target.copy_(torch.ops.aten._safe_softmax(scores, -1) @ values)
        if has_sums:
            sums.flatten(2)[..., : query.shape[2]] = scores.logsumexp(-1)  # One kernel pads them.

    streams.submit(streams.current(device), work)
    return tuple(results)


def _scores(query: Any, key: Any, bias: Any, is_causal: bool, scale: float | None) -> torch.Tensor:
    keys = key.float().repeat_interleave(query.shape[1] // key.shape[1], 1)
    scores = query.float() @ keys.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if bias is not None:
        scores = scores + bias
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    return scores
