"""Notices that a module's tree, hooks or patches have changed, whatever its state does."""

import functools

import torch

from warmpipe.graph.fingerprint.snapshot import Snapshot, Watchlist
from warmpipe.graph.torch_compat import internals


def outline(root: torch.nn.Module) -> Snapshot:
    """It keeps the submodules alive, but not the root."""
    watched = Watchlist()
    for module in root.modules():
        attributes = vars(module)
        watched.objects.append(module)
        watched.containers += map(attributes.get, ("_modules", *internals.MODULE_HOOKS))
        for name in ("forward", "processor"):
            watched.readers.append(functools.partial(attributes.get, name))
    watched.hold_weakly(root)
    return Snapshot(watched)
