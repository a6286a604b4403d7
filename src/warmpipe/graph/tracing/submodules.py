"""Labels each operation with the submodule calls it ran in, so the compiler finds equal blocks."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from warmpipe.graph.torch_compat import internals

_SAVED = "custom"  # The only key of a node's `meta` under which a saved program keeps our data.
_CALLS = "warmpipe_calls"


def label_calls_in(root: torch.nn.Module) -> None:
    """Makes the submodules label the operations that they run. `root` must be a copy."""
    numbers = itertools.count()
    for layer in itertools.islice(root.modules(), 1, None):
        if next(layer.children(), None) is not None:
            vars(layer)[internals.CALL_SLOT] = functools.partial(_call, layer, numbers)


def pop_labels(node: torch.fx.Node) -> list[int]:
    """Removes a node's labels, and returns the numbers of the submodule calls that it ran in."""
    calls: list[int] = node.meta.get(_SAVED, {}).get(_CALLS, [])
    if calls:
        node.meta[_SAVED] = {key: v for key, v in node.meta[_SAVED].items() if key != _CALLS}
    return calls


def _call(layer: torch.nn.Module, numbers: Iterator[int], /, *args: Any, **kwargs: Any) -> Any:
    mode: Any = get_proxy_mode()
    nodes = mode.tracer.graph.nodes if mode else ()
    before = next(iter(reversed(nodes)), None)
    output = internals.call_with_hooks(layer, *args, **kwargs)
    number = next(numbers)
    for node in itertools.takewhile(lambda node: node is not before, reversed(nodes)):
        saved = node.meta.get(_SAVED, {})
        node.meta[_SAVED] = saved | {_CALLS: [*saved.get(_CALLS, ()), number]}
    return output
