"""Exports the most general graph that a model allows, and falls back to narrower ones."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from msgspec.structs import replace

from warmpipe.graph.call import Call
from warmpipe.graph.eager import timesteps
from warmpipe.graph.eager.shadow import with_tensors
from warmpipe.graph.errors import ModelFault
from warmpipe.graph.ranks import groups
from warmpipe.graph.tracing import trial
from warmpipe.graph.tracing.export import Exported, export, require_working_tracer
from warmpipe.keys.matching import differences

Attempt = tuple[bool, bool]
"""The options of one export: whether sizes are dynamic, and whether floats are inputs."""


def trace(call: Call, *, dynamic: bool) -> Exported:
    """Exports a call. It raises `ModelFault` only if a fresh process would fail as well."""
    timestep = timesteps.convertible_argument(call)
    log = timesteps.RunLog(call, timestep) if timestep else None
    tracer = _Tracer(functools.partial(export, trial=trial.attempt(call, log)), log)
    try:
        return tracer.trace(call, dynamic)
    except ModelFault as fault:
        # torch's own errors are about the model. Any other may be an accident, so try once more.
        if fault.__cause__ is None or type(fault.__cause__).__module__.startswith("torch."):
            raise
    require_working_tracer()
    return tracer.trace(call, dynamic)


class _Tracer:
    """Tries the exports of one call. Each method settles one choice, and calls the next."""

    def __init__(self, export: Callable[..., Exported], trial: timesteps.RunLog | None) -> None:
        self._export, self._trial = export, trial

    def trace(self, call: Call, dynamic: bool) -> Exported:
        name = timesteps.uploadable_argument(call)
        if name is None:
            return self._most_general(call, dynamic)
        # The runner uploads the timestep, since a copy inside the graph would wait for the device.
        moved = call.with_arguments({name: call.arguments.tensors[name].to(call.device)})
        exported = _with_tensor_key(self._most_general(moved, dynamic), name, device="cpu")
        return exported._replace(interface=replace(exported.interface, uploads=[name]))

    def _most_general(self, call: Call, dynamic: bool) -> Exported:
        # A number's stand-in could leak through state that the copy shares with the module.
        is_shared = call.fingerprint.shares_state or call.arguments.walker.code_reaches_holder
        lift = bool(call.request.numbers or groups.world()) and not is_shared
        if dynamic and _batch_size(call) == 1:
            # Inductor would compile a batch of 1 for that size alone. A graph for 2 or more also
            # serves 1, once it has agreed with eager code there.
            with contextlib.suppress(ModelFault):
                exported = self._for_both_dtypes(_with_batch_of_two(call), [(True, lift)])
                if not differences(replace(call.request.key, call=exported.call), call.request):
                    return exported
        # Give up floats as inputs first, and only then dynamic sizes.
        attempts = [(dynamic, lift), (dynamic, False), (False, lift), (False, False)]
        return self._for_both_dtypes(call, list(dict.fromkeys(attempts)))

    def _for_both_dtypes(self, call: Call, attempts: list[Attempt]) -> Exported:
        """Exports one graph for float32 and int64 timesteps, where the model treats them alike."""
        name = timesteps.convertible_argument(call)
        if name is None:
            return self._first_that_works(call, attempts)
        timestep = call.arguments.tensors[name]
        try:
            as_float = call.with_arguments({name: timestep.float()})
            exported = self._first_that_works(as_float, attempts)
        except ModelFault:
            if timestep.is_floating_point():
                raise
            return self._first_that_works(call, attempts)
        if timesteps.converts_exactly(call, name, self._trial):
            return _with_tensor_key(exported, name, dtypes=["float32", "int64"])
        return exported if timestep.is_floating_point() else self._first_that_works(call, attempts)

    def _first_that_works(self, call: Call, attempts: list[Attempt]) -> Exported:
        *earlier, last = attempts
        for dynamic, lift in earlier:
            try:
                return self._export(call, dynamic=dynamic, lift=lift)
            except ModelFault as fault:
                if not (fault.try_blocks or dynamic):
                    raise
        return self._export(call, dynamic=last[0], lift=last[1])


def _with_tensor_key(exported: Exported, name: str, **fields: Any) -> Exported:
    """Returns the same program, with these fields changed in the key of one tensor."""
    tensors = exported.call.tensors | {name: replace(exported.call.tensors[name], **fields)}
    return exported._replace(call=replace(exported.call, tensors=tensors))


def _batch_size(call: Call) -> int:
    """Returns the first size of the argument with the most dimensions, or 0 if all are scalars."""
    shapes = [tensor.shape for tensor in call.arguments.tensors.values() if tensor.dim()]
    return max(shapes, key=len)[0] if shapes else 0


def _with_batch_of_two(call: Call) -> Call:
    doubled = {
        name: torch.cat([tensor.detach()] * 2)
        for name, tensor in call.arguments.tensors.items()
        if tensor.shape[:1] == (1,)
    }
    return call.with_arguments(with_tensors(call.arguments, doubled))
