"""Exports the most general graph that a model allows, giving up what it must."""

from typing import Any

from msgspec.structs import replace

from warmpipe.graph.call import Call
from warmpipe.graph.faults import ModelFault
from warmpipe.graph.tracing import batches, reference
from warmpipe.graph.tracing.export import Exported, export
from warmpipe.keys.matching import differences


def trace(call: Call, *, dynamic: bool) -> Exported:
    name = reference.uploadable_timestep(call)
    if name is None:
        return _most_general(call, dynamic)
    # The graph takes it on the GPU, since a copy inside the graph would wait for the device.
    moved = {**call.arguments.named, name: call.arguments.tensors[name].to(call.device)}
    exported = _most_general(call.with_arguments(moved), dynamic)
    given = replace(exported.call.tensors[name], device="cpu")
    key = replace(exported.call, tensors={**exported.call.tensors, name: given})
    return Exported(exported.program, key, replace(exported.interface, uploads=[name]))


def _most_general(call: Call, dynamic: bool) -> Exported:
    if dynamic and batches.batch_size(call) == 1:
        try:
            exported = _sharing_timesteps(
                call, batches.with_batch(call, 2), [(True, _can_lift(call))]
            )
        except ModelFault:
            pass
        else:
            if not differences(replace(call.request.key, call=exported.call), call.request):
                return exported
    # Run-time numbers go first, then dynamic sizes.
    lift = _can_lift(call)
    attempts = dict.fromkeys([(dynamic, lift), (dynamic, False), (False, lift), (False, False)])
    return _sharing_timesteps(call, {}, list(attempts))


def _can_lift(call: Call) -> bool:
    """Stand-ins must not get into the real module, which shared state could let them."""
    return bool(call.request.numbers) and not call.fingerprint.shares_state


def _sharing_timesteps(
    call: Call, overrides: dict[str, Any], attempts: list[tuple[bool, bool]]
) -> Exported:
    name = reference.shareable_timestep(call)
    if name is None:
        return _first_export(call, overrides, attempts)
    timestep = overrides.get(name, call.arguments.tensors[name])
    try:
        exported = _first_export(call, {**overrides, name: timestep.float()}, attempts)
    except ModelFault:
        if timestep.is_floating_point():
            raise
        return _first_export(call, overrides, attempts)
    if not reference.converts_exactly(call, name):
        return (
            exported if timestep.is_floating_point() else _first_export(call, overrides, attempts)
        )
    shared = replace(exported.call.tensors[name], dtypes=["float32", "int64"])
    key = replace(exported.call, tensors={**exported.call.tensors, name: shared})
    return Exported(exported.program, key, exported.interface)


def _first_export(
    call: Call, overrides: dict[str, Any], attempts: list[tuple[bool, bool]]
) -> Exported:
    """Each attempt says whether sizes are dynamic, and whether numbers are inputs."""
    *hopeful, last = attempts
    for dynamic, lift in hopeful:
        try:
            return export(call, overrides, dynamic=dynamic, lift=lift)
        except ModelFault as fault:
            if not (fault.try_blocks or dynamic):
                raise
    return export(call, overrides, dynamic=last[0], lift=last[1])
