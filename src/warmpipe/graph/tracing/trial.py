"""Runs a call eagerly before it is traced, and stops before it could change anything.

A call that fails anyway then costs one step, not a whole trace. And whatever the code creates on
first use, such as a memoized table, is made of real tensors instead of the trace's fake ones.
"""

import contextlib
import copy
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warmpipe.errors import CompileError
from warmpipe.graph.call import Call
from warmpipe.graph.comparison import agreement
from warmpipe.graph.eager.numbers import NumberTable
from warmpipe.graph.eager.shadow import Shadow, StopRun, run_eagerly, side_effect
from warmpipe.graph.eager.timesteps import RunLog
from warmpipe.graph.errors import ModelFault
from warmpipe.graph.fingerprint import packed
from warmpipe.graph.results import outputs
from warmpipe.graph.torch_compat import internals
from warmpipe.graph.torch_compat.torch_versions import CompileFriendlyMode
from warmpipe.system import signals

Storages = weakref.WeakSet[torch.UntypedStorage]


def attempt(call: Call, log: RunLog | None = None) -> Storages:
    """Runs the trial. Raises `BadMoment` if this call can't be used to check a graph.

    Returns the storages that were computed from the weights or arguments, and are still alive.
    """
    shadow = Shadow(call)
    tensors = shadow.arguments.tensors
    guard = _WriteGuard(call.named_inputs())
    forbidding = shadow.forbidding_side_effects(NumberTable(call.request.numbers))
    # Export will find the side effect again, and can also tell for which numbers it occurs.
    with contextlib.suppress(StopRun, ModelFault), forbidding:
        with _NoAssignments(guard), guard:
            output = run_eagerly(partial(log.record, shadow.run) if log else shadow.run)
        agreement.require_comparable(outputs.flatten(output)[1], tensors.values())
    if guard.unseen_by_export:
        raise copy.copy(guard.unseen_by_export)  # The guard must not hold its traceback.
    return guard.derived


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
    """Stops the run before a random number, a collective, or a write to memory it did not make."""

    def __init__(self, inputs: Iterable[tuple[str, torch.Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.derived = Storages()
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
        if is_operator and "c10d" in func.namespace:  # Other ranks may not be building.
            self.unseen_by_export = ModelFault(f"it communicates with other ranks ({func.name()})")
            raise StopRun
        written = internals.written_arguments(func, args, kwargs) if is_operator else []
        for storage in _storages(written):
            if storage not in self._made:
                # Export only notices writes to its inputs, and batch norm does not declare its own.
                name = self._inputs.get(storage, "a tensor that it does not hold")
                if storage not in self._inputs or "_norm" in str(func):
                    self.unseen_by_export = side_effect(name)
                raise StopRun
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
