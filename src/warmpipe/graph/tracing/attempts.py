"""Exports the most general graph that a model allows, giving up what it must."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from warmpipe.graph.call import Call
from warmpipe.graph.eager import timesteps
from warmpipe.graph.errors import ModelFault
from warmpipe.graph.tracing import batches, trial
from warmpipe.graph.tracing.export import Exported, export, require_working_tracer
from warmpipe.keys.matching import differences

Attempt = tuple[bool, bool]
"""Whether sizes are dynamic, and whether numbers are inputs."""


def trace(call: Call, *, dynamic: bool) -> Exported:
    """A `ModelFault` from here would come again in a fresh process."""
    timestep = timesteps.shareable(call)
    recorder = timesteps.Recorder(call, timestep) if timestep else None
    tracer = _Tracer(functools.partial(export, derived=trial.attempt(call, recorder)), recorder)
    try:
        return tracer.uploading_timestep(call, dynamic)
    except ModelFault as fault:
        # torch's own classes of error are about the program. Any other may be an accident.
        if fault.__cause__ is None or type(fault.__cause__).__module__.startswith("torch."):
            raise
    require_working_tracer()
    return tracer.uploading_timestep(call, dynamic)


class _Tracer:
    def __init__(self, export: Callable[..., Exported], trial: timesteps.Recorder | None) -> None:
        self._export, self._trial = export, trial

    def uploading_timestep(self, call: Call, dynamic: bool) -> Exported:
        name = timesteps.uploadable(call)
        if name is None:
            return self._most_general(call, dynamic)
        # The graph takes it on the GPU, since a copy inside the graph would wait for the device.
        moved = call.with_arguments({name: call.arguments.tensors[name].to(call.device)})
        exported = _taking(self._most_general(moved, dynamic), name, device="cpu")
        return exported._replace(interface=replace(exported.interface, uploads=[name]))

    def _most_general(self, call: Call, dynamic: bool) -> Exported:
        # Through state that the copy shares with the module, a number's stand-in could leak out.
        lift = bool(call.request.numbers) and not call.fingerprint.shares_state
        if dynamic and batches.batch_size(call) == 1:
            with contextlib.suppress(ModelFault):
                exported = self._sharing_timesteps(batches.with_batch(call, 2), [(True, lift)])
                if not differences(replace(call.request.key, call=exported.call), call.request):
                    return exported
        # Run-time numbers go first, then dynamic sizes.
        attempts = [(dynamic, lift), (dynamic, False), (False, lift), (False, False)]
        return self._sharing_timesteps(call, list(dict.fromkeys(attempts)))

    def _sharing_timesteps(self, call: Call, attempts: list[Attempt]) -> Exported:
        """Exports one graph for float32 and int64 timesteps, where the model treats them alike."""
        name = timesteps.shareable(call)
        if name is None:
            return self._first(call, attempts)
        timestep = call.arguments.tensors[name]
        try:
            exported = self._first(call.with_arguments({name: timestep.float()}), attempts)
        except ModelFault:
            if timestep.is_floating_point():
                raise
            return self._first(call, attempts)
        if timesteps.converts_exactly(call, name, self._trial):
            return _taking(exported, name, dtypes=["float32", "int64"])
        return exported if timestep.is_floating_point() else self._first(call, attempts)

    def _first(self, call: Call, attempts: list[Attempt]) -> Exported:
        *hopeful, last = attempts
        for dynamic, lift in hopeful:
            try:
                return self._export(call, dynamic=dynamic, lift=lift)
            except ModelFault as fault:
                if not (fault.try_blocks or dynamic):
                    raise
        return self._export(call, dynamic=last[0], lift=last[1])


def _taking(exported: Exported, name: str, **fields: Any) -> Exported:
    """The same program, with other fields in the key of one tensor."""
    tensors = exported.call.tensors | {name: replace(exported.call.tensors[name], **fields)}
    return exported._replace(call=replace(exported.call, tensors=tensors))
