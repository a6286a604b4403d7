"""A first eager run of a call, which stops before it could change anything.

It finds the calls that fail anyway, at the price of a step and not of a trace. And what code makes
on first use, it now makes of real tensors, where the trace would leave stand-ins.
"""

import contextlib
import weakref
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from warmpipe.errors import CompileError
from warmpipe.graph.call import Call
from warmpipe.graph.comparison import agreement
from warmpipe.graph.eager.numbers import Ledger
from warmpipe.graph.eager.shadow import Shadow, run_eagerly, side_effect
from warmpipe.graph.eager.timesteps import Recorder
from warmpipe.graph.errors import ModelFault
from warmpipe.graph.fingerprint import packed
from warmpipe.graph.results import outputs
from warmpipe.graph.torch_compat import internals
from warmpipe.graph.torch_compat.torch_versions import ModeBesideCompile
from warmpipe.system import signals

Memories = weakref.WeakSet[torch.UntypedStorage]


class _Stop(BaseException):
    """The run has come to a side effect. No `except Exception` in the model may catch this."""


def attempt(call: Call, recorder: Recorder | None = None) -> Memories:
    """Raises `BadMoment` for a call that can't show whether a graph is right.

    Returns the memory that is still in use, and was computed from the weights or the arguments.
    """
    shadow = Shadow(call)
    tensors = shadow.arguments.tensors
    guard = _Guard(call.named_inputs())
    watching = shadow.forbidding_side_effects(Ledger(call.request.numbers))
    # Export finds the side effects again, and knows for which numbers they occur.
    with contextlib.suppress(_Stop, ModelFault), watching:
        with _NoAssignments(guard), guard:
            output = run_eagerly(partial(recorder.record, shadow.run) if recorder else shadow.run)
        agreement.require_comparable(outputs.flatten(output)[1], tensors.values())
    if guard.unseen_by_export:
        raise side_effect(guard.unseen_by_export)
    return guard.derived


def settles(call: Call) -> bool:
    """Whether a trial changes what the call reads outside its module.

    A package may import a module, or fill a table, on first use. A build saw it after that.
    """
    with contextlib.suppress(CompileError), signals.deferred():
        attempt(call)
    if has_changed := not call.fingerprint.readings.hold():
        call.fingerprint.readings.forget()
    return has_changed


class _Guard(ModeBesideCompile):
    """Stops at a write to memory that the run did not make, and at a random number."""

    def __init__(self, inputs: Iterable[tuple[str, torch.Tensor]]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.derived = Memories()
        self.unseen_by_export: str | None = None
        self._made = Memories()
        self._inputs = {tensor.untyped_storage(): name for name, tensor in inputs}

    def require_own(self, tensor: torch.Tensor) -> None:
        if packed.is_wrapper(tensor) or (
            tensor.layout == torch.strided and tensor.untyped_storage() not in self._made
        ):
            raise _Stop

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        signals.deliver()
        if any(map(packed.wraps, types)):
            return NotImplemented  # The wrapper goes first, and its own operations come here.
        if internals.draws_random_numbers(func, args, kwargs):
            raise _Stop
        is_plain = internals.is_operator(func)
        written = internals.written_arguments(func, args, kwargs) if is_plain else []
        for memory in _memories(written):
            if memory not in self._made:
                # Export counts the writes to inputs, where the operator declares them.
                name = self._inputs.get(memory, "a tensor that it does not hold")
                if memory not in self._inputs or "_norm" in str(func):
                    self.unseen_by_export = name
                raise _Stop
        read = _memories((args, kwargs))
        result = func(*args, **kwargs)
        is_literal = func is torch.ops.aten.lift_fresh.default
        new = [memory for memory in _memories(result) if is_literal or memory not in read]
        self._made.update(new)
        if any(memory in self._inputs or memory in self.derived for memory in read):
            self.derived.update([*new, *_memories(written)])
        return result


class _NoAssignments(TorchFunctionMode):
    """Stops at `weight.data = ...`, which is no operator."""

    def __init__(self, guard: _Guard) -> None:
        super().__init__()
        self._guard = guard

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") in ("__set__", "requires_grad_"):
            self._guard.require_own(args[0])
        return func(*args, **(kwargs or {}))


def _memories(values: object) -> list[torch.UntypedStorage]:
    tensors = (leaf for leaf in internals.leaves(values) if isinstance(leaf, torch.Tensor))
    return [tensor.untyped_storage() for tensor in tensors if tensor.layout == torch.strided]
