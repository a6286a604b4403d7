"""Turns the state that a call leaves behind, such as a cache of features, into graph outputs.

The state that a call reads is already among its inputs. What it writes is found by running a copy.
The graph returns that beside the output, and `write_back` puts it into the caller's own objects. A
holder is a dict or list that a call may write to, and its address is its path.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.results.outputs import Changed
from warmpipe.graph.torch_compat import internals

Change = tuple[str, Any, Any] | tuple[str, int]
"""(address, key, new value) for a write, or (address, length) for a list that was cut short."""

_OF_MODULE = "self."


def of_module(holders: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a module's holders their addresses: "self." and the path. Arguments have no prefix."""
    return {_OF_MODULE + path: holder for path, holder in holders.items()}


class StateWatch:
    """Finds what a run writes to some dicts and lists.

    A call may change its arguments in any way except deleting a key. In the module it may only fill
    empty places with tensors. A module that changed at every call would need a new graph each time.
    """

    def __init__(self, holders: Mapping[str, Any]) -> None:
        self._saved = [(address, holder, _items(holder)) for address, holder in holders.items()]

    def with_changes(self, output: object) -> object:
        """Undoes the allowed changes and returns them with the output. It leaves any others."""
        changes: list[Change] = []
        for address, holder, before in self._saved:
            found = [*_changes(address, holder, before)]
            changes += found
            if found and isinstance(holder, list):
                holder[:] = before.values()
                continue
            for _, key, *_ in found:
                holder.update({key: before[key]}) if key in before else holder.pop(key)
        return Changed(output, tuple(changes)) if changes else output


def paths_written_in_module(output: object) -> list[str]:
    """Returns the paths of the places in the module that a run wrote to."""
    changes = output.changes if isinstance(output, Changed) else ()
    paths = (f"{address}.{key}" for address, key, *_ in changes if address.startswith(_OF_MODULE))
    return [path.removeprefix(_OF_MODULE).lstrip(".") for path in paths]


def write_back(output: object, call: Call) -> object:
    """Puts a run's changes into the call's own objects, and returns what the caller gets."""
    if not isinstance(output, Changed):
        return output
    holders = call.arguments.walker.holders
    if paths_written_in_module(output):
        walker = call.fingerprint.conventions.walker()
        walker.walk_root(call.module, call.fingerprint.forward)
        holders = holders | of_module(walker.holders)
    apply(output, holders)
    return output.output


def apply(changed: Changed, holders: Mapping[str, Any]) -> None:
    for address, key, *value in changed.changes:
        holder = holders[address]
        if not value:
            del holder[key:]
        elif isinstance(holder, list) and key == len(holder):
            holder += value
        else:
            holder[key] = value[0]


def _items(holder: Any) -> dict[Any, Any]:
    return dict(enumerate(holder) if isinstance(holder, list) else holder)


def _changes(address: str, holder: Any, before: dict[Any, Any]) -> Iterator[Change]:
    now, is_list = _items(holder), isinstance(holder, list)
    written = {key: value for key, value in now.items() if before.get(key, ...) is not value}
    if address.startswith(_OF_MODULE):
        fills = {
            key: value
            for key, value in written.items()
            if before.get(key) is None and any(map(torch.is_tensor, internals.leaves(value)))
        }
        does_more = len(now) != len(before) or len(fills) != len(written)
        written = {} if is_list and does_more else fills
    elif is_list and len(now) < len(before):
        yield address, len(now)
    elif not is_list and list(now)[: len(before)] != list(before):
        return
    for key, value in written.items():
        yield address, key, value
