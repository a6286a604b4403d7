"""Gives up on a module that keeps changing itself, and that can't have a graph anyway."""

import contextlib

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.errors import Unsupported
from warmpipe.graph.fingerprint.snapshot import Snapshot, outline
from warmpipe.serving.misses.outcomes import InParts

_MOST_WASTED, _COST_OF_A_TRACE = 4, 2  # In fingerprints.


class WastedWork:
    """Counts how often a module in parts was fingerprinted or traced in vain.

    A step cache in a patched `forward` changes its module at every step, and would cause that for
    ever. This object holds the module's attributes, so it belongs to the module and not to
    `Refusals`, which may outlive it.
    """

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._wasted = 0
        self._given_up: tuple[InParts, Snapshot] | None = None

    def given_up(self) -> InParts | None:
        """The outcome that stands until the module's tree, hooks or patches change."""
        if given_up := self._given_up:
            if given_up[1].holds():
                return given_up[0]
            self.forget()
        return None

    def note(
        self, module: torch.nn.Module, outcome: InParts, call: Call | None, *, was_walked: bool
    ) -> None:
        """Notes a call that has run in parts. `call` is `None` if it could not be described."""
        if call is None:
            self._wasted += was_walked
        else:
            self._wasted = 0 if _is_unchanged(call) else self._wasted + _COST_OF_A_TRACE
        if self._wasted >= _MOST_WASTED and not self._given_up:
            self._given_up = outcome, outline(module)


def _is_unchanged(call: Call) -> bool:
    with contextlib.suppress(Unsupported):
        return call.fingerprint.still_describes_module()
    return False
