"""Gives up on a module that keeps changing itself, and can't have a graph anyway."""

import copy

import torch

from warmpipe.errors import WarmpipeError
from warmpipe.graph.call import Call
from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint.outline import outline
from warmpipe.graph.fingerprint.snapshot import Snapshot

_PATIENCE = 4
_WALK, _TRACE = 1, 2
"""What a change costs the next call: describing the module again, or tracing it too."""


class Restlessness:
    """A step cache in a patched `forward` would have its module described, or traced, at each step.

    After a few, the last reason stands until the module's tree, hooks or patches change.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._wasted = 0
        self._standing: tuple[WarmpipeError, Snapshot] | None = None

    def raise_standing_reason(self) -> None:
        if standing := self._standing:
            if standing[1].holds():
                raise copy.copy(standing[0])
            self.forget()

    def note(
        self, module: torch.nn.Module, reason: WarmpipeError, call: Call | None, *, was_walked: bool
    ) -> None:
        """Takes a call that has just run in Python. It is `None` if it could not be described."""
        if call is None:
            self._wasted += _WALK * was_walked
        elif _is_unchanged(call):
            self._wasted = 0
        else:
            self._wasted += _TRACE
        if self._wasted >= _PATIENCE and self._standing is None:
            self._standing = reason, outline(module)


def _is_unchanged(call: Call) -> bool:
    try:
        return call.fingerprint.still_describes_module()
    except Unsupported:
        return False
