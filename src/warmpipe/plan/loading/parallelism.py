"""Spreads a loaded pipeline over ranks, as a user's script would."""

from typing import Any
from unittest import mock

import torch

from warmpipe.errors import UsageError
from warmpipe.integrations.components import members
from warmpipe.integrations.conventions import CONVENTIONS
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
        if split.ring > 1:
            _require_sums(name, models[name])
        # diffusers divides by the number of GPUs, also where there is none.
        with mock.patch.object(torch.accelerator, "device_count", lambda: count):
            models[name].enable_parallelism(config=getattr(diffusers, kind)(**degrees))


def _require_sums(name: str, model: torch.nn.Module) -> None:
    """Ring attention needs the sums of each softmax, which the default back end does not return."""
    processors = (getattr(layer, "processor", None) for layer in model.modules())
    has_own = any(getattr(each, "_attention_backend", None) for each in processors)
    if not (has_own or "attention backend" in CONVENTIONS.switches()):
        raise UsageError(
            "ring attention needs another attention back end than the default. Name the one that "
            f"your program sets, as in --setup \"{name}.set_attention_backend('_native_cudnn')\"."
        )
