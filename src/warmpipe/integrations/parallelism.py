"""Spreads a loaded pipeline over ranks, as a user's script would, and reads that layout back."""

from typing import Any
from unittest import mock

import torch

from warmpipe.errors import UsageError
from warmpipe.integrations.components import members
from warmpipe.integrations.job import Layout, Technique
from warmpipe.integrations.setups import chosen_names


def spread(pipe: Any, layout: Layout) -> None:
    """Calls `enable_parallelism` on each denoiser. `torch.distributed` must be set up."""
    import diffusers

    if layout.ranks > 1:
        return  # The factory has done it.
    kind = "TensorParallelConfig" if layout.tensor > 1 else "ContextParallelConfig"
    if not hasattr(diffusers, kind):
        raise UsageError(f"this version of diffusers has no {kind}. Upgrade it.")
    degrees = {"ulysses_degree": layout.ulysses, "ring_degree": layout.ring}
    degrees = {"tp_degree": layout.tensor} if layout.tensor > 1 else degrees
    models: dict[str, Any] = members(pipe)
    count = max(1, torch.accelerator.device_count())
    for name in chosen_names(Technique("parallel"), models):
        # diffusers divides by the number of GPUs, also where there is none.
        with mock.patch.object(torch.accelerator, "device_count", lambda: count):
            models[name].enable_parallelism(config=getattr(diffusers, kind)(**degrees))


def layout_of(model: Any) -> Layout | None:
    """The layout that `enable_parallelism` has given a model, if any."""
    config = vars(model).get("_parallel_config")
    if context := getattr(config, "context_parallel_config", None):
        return Layout(ulysses=context.ulysses_degree, ring=context.ring_degree)
    tensor = getattr(config, "tensor_parallel_config", None)
    return Layout(tensor=tensor._mesh.size()) if tensor else None
