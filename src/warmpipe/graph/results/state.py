"""Turns the state that a call leaves behind, such as a cache of features, into graph outputs.

The state that a call reads is already among its inputs. What it writes is found by running a copy.
The graph returns that beside the output, and `write_back` puts it into the caller's own objects. A
holder is a dict or list that a call may write to, and its address is its path. The tensors that a
call fills in place count as one more holder.
"""

import bisect
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch

from warmpipe.graph.call import Arguments, Call
from warmpipe.graph.containers import Contents
from warmpipe.graph.errors import BadMoment, ModelFault
from warmpipe.graph.results import outputs
from warmpipe.graph.results.outputs import Changed
from warmpipe.graph.torch_compat import internals

Change = tuple[str, Any, Any] | tuple[str, int]
"""(address, key, new value) for a write, or (address, length) for a list that was cut short."""

IN_PLACE = "<in place>"
"""The address of the arguments' tensors, which are written to by name."""

_OF_MODULE = "self."


def of_module(holders: Mapping[str, Any]) -> dict[str, Any]:
    """Gives a module's holders their addresses: "self." and the path. Arguments have no prefix."""
    return {_OF_MODULE + path: holder for path, holder in holders.items()}


class StateWatch:
    """Finds what a run writes to some dicts and lists.

    A call may change its arguments in any way except deleting a key. In the module it may only put
    tensors in the place of other tensors, or of nothing. A counter would need ever new graphs.
    """

    def __init__(self, holders: Mapping[str, Any]) -> None:
        self._saved = {address: Contents(holder) for address, holder in holders.items()}

    def undo(self) -> list[Change]:
        """Undoes the allowed changes, and returns them. It leaves any others."""
        changes: list[Change] = []
        for address, before in self._saved.items():
            now = before.now()
            found = [*_changes(address, before, now)]
            changes += found
            if before.has_keys:
                for _, key, *_ in found:
                    before.take_back(key, now.items[key])
            elif found:
                before.undo(now)
        return changes


def in_module(output: object) -> list[Change]:
    """Returns the changes that a run made to the module itself."""
    changes = output.changes if isinstance(output, Changed) else ()
    return [change for change in changes if change[0].startswith(_OF_MODULE)]


def layouts_in_module(output: object) -> dict[str, object]:
    """Returns the places in the module that a run wrote to, each with its tensors' layouts."""
    layouts = {}
    for address, key, *value in in_module(output):
        place = f"{address}.{key}".removeprefix(_OF_MODULE).lstrip(".")
        layouts[place] = internals.map_leaves(_layout, value)
    return layouts


def beside(
    output: object, changes: Iterable[Change], arguments: Arguments, written: Iterable[str]
) -> object:
    """Joins a run's output and its changes, which end with the tensors that it has filled."""
    given, changes = arguments.walker.holding, tuple(changes)
    if filled := {name: arguments.tensors[name] for name in written}:
        handed_on = outputs.flatten(Changed(output, changes, given))[1]
        memories = {tensor.untyped_storage() for tensor in handed_on}
        for name, tensor in filled.items():
            if tensor.untyped_storage() in memories:
                raise ModelFault(f"it writes to {name}, and hands on a view of it")
            changes += ((IN_PLACE, name, tensor.clone()),)
    is_plain = not (changes or (given and outputs.refers_to(output, given)))
    return output if is_plain else Changed(output, changes, given)


def addresses_in(traced: outputs.Node) -> set[object]:
    """Returns the addresses that a graph with this output writes to."""
    changes = traced.items[1].items if traced.kind == "changed" else []
    return {change.items[0].value for change in changes}


def holders_at(addresses: Iterable[object], call: Call) -> dict[str, Any]:
    """Returns the holders of the call's arguments, and those of its module at these addresses."""
    holders = {}
    if wanted := {each for each in addresses if str(each).startswith(_OF_MODULE)}:
        walker = call.fingerprint.conventions.walker()
        walker.walk_root(call.module, call.fingerprint.forward)
        holders = {at: it for at, it in of_module(walker.holders).items() if at in wanted}
    return holders | call.arguments.walker.holders


def require_own_memory(call: Call) -> None:
    """Raises `BadMoment` if a write to an element of a filled tensor would show anywhere else."""
    tensors = call.arguments.tensors
    spans = sorted(_span(tensor) for tensor in (*tensors.values(), *call.weights))
    furthest = [*itertools.accumulate((end for _, end in spans), max, initial=0)]
    for name in call.written:
        start, end = span = _span(tensors[name])
        index = bisect.bisect_left(spans, span)
        reaches_next = index + 1 < len(spans) and spans[index + 1][0] < end
        if start < end and (furthest[index] > start or reaches_next):
            raise BadMoment(f"it writes to {name}, which shares its memory with another input")
        if _overlaps_itself(tensors[name]):
            raise BadMoment(f"it writes to {name}, whose elements share their memory")


def write_back(output: object, call: Call) -> object:
    """Puts a run's changes into the call's own objects, and returns what the caller gets."""
    if not isinstance(output, Changed):
        return output
    holders = holders_at((change[0] for change in output.changes), call)
    call.has_had_effects = True
    apply(output.changes, holders | {IN_PLACE: call.arguments.tensors})
    return output.output


def apply(changes: Iterable[Change], holders: Mapping[str, Any]) -> None:
    for address, key, *value in changes:
        holder = holders[address]
        if address == IN_PLACE:
            fill(holder[key], *value)
        elif not value:
            del holder[key:]
        elif isinstance(holder, list) and key == len(holder):
            holder += value
        else:
            holder[key] = value[0]


def fill(tensor: torch.Tensor, values: torch.Tensor) -> None:
    """Writes in inference mode, which accepts every tensor. The model may have entered it too."""
    with torch.inference_mode():
        tensor.copy_(values)


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """The addresses of the tensor's storage. Two that NumPy has lent may overlap."""
    storage = tensor.untyped_storage()
    return storage.data_ptr(), storage.data_ptr() + storage.nbytes()


def _overlaps_itself(tensor: torch.Tensor) -> bool:
    reach = 0
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride <= reach:
            return bool(tensor.numel())
        reach += stride * (size - 1)
    return False


def _layout(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return str((value.dtype, value.shape, value.stride()))
    return value


def _is_state(old: object, new: object) -> bool:
    """Whether a module may replace the old value by the new: each is nothing, or has tensors."""
    return all(
        each is None or any(map(torch.is_tensor, internals.leaves(each))) for each in (old, new)
    )


def _changes(address: str, before: Contents, now: Contents) -> Iterator[Change]:
    """Yields the allowed changes to one holder. Of a list, it yields all or none."""
    old, new = before.items, now.items
    is_list = not before.has_keys
    written = before.written(now)
    if address.startswith(_OF_MODULE):
        fills = {key: value for key, value in written.items() if _is_state(old.get(key), value)}
        does_more = len(new) != len(old) or len(fills) != len(written)
        if is_list and does_more:
            return
        written = fills
    elif is_list and len(new) < len(old):
        yield address, len(new)
    elif not is_list and list(new)[: len(old)] != list(old):
        return
    for key, value in written.items():
        yield address, key, value
