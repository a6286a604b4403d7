"""Builds a graph for a call: trace it here, compile it in the child, check it against eager."""

import threading
import time

import torch
from msgspec.structs import replace

from warmpipe import conditions
from warmpipe.errors import CompileError
from warmpipe.graph import agreement
from warmpipe.graph.compiler import client
from warmpipe.graph.compiler.protocol import Job
from warmpipe.graph.failures import Disagreement, ModelFault
from warmpipe.graph.runner import Runner
from warmpipe.graph.state.call import Call
from warmpipe.graph.tracing import reference
from warmpipe.graph.tracing.export import Exported, export
from warmpipe.graph.tracing.shadow import Shadow
from warmpipe.key import CallKey, canonical
from warmpipe.matching import differences
from warmpipe.resolver import Built


class Build:
    """Making one needs the module as it is at the call. `finish` does not, and suits any thread."""

    def __init__(self, call: Call, *, dynamic: bool) -> None:
        started = time.monotonic()
        client.prepare(call.request.key.machine)  # It imports torch while we trace.
        self._exported = _trace(call, dynamic)
        shadow = Shadow(call)
        self._tensors = {name: t.detach().clone() for name, t in call.arguments.tensors.items()}
        self._weights = [weight.detach() for weight in call.weights]
        output, expected = reference.run_eagerly(shadow)
        if output != self._exported.interface.output:
            raise Disagreement("traced and eager code return different things")
        if not call.fingerprint.still_describes_module():
            raise CompileError("the module was changed while it was being traced")
        self._expected = [tensor.clone() for tensor in expected]
        self._request, self._device = call.request, call.device
        self._structure = call.fingerprint.structure
        dtypes = [
            *call.fingerprint.dtypes,
            *(t.dtype for t in (*expected, *self._tensors.values())),
        ]
        self._tolerance = agreement.tolerance(dtypes, call.request.key.call.switches)
        self._seconds = time.monotonic() - started

    def finish(self, cancelled: threading.Event | None = None) -> Built:
        started = time.monotonic()
        exported, wanted = self._exported, self._request.key
        job = Job(
            device=str(self._device),
            cpu_level=wanted.machine.cpu_level,
            switches=wanted.call.switches,
            tensors=exported.interface.tensors,
            dynamic=exported.call.dynamic,
        )
        try:
            package, assumed = client.compile_program(job, exported.program, cancelled)
        except ModelFault as fault:
            fault.conditions = exported.call.conditions
            raise
        key = replace(wanted, call=_with_conditions(exported.call, assumed))
        if found := differences(key, self._request):
            raise CompileError(f"the graph would not serve the call that it was built for: {found}")
        blobs = {
            "package": package,
            "interface": canonical(exported.interface),
            "structure": self._structure,
        }
        runner = Runner(key, blobs, self._device)
        try:
            actual = runner.run(self._tensors, self._request.numbers, self._weights)
        except RuntimeError as error:
            raise CompileError(f"the new graph failed to run: {error}") from error
        agreement.require_agreement(actual, self._expected, self._tolerance)
        return Built(key, blobs, self._seconds + time.monotonic() - started)


def _trace(call: Call, dynamic: bool) -> Exported:
    """The most general graph that the model allows."""
    name = reference.shareable_timestep(call)
    if name is None:
        return _export_loosely(call, {}, dynamic)
    timestep = call.arguments.tensors[name]
    try:
        exported = _export_loosely(call, {name: timestep.float()}, dynamic)
    except ModelFault:
        if timestep.is_floating_point():
            raise
        return _export_loosely(call, {}, dynamic)
    if not reference.converts_exactly(call, name):
        return exported if timestep.is_floating_point() else _export_loosely(call, {}, dynamic)
    shared = replace(exported.call.tensors[name], dtypes=["float32", "int64"])
    key = replace(exported.call, tensors={**exported.call.tensors, name: shared})
    return Exported(exported.program, key, exported.interface)


def _export_loosely(call: Call, overrides: dict[str, torch.Tensor], dynamic: bool) -> Exported:
    """Gives up run-time numbers, then dynamic sizes, where the model's code can't take them."""
    # Stand-ins must not get into the real module, which shared state could let them.
    lift = bool(call.request.numbers) and not call.fingerprint.shares_state
    attempts = list(
        dict.fromkeys([(dynamic, lift), (dynamic, False), (False, lift), (False, False)])
    )
    for sizes, numbers in attempts[:-1]:
        try:
            return export(call, overrides, dynamic=sizes, lift=numbers)
        except ModelFault as fault:
            if not (fault.try_blocks or sizes):
                raise
    return export(call, overrides, dynamic=False, lift=False)


def _with_conditions(call: CallKey, more: list[conditions.Expression]) -> CallKey:
    unique = {canonical(condition): condition for condition in (*call.conditions, *more)}
    return replace(call, conditions=[unique[text] for text in sorted(unique)])
