"""Spreads a loaded pipeline over ranks, as a user's script would."""

from typing import Any
from unittest import mock

import torch

from warmpipe.errors import UsageError
from warmpipe.integrations.components import members
from warmpipe.integrations.plan_terms import Layout
from warmpipe.plan.job import Technique
from warmpipe.plan.loading.setups import chosen_names


def spread(pipe: Any, layout: Layout) -> None:
    """Calls `enable_parallelism` on each denoiser. `torch.distributed` must be set up."""
    import diffusers

    if layout.ranks > 1:
        return  # The factory has done it.
    if layout.tensor > 1:
        kind = "TensorParallelConfig"
        degrees = {"tp_degree": layout.tensor}
    else:
        kind = "ContextParallelConfig"
        degrees = {"ulysses_degree": layout.ulysses, "ring_degree": layout.ring}
    if not hasattr(diffusers, kind):
        raise UsageError(f"this version of diffusers has no {kind}. Upgrade it.")
    models: dict[str, Any] = members(pipe)
    count = max(1, torch.accelerator.device_count())
    for name in chosen_names(Technique("parallel"), models):
        # diffusers divides by the number of GPUs, also where there is none.
        with mock.patch.object(torch.accelerator, "device_count", lambda: count):
            models[name].enable_parallelism(config=getattr(diffusers, kind)(**degrees))
