"""Exports the most general graph that a model allows, giving up what it must."""

import contextlib
from typing import Any

from msgspec.structs import replace

from warmpipe.graph.call import Call
from warmpipe.graph.faults import ModelFault
from warmpipe.graph.tracing import batches, reference
from warmpipe.graph.tracing.export import Exported, export
from warmpipe.keys.matching import differences

Attempt = tuple[bool, bool]
"""Whether sizes are dynamic, and whether numbers are inputs."""


def trace(call: Call, *, dynamic: bool) -> Exported:
    name = reference.uploadable_timestep(call)
    if name is None:
        return _most_general(call, dynamic)
    # The graph takes it on the GPU, since a copy inside the graph would wait for the device.
    moved = call.with_arguments({name: call.arguments.tensors[name].to(call.device)})
    exported = _taking(_most_general(moved, dynamic), name, device="cpu")
    return exported._replace(interface=replace(exported.interface, uploads=[name]))


def _most_general(call: Call, dynamic: bool) -> Exported:
    # Through state that the copy shares with the module, a number's stand-in could leak out.
    lift = bool(call.request.numbers) and not call.fingerprint.shares_state
    if dynamic and batches.batch_size(call) == 1:
        with contextlib.suppress(ModelFault):
            exported = _sharing_timesteps(batches.with_batch(call, 2), [(True, lift)])
            if not differences(replace(call.request.key, call=exported.call), call.request):
                return exported
    # Run-time numbers go first, then dynamic sizes.
    attempts = dict.fromkeys([(dynamic, lift), (dynamic, False), (False, lift), (False, False)])
    return _sharing_timesteps(call, list(attempts))


def _sharing_timesteps(call: Call, attempts: list[Attempt]) -> Exported:
    """Exports one graph for float32 and int64 timesteps, where the model treats them alike."""
    name = reference.shareable_timestep(call)
    if name is None:
        return _first_export(call, attempts)
    timestep = call.arguments.tensors[name]
    try:
        exported = _first_export(call.with_arguments({name: timestep.float()}), attempts)
    except ModelFault:
        if timestep.is_floating_point():
            raise
        return _first_export(call, attempts)
    if reference.converts_exactly(call, name):
        return _taking(exported, name, dtypes=["float32", "int64"])
    return exported if timestep.is_floating_point() else _first_export(call, attempts)


def _first_export(call: Call, attempts: list[Attempt]) -> Exported:
    *hopeful, last = attempts
    for dynamic, lift in hopeful:
        try:
            return export(call, dynamic=dynamic, lift=lift)
        except ModelFault as fault:
            if not (fault.try_blocks or dynamic):
                raise
    return export(call, dynamic=last[0], lift=last[1])


def _taking(exported: Exported, name: str, **fields: Any) -> Exported:
    """The same program, with other fields in the key of one tensor."""
    tensors = exported.call.tensors | {name: replace(exported.call.tensors[name], **fields)}
    return exported._replace(call=replace(exported.call, tensors=tensors))
