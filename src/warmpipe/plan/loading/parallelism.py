"""Spreads a loaded pipeline over ranks, as a user's script would."""

from typing import Any
from unittest import mock

import torch

from warmpipe.errors import UsageError
from warmpipe.integrations.components import members
from warmpipe.integrations.plan_terms import Split
from warmpipe.plan.job import Technique
from warmpipe.plan.loading.setups import chosen_names


def spread(pipe: Any, split: Split) -> None:
    """Calls `enable_parallelism` on each denoiser. `torch.distributed` must be set up."""
    import diffusers

    if split.ranks > 1:
        return  # The factory has done it.
    if split.tensor > 1:
        kind = "TensorParallelConfig"
        degrees = {"tp_degree": split.tensor}
    else:
        kind = "ContextParallelConfig"
        degrees = {"ulysses_degree": split.ulysses, "ring_degree": split.ring}
    if not hasattr(diffusers, kind):
        raise UsageError(f"this version of diffusers has no {kind}. Upgrade it.")
    models: dict[str, Any] = members(pipe)
    count = max(1, torch.accelerator.device_count())
    for name in chosen_names(Technique("parallel"), models):
        # diffusers divides by the number of GPUs, also where there is none.
        with mock.patch.object(torch.accelerator, "device_count", lambda: count):
            models[name].enable_parallelism(config=getattr(diffusers, kind)(**degrees))
