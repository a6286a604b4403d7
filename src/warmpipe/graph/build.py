"""Builds a graph for a call: trace it here, compile it in the child, check it against eager."""

import contextlib
import gc
import threading
import time
from collections.abc import Sequence

import torch
from msgspec.structs import replace

from warmpipe.errors import CompileError
from warmpipe.graph import agreement
from warmpipe.graph.call import Call
from warmpipe.graph.compiler import client
from warmpipe.graph.compiler.protocol import CompileJob
from warmpipe.graph.faults import Disagreement, ModelFault
from warmpipe.graph.machine import build_target
from warmpipe.graph.runner import Runner
from warmpipe.graph.tracing import attempts, batches, reference
from warmpipe.graph.tracing.shadow import Shadow
from warmpipe.keys import conditions
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Built
from warmpipe.keys.matching import differences
from warmpipe.keys.records import canonical


class _Weight:
    """A weight of the traced call. It keeps nothing on a GPU that the model has moved off it."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._tensor = weight if weight.is_cuda else weight.detach()
        self._layout = _layout(weight)

    def as_traced(self) -> torch.Tensor:
        tensor = self._tensor.detach()
        if _layout(tensor) == self._layout:
            return tensor
        shape, strides, dtype, device = self._layout
        if tensor.shape != shape:
            raise Disagreement("a weight was resized while its graph was being built")
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(tensor)


def _layout(tensor: torch.Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device


class _Example:
    """A call's inputs, and what eager code makes of them."""

    def __init__(self, call: Call) -> None:
        shadow = Shadow(call)
        self._tensors = {name: t.detach().clone() for name, t in shadow.arguments.tensors.items()}
        self._weights = [_Weight(weight) for weight in call.weights]
        self.output, expected = reference.run_eagerly(shadow)
        self._expected = [tensor.clone() for tensor in expected]
        self.request = call.request
        dtypes = call.fingerprint.dtypes | {t.dtype for t in (*expected, *self._tensors.values())}
        self._tolerance = agreement.tolerance(dtypes, call.request.key.call.switches)

    def check(self, key: Key, runner: Runner) -> None:
        if found := differences(key, self.request):
            raise CompileError(f"the graph would not serve the call that it was built for: {found}")
        try:
            weights = [weight.as_traced() for weight in self._weights]
            actual, _ = runner.run(self._tensors, self.request.numbers, weights)
        except RuntimeError as error:
            raise CompileError(f"the new graph failed to run: {error}") from error
        agreement.require_agreement(actual, self._expected, self._tolerance)


class GraphBuild:
    """The build of one call's graph.

    Making it traces the call, so the module must be as it was called. `finish` compiles and checks
    the graph, and may run later, in any thread.
    """

    def __init__(self, call: Call, *, dynamic: bool) -> None:
        started = time.monotonic()
        self._target = build_target(call.request.key.machine)
        client.prepare(self._target, str(call.device))  # It imports torch while we trace.
        self._exported = attempts.trace(call, dynamic=dynamic)
        self._example = _Example(call)
        if self._example.output != self._exported.interface.output:
            raise Disagreement("traced and eager code return different things")
        self._single = self._example if batches.batch_size(call) == 1 else None
        if self._exported.call.dynamic and batches.batch_size(call) > 1:
            with contextlib.suppress(Exception):  # The model takes no batch of 1.
                self._single = _Example(batches.with_batch(call, 1))
        if not call.fingerprint.still_describes_module():
            raise CompileError("the module was changed while it was being traced")
        self._device, self._structure = call.device, call.fingerprint.structure
        if call.device.type == "cuda":
            gc.collect()  # The tracer's garbage holds every weight.
        self._seconds = time.monotonic() - started

    def finish(self, cancelled: threading.Event | None = None) -> Built:
        started = time.monotonic()
        exported, wanted = self._exported, self._example.request.key
        job = CompileJob(
            device=str(self._device),
            cpu_level=self._target.cpu_level,
            recipe=wanted.recipe,
            switches=wanted.call.switches,
            tensors=exported.interface.tensors,
            dynamic=exported.call.dynamic,
        )
        try:
            package, reply = client.compile_program(job, exported.program, cancelled)
        except ModelFault as fault:
            fault.conditions = exported.call.conditions
            raise
        assumed = reply.conditions
        blobs = {
            "package": package,
            "interface": canonical(replace(exported.interface, capturable=reply.capturable)),
            "structure": self._structure,
        }
        key = self.key(assumed)
        runner = Runner(key, blobs, self._device)
        if self._single:
            with contextlib.suppress(CompileError):  # Then it serves larger batches only.
                wider = self.key(batches.allowing(assumed, self._single.request.variables))
                if self._single is not self._example:
                    self._single.check(wider, runner)
                key = wider
        self._example.check(key, runner)
        return Built(key, blobs, self._seconds + time.monotonic() - started)

    def key(self, assumed: Sequence[conditions.Expression] = ()) -> Key:
        """The graph's key, with the conditions of the trace and any that compiling added."""
        call = self._exported.call
        unique = {canonical(condition): condition for condition in (*call.conditions, *assumed)}
        ordered = [unique[text] for text in sorted(unique)]
        call = replace(call, conditions=ordered)
        return replace(self._example.request.key, call=call, machine=self._target)
