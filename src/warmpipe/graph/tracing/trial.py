"""Runs a call eagerly before it is traced, and stops before it could change anything.

A call that fails anyway then costs one step, not a whole trace. And whatever the code creates on
first use, such as a memoized table, is made of real tensors instead of the trace's fake ones.
"""

import contextlib
import copy
import weakref
from collections.abc import Container, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from warmpipe.errors import CompileError
from warmpipe.graph.call import Call
from warmpipe.graph.comparison import agreement
from warmpipe.graph.eager.numbers import NumberTable
from warmpipe.graph.eager.shadow import Shadow, StopRun, run_eagerly, side_effect
from warmpipe.graph.eager.timesteps import RunLog
from warmpipe.graph.errors import ModelFault, Unrepeatable
from warmpipe.graph.fingerprint import packed
from warmpipe.graph.ranks import groups, stand_ins
from warmpipe.graph.results import outputs, state
from warmpipe.graph.torch_compat import internals
from warmpipe.graph.torch_compat.torch_versions import CompileFriendlyMode
from warmpipe.system import signals

Storages = weakref.WeakSet[torch.UntypedStorage]


class Trial(NamedTuple):
    """What a trial has shown."""

    derived: Container[object] = ()
    """The storages that were computed from the weights or arguments, and are still alive."""
    communicates: bool = False
    """Whether the call makes collective calls, or may if it runs to its end."""


def attempt(call: Call, log: RunLog | None = None) -> Trial:
    """Runs the trial. Raises `BadMoment` if this call can't be used to check a graph.

    It notes in the call which tensors in its arguments, such as a KV cache's, it fills in place.
    """
    trial, stopped_at, _ = _attempt(call, log)
    if stopped_at in (held := _held_in_arguments(call)):
        call.written = frozenset(held.values())
        if log:
            log.steps.clear()
        trial, _, call.written = _attempt(call, log)
        state.require_own_memory(call)
    return trial


def _held_in_arguments(call: Call) -> dict[object, str]:
    """By storage, the names of the tensors in the arguments' lists, dicts and objects."""
    walker = call.arguments.walker
    holders = {*map(id, walker.holders.values())}
    held = (name for name, place in walker.tensors.items() if id(place.holder) in holders)
    return {call.arguments.tensors[name].untyped_storage(): name for name in held}


def _attempt(call: Call, log: RunLog | None) -> tuple[Trial, object, frozenset[str]]:
    """Also returns the storage that it stopped at, and which of `call.written` it wrote to."""
    shadow = Shadow(call)
    tensors = shadow.arguments.tensors
    copies = {name: tensors[name].untyped_storage() for name in call.written}
    guard = _WriteGuard(call.named_inputs(), copies)
    forbidding = shadow.forbidding_side_effects(NumberTable(call.request.numbers))
    is_cut_short = False
    with stand_ins.alone() as collectives:
        try:
            with forbidding:
                with _NoAssignments(guard), guard:
                    output = run_eagerly(partial(log.record, shadow.run) if log else shadow.run)
                agreement.require_comparable(outputs.flatten(output)[1], tensors.values())
                call.written_in_module = frozenset(each[0] for each in state.in_module(output))
        except Unrepeatable as fault:
            fault.conditions = [["==", groups.WORLD_SIZE, groups.world_size()]]
            raise
        except (StopRun, ModelFault):
            # Export finds the side effect again, and can tell for which numbers it occurs.
            is_cut_short = True
    if guard.unseen_by_export:
        raise copy.copy(guard.unseen_by_export)  # The guard must not hold its traceback.
    return (
        Trial(guard.derived, bool(collectives or (is_cut_short and groups.world()))),
        guard.stopped_at,
        frozenset(name for name, storage in copies.items() if storage in guard.written),
    )


def changes_readings(call: Call) -> bool:
    """Runs a trial, and returns whether that changed anything the call reads outside its module.

    A package may fill a table on first use. A cached graph's conditions expect the filled table.
    """
    with contextlib.suppress(CompileError), signals.deferred():
        attempt(call)
    if has_changed := not call.fingerprint.readings.hold():
        call.fingerprint.readings.forget()
    return has_changed


class _WriteGuard(CompileFriendlyMode):
    """Stops the run before a random number, or a write to memory it did not make."""

    def __init__(
        self,
        inputs: Iterable[tuple[str, torch.Tensor]],
        copies: Mapping[str, torch.UntypedStorage],
    ) -> None:
        """The run may also change the values of the `copies` of arguments."""
        super().__init__()  # type: ignore[no-untyped-call]
        self._copies = {storage: name for name, storage in copies.items()}
        self.derived = Storages(self._copies)
        self.written = Storages()
        self.stopped_at: object = None
        self.unseen_by_export: ModelFault | None = None
        self._made = Storages()
        self._inputs = {tensor.untyped_storage(): name for name, tensor in inputs}

    def has_made(self, tensor: torch.Tensor) -> bool:
        if packed.is_wrapper(tensor):
            return False
        return tensor.layout != torch.strided or tensor.untyped_storage() in self._made

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        signals.deliver()
        if any(map(packed.wraps, types)):
            return NotImplemented  # The wrapper runs first, and its inner operations come here.
        if internals.draws_random_numbers(func, args, kwargs):
            raise StopRun
        is_operator = internals.is_operator(func)
        written = internals.written_arguments(func, args, kwargs) if is_operator else []
        for storage in _storages(written):
            if storage in self._copies:
                if torch.Tag.inplace_view in func.tags:
                    self.unseen_by_export = side_effect(f"the shape of {self._copies[storage]}")
                    raise StopRun
            elif storage not in self._made:
                # Export only notices writes to its inputs, and batch norm does not declare its own.
                name = self._inputs.get(storage, "a tensor that it does not hold")
                if storage not in self._inputs or "_norm" in str(func):
                    self.unseen_by_export = side_effect(name)
                self.stopped_at = storage
                raise StopRun
            self.written.add(storage)
        read = _storages((args, kwargs))
        result = func(*args, **kwargs)
        is_literal = func is torch.ops.aten.lift_fresh.default
        new = [storage for storage in _storages(result) if is_literal or storage not in read]
        self._made.update(new)
        if any(storage in self._inputs or storage in self.derived for storage in read):
            self.derived.update([*new, *_storages(written)])
        return result


class _NoAssignments(TorchFunctionMode):
    """Stops the run at `weight.data = ...`, which is not an operator, so the guard misses it."""

    def __init__(self, guard: _WriteGuard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        assigns = getattr(func, "__name__", "") in ("__set__", "requires_grad_")
        if assigns and not self._guard.has_made(args[0]):
            raise StopRun
        return func(*args, **(kwargs or {}))


def _storages(values: object) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in internals.leaves(values) if isinstance(leaf, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
