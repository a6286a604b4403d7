"""accelerate's hook on a component, which moves the weights before a graph is chosen."""

from collections.abc import Container

import torch

from warmpipe.graph.passthrough import Forward, see_through

HOOK = "_hf_hook"
INNER_FORWARD = "_old_forward"


def forward_attribute(attributes: Container[str]) -> str:
    """The name under which a module's attributes have its own `forward`, inside that hook."""
    return INNER_FORWARD if HOOK in attributes and INNER_FORWARD in attributes else "forward"


def own_forward(module: torch.nn.Module) -> Forward:
    forward: Forward = see_through(getattr(module, forward_attribute(vars(module))))
    return forward


def is_offloaded(model: torch.nn.Module) -> bool:
    """Whether the model is moved to its device for each use, and so to new addresses."""
    hook = vars(model).get(HOOK)
    return hook is not None and getattr(hook, "offload", True)
