"""Builds a call's graph: traces it, finds or compiles a library, and compares with eager code."""

import dataclasses
import functools
import logging
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Literal

import torch
from msgspec.structs import replace

from warmpipe.errors import CompileError, CorruptArtifact, StoreError
from warmpipe.graph.call import Call
from warmpipe.graph.comparison.edges import Edges, Sizes
from warmpipe.graph.comparison.example import Example
from warmpipe.graph.compiler import client, programs
from warmpipe.graph.compiler.protocol import CompileJob, CompileReply
from warmpipe.graph.device import gpu_memory, switches
from warmpipe.graph.device.machine import build_target
from warmpipe.graph.eager.reads import Reads
from warmpipe.graph.eager.shadow import Shadow
from warmpipe.graph.errors import (
    BadMoment,
    ChangedMeanwhile,
    DynamicFault,
    ModelFault,
    OutOfMemory,
    RangeNotCovered,
)
from warmpipe.graph.ranks import groups, stand_ins
from warmpipe.graph.results.interface import Form, Tensors
from warmpipe.graph.runtime.runner import Runner
from warmpipe.graph.tracing import attempts
from warmpipe.graph.tracing.export import Exported
from warmpipe.keys import ranges, retired
from warmpipe.keys.conditions import Expression, is_reading, variables
from warmpipe.keys.encoding import canonical
from warmpipe.keys.key import Key, Request
from warmpipe.keys.manifest import Blobs, Built, Found
from warmpipe.keys.matching import differences
from warmpipe.system import garbage
from warmpipe.system.toolchain import ToolFault

Idle = Callable[[], AbstractContextManager[None]]
Candidates = Callable[[str], Iterable[Found]]
"""Given a program's digest, returns the entries that may have its library."""
DeviceUse = Literal["build alone", "requests", "offloading"]
"""What else uses the device during a build. "offloading" is requests that move the weights."""

logger = logging.getLogger("warmpipe")


class GraphBuild:
    """The build of one call's graph.

    Making it traces the call, so the module must be as it was called. `finish` compiles and checks
    the graph, and may run later, in any thread. The graph serves the `needed` sizes too, or one of
    the two steps raises `RangeNotCovered`.
    """

    def __init__(
        self,
        call: Call,
        *,
        dynamic: bool,
        needed: ranges.Needed | None = None,
        device_use: DeviceUse = "build alone",
    ) -> None:
        started = time.monotonic()
        self._is_beside_requests = device_use != "build alone"
        self._call, self._target = call, build_target(call.request.key)
        self._exported = attempts.trace(call, dynamic=dynamic)
        self._needed = needed or {}
        self._readings: dict[str, int] = {}
        self._of_ranks = _rank_variables(self._exported, call)
        self._require_ranges(self.key())
        shadow = Shadow(call)
        reads = Reads(call)
        traced, conditions = self._exported.interface.output, self._exported.call.conditions
        example = Example(call, traced, conditions, shadow=shadow, watching=reads.watch_run())
        self._circumstances = self._exported.interface.circumstances(call)
        self._readings = reads.stable_digests(shadow)
        self._exported = _reading(self._exported, self._readings, reads.uses_memoized)
        self._exported.read_of_groups.update(reads.read_of_groups)
        self._exported = _among_ranks(self._exported, call, self._readings, example)
        self._of_ranks = _rank_variables(self._exported, call)
        self._example: Example | None = example
        self._bytes_of_a_call = gpu_memory.needed_by_a_call(call.device)
        # At a made-up size, a GPU kernel or a custom one may reach outside its buffers.
        checks_sizes = call.device.type == "cpu" and not self._exported.calls_custom
        self._shadow = shadow if self._exported.call.dynamic and checks_sizes else None
        """The module's copy, if a dynamic graph is to be compared at other sizes."""
        if self._exported.sized_by_data & example.views():
            raise ModelFault("it returns a view that depends on data", try_blocks=True)
        if not call.fingerprint.still_describes_module():
            raise BadMoment("the module was changed while it was being traced")
        if (
            device_use == "offloading"
        ):  # A check would have to keep the weights there, or upload them.
            self._call, self._example = dataclasses.replace(call, weights=[]), None
        self._checked: dict[str, Form] = {}
        self._seconds = time.monotonic() - started

    def finish(
        self,
        cancelled: threading.Event | None = None,
        idle: Idle = nullcontext,
        candidates: Candidates = lambda program: (),
    ) -> Built:
        """Compiles and checks the graph. Raises `DynamicFault` if an exact graph should be tried.

        One of the `candidates` spares the compile, if it has the same program. The compiler runs
        inside the context of `idle`, and needs no weight.
        """
        program = programs.digest(self._job(), self._exported.program)
        try:
            built = self._reused(program, candidates) or self._compiled(program, cancelled, idle)
        except (OutOfMemory, ToolFault):
            raise
        except CompileError as error:
            if not self._exported.call.dynamic or (cancelled and cancelled.is_set()):
                raise
            if self._needed:
                raise RangeNotCovered(f"no graph for the ranges in dynamic: {error}") from error
            raise DynamicFault(f"no dynamic graph: {error}") from error
        self._require_ranges(built.key)
        return built

    def _request(self) -> Request:
        """The call's request, with its readings as they were when it was traced."""
        return replace(self._call.request, readings=self._readings | self._of_ranks)

    def _require_ranges(self, key: Key) -> None:
        for gap in ranges.gaps(key.call, self._request().variables, self._needed):
            raise RangeNotCovered(
                f"no one graph covers the ranges in dynamic: this one needs {gap.cached}, and they "
                f"include {gap.field} = {gap.requested}. Narrow the range, or give it a step, "
                "as in (512, 1024, 64)."
            )

    def _reused(self, program: str, candidates: Candidates) -> Built | None:
        """Checks a library that was compiled from the same program, just as a new one."""
        for manifest, blobs, _ in candidates(program):
            try:
                if reply := programs.reply_for(blobs["package"], program):
                    key, own = self._checked_entry(blobs["package"], reply)
                    key = replace(key, machine=manifest.key.machine)
                    return Built(key, own, manifest.build_seconds, program, is_reused=True)
            except OutOfMemory:
                raise
            except (CompileError, CorruptArtifact, StoreError) as error:
                logger.info("can't reuse the library of %s: %s", manifest.id[:8], str(error))
                self._checked.clear()
        return None

    def _compiled(self, program: str, cancelled: threading.Event | None, idle: Idle) -> Built:
        """Compiles and checks. If that fails with shared blocks, it is repeated without."""
        started = time.monotonic()
        # No kernel reaches across a block's edge. On a GPU, that would add a tenth to the launches.
        is_on_cpu = self._call.device.type == "cpu"
        # Blocks are compared by the dtypes of the trace, which autocast may not keep.
        may_share = is_on_cpu and "autocast" not in self._call.request.key.call.switches
        package, reply = self._package(program, cancelled, idle, share_blocks=may_share)
        try:
            key, blobs = self._checked_entry(package, reply)
        except CompileError as error:
            if not reply.blocks_spared or isinstance(error, OutOfMemory):
                raise
            package, reply = self._package(program, cancelled, idle, share_blocks=False)
            key, blobs = self._checked_entry(package, reply)
        return Built(key, blobs, self._seconds + time.monotonic() - started, program)

    def _job(self) -> CompileJob:
        call, exported = self._call, self._exported
        return CompileJob(
            device=str(call.device),
            cpu_level=self._target.cpu_level,
            recipe=call.request.key.recipe,
            switches=call.request.key.call.switches,
            tensors=exported.interface.tensors,
            dynamic=exported.call.dynamic,
            share_blocks=False,
            is_beside_requests=self._is_beside_requests,
        )

    def _package(
        self, program: str, cancelled: threading.Event | None, idle: Idle, *, share_blocks: bool
    ) -> tuple[bytes, CompileReply]:
        exported = self._exported
        try:
            with idle():
                job = replace(self._job(), share_blocks=share_blocks, leave_free=self._make_room())
                package, reply = client.compile_program(job, exported.program, cancelled)
        except ModelFault as fault:
            fault.conditions = [c for c in exported.call.conditions if not is_reading(c)]
            raise
        return programs.with_origin(package, program, reply), reply

    def _make_room(self) -> int:
        """Frees memory for the compiler. Returns how many bytes of a GPU it must leave free."""
        garbage.return_free_memory()
        if (device := self._call.device).type != "cuda":
            return 0
        if not self._is_beside_requests:
            torch.cuda.empty_cache()
            return 0
        if not gpu_memory.can_spare(device, gpu_memory.CONTEXT_BYTES):
            raise OutOfMemory.of("compiling it beside the requests")
        return gpu_memory.needed_again(device)

    def _has_room_for(self, example: Example) -> bool:
        needed = self._bytes_of_a_call + example.bytes_needed()
        return not self._is_beside_requests or gpu_memory.can_spare(self._call.device, needed)

    def _checked_entry(self, package: bytes, reply: CompileReply) -> tuple[Key, Blobs]:
        """Compares the graph with eager code, and returns its key and its blobs.

        The key leaves out the sizes at which the two disagree. If the comparison would take memory
        that a request needs, or the weights have changed, it is left to the first call that is
        served.
        """
        call, key = self._call, self.key(reply.conditions)
        if found := differences(key, self._request()):
            raise CompileError(f"the graph would not serve the call that it was built for: {found}")
        interface = self._exported.interface
        is_alone = not (interface.communicates or interface.groups)
        interface = replace(interface, capturable=reply.capturable and is_alone)
        blobs = {"package": package, "interface": canonical(interface)}
        runner = Runner(key, blobs, call.device)
        if (example := self._example) and self._has_room_for(example):
            with suppress(ChangedMeanwhile):
                call.known_results[package] = self._check(example, runner, keeps_evidence=True)
                if self._shadow:
                    key = self._within_edges(key, runner, self._shadow, example)
        if not interface.borrows:
            blobs["interface"] = canonical(replace(interface, checked=self._checked))
        blobs["structure"] = call.fingerprint.structure
        return key, blobs

    def key(self, assumed: Sequence[Expression] = ()) -> Key:
        """The graph's key, with the conditions of the trace and any that compiling added."""
        call = self._exported.call
        key = replace(self._call.request.key, call=call, machine=self._target)
        needed = [*call.conditions, *assumed]
        if retired.needs_mark(key, self._call.fingerprint.structure):
            needed.append(retired.MARK)
        unique = {canonical(condition): condition for condition in needed}
        return replace(key, call=replace(call, conditions=[unique[t] for t in sorted(unique)]))

    def _within_edges(self, key: Key, runner: Runner, shadow: Shadow, traced: Example) -> Key:
        """Compares at the smallest and largest sizes, and narrows the key where the graph fails."""
        variables = self._request().variables
        # A pipeline may have cast or moved the module by now.
        call = shadow.take_weights(self._call, traced.weights())
        tried: list[Sizes] = []
        edges = Edges(key.call, variables)
        trials = edges.trials()
        while trial := next((each for each in trials if each.sizes not in tried), None):
            tried.append(trial.sizes)
            try:
                with switches.applied_to_thread(key.call.switches, self._call.device.type):
                    tensors = edges.resized(traced.tensors, trial.sizes)
                    if call.arguments.layout(tensors) + self._circumstances in self._checked:
                        continue
                    output, conditions = self._exported.interface.output, key.call.conditions
                    example = Example(
                        call, output, conditions, is_first=False, shadow=shadow, tensors=tensors
                    )
            except CompileError:
                continue  # Eager code fails there, as a call of that size will when it is checked.
            try:
                self._check(example, runner, keeps_evidence=False)
            except (OutOfMemory, ChangedMeanwhile):
                continue  # A call of that size will be checked.
            except CompileError:
                key = self.key([*key.call.conditions, *trial.exclusions])
                trials = Edges(key.call, variables).trials()
        return key

    def _check(self, example: Example, runner: Runner, *, keeps_evidence: bool) -> Tensors:
        try:
            run = functools.partial(runner.run, self._call)
            form, results = example.check(run, keeps_evidence=keeps_evidence)
        except ChangedMeanwhile:
            raise
        except BadMoment as error:
            raise CompileError(str(error)) from error.__cause__
        if runner.holds_for_all_dtypes(form):
            self._checked[example.layout + self._circumstances] = form
        return results


def _reading(exported: Exported, readings: dict[str, int], uses_memoized: bool) -> Exported:
    """Adds the conditions that each value which the call has read stays as it was."""
    conditions = [*exported.call.conditions, *(["==", *each] for each in readings.items())]
    interface = replace(exported.interface, borrows=exported.interface.borrows or uses_memoized)
    return exported._replace(
        call=replace(exported.call, conditions=conditions), interface=interface
    )


def _among_ranks(exported: Exported, call: Call, read: Iterable[str], example: Example) -> Exported:
    """Names the groups that the trace has used. Some are known only once the call is recorded."""
    readings, names = call.fingerprint.readings, []
    conditions = [*exported.call.conditions]
    if exported.groups or exported.read_of_groups:
        for name in read:
            readings.read(name)
    own = {n: g for n, g in readings.groups.items() if n.startswith(("self.", *read))}
    for group in exported.groups:
        found = [name for name, held in own.items() if held is group]
        if group is groups.world():
            found = [groups.WORLD]
        if not found:
            raise ModelFault("it uses a process group that it holds in no attribute or global")
        # The trace can't tell through which of several names the code has reached a group.
        first, *others = (groups.IDENTITY_OF + name for name in found)
        conditions += (["==", first, other] for other in others)
        names.append(found[0])
    if groups.BACK_END_OF in exported.read_of_groups and stand_ins.is_job_made_up():
        raise ModelFault("it asks for a process group's back end, which only the real job has")
    for aspect in exported.read_of_groups:
        asked = [*own, groups.WORLD] if aspect == groups.BACK_END_OF and groups.world() else own
        conditions += (["==", aspect + name, readings[aspect + name]] for name in asked)
    interface = replace(exported.interface, groups=names, communicates=bool(example.collectives))
    return exported._replace(
        call=replace(exported.call, conditions=conditions), interface=interface
    )


def _rank_variables(exported: Exported, call: Call) -> dict[str, int]:
    names = (name for condition in exported.call.conditions for name in variables(condition))
    return {name: call.fingerprint.readings[name] for name in filter(groups.is_variable, names)}
