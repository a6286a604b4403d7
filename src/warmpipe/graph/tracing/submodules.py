"""Marks each operation of a program with the calls of submodules that it was made in.

The compiler finds the repeated blocks among these calls.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch

from warmpipe.graph.torch_compat import internals

_SAVED = "custom"  # The one place in a node's `meta` that a saved program keeps for others.
_CALLS = "warmpipe_calls"


def mark_calls_in(root: torch.nn.Module) -> None:
    """Changes the submodules of a copy, so that their calls mark what an export records."""
    numbers = itertools.count()
    for layer in itertools.islice(root.modules(), 1, None):
        if next(layer.children(), None) is not None:
            vars(layer)[internals.CALL_SLOT] = functools.partial(_call, layer, numbers)


def take(node: torch.fx.Node) -> list[int]:
    """Removes a node's marks, and returns the numbers of its calls."""
    calls: list[int] = node.meta.get(_SAVED, {}).get(_CALLS, [])
    if calls:
        node.meta[_SAVED] = {key: v for key, v in node.meta[_SAVED].items() if key != _CALLS}
    return calls


def _call(layer: torch.nn.Module, numbers: Iterator[int], /, *args: Any, **kwargs: Any) -> Any:
    mode = internals.recording_mode()
    nodes = mode.tracer.graph.nodes if mode else ()
    before = next(iter(reversed(nodes)), None)
    output = internals.call_with_hooks(layer, *args, **kwargs)
    number = next(numbers)
    for node in itertools.takewhile(lambda node: node is not before, reversed(nodes)):
        saved = node.meta.get(_SAVED, {})
        node.meta[_SAVED] = saved | {_CALLS: [*saved.get(_CALLS, ()), number]}
    return output
