"""Exports a call as a program that takes every weight as an input, so it contains no weights."""

import io
import traceback
import types
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import torch
from msgspec.structs import replace
from torch.overrides import TorchFunctionMode

from warmpipe.errors import CompileError, WarmpipeError
from warmpipe.graph import operators
from warmpipe.graph.call import Call
from warmpipe.graph.device import gpu_memory
from warmpipe.graph.device.switches import dtype_name
from warmpipe.graph.eager import numbers
from warmpipe.graph.eager.shadow import Shadow, side_effect
from warmpipe.graph.errors import ModelFault, OutOfMemory, summary
from warmpipe.graph.fingerprint import packed
from warmpipe.graph.fingerprint.literals import has_path
from warmpipe.graph.fingerprint.packages import package_of
from warmpipe.graph.fingerprint.passthrough import bypassed, is_class_forward
from warmpipe.graph.ranks.groups import Group
from warmpipe.graph.results import outputs
from warmpipe.graph.results.interface import CARRIER, Interface, carrier
from warmpipe.graph.torch_compat import internals
from warmpipe.graph.tracing import callbacks, shapes, submodules, uploads
from warmpipe.graph.tracing.ints import Ints
from warmpipe.graph.tracing.isolation import confined_to_this_thread, require_confined
from warmpipe.graph.tracing.questions import Questions
from warmpipe.graph.tracing.ranks import RankTrace
from warmpipe.graph.tracing.trial import Trial
from warmpipe.keys.key import CallKey, TensorKey
from warmpipe.system import signals

_NO_TRIAL = Trial()


class Exported(NamedTuple):
    """A traced call: its program, the calls that it serves, and how to run it."""

    program: bytes
    """The bytes that `torch.export.save` wrote."""
    call: CallKey
    interface: Interface
    sized_by_data: set[int]
    """The indexes of the outputs whose size or offset depends on a tensor's values."""
    groups: list[Group]
    """The process groups that the program uses, by position."""
    read_of_groups: set[str]
    """What the call has asked of groups, such as `groups.MEMBERS_OF`."""
    calls_custom: bool
    """Whether the program calls an operator that is not torch's own."""


def export(call: Call, *, dynamic: bool, lift: bool, trial: Trial = _NO_TRIAL) -> Exported:
    """Exports a call. With `lift`, its floats and its rank become inputs, like a timestep."""
    if dynamic:
        ints = Ints(call)
        try:
            return _export_with(ints, call, dynamic=True, lift=lift, trial=trial)
        except ModelFault:
            if not ints.were_followed:
                raise
    return _export_with(None, call, dynamic=dynamic, lift=lift, trial=trial)


def _export_with(
    ints: Ints | None, call: Call, *, dynamic: bool, lift: bool, trial: Trial
) -> Exported:
    """Without `ints`, the call's ints and lengths keep their values."""
    operators.make_traceable()
    shadow = Shadow(call)
    _use_traced_forwards(shadow, call)
    submodules.label_calls_in(shadow.module)
    table = numbers.NumberTable(call.request.numbers)
    lifted = [
        name for name in table if lift or name in call.fingerprint.conventions.timestep_arguments
    ]
    ranks = RankTrace(call, table, lift=lift, communicates=trial.communicates)
    flat = _FlatCall(shadow, table, ranks, call, ints)
    try:
        with shadow.forbidding_side_effects(table):
            shadow.lift(table, lifted)
            with confined_to_this_thread(), ranks.watching():
                program = _export(flat, dynamic)
        _refuse_bad_operators(program)
        _refuse_baked_weights(program, call)
        # A borrowed tensor becomes a constant, so it must not depend on weights or arguments.
        if any(memory in trial.derived for memory in flat.borrowed):
            raise side_effect("a table of what it has computed from its weights or arguments")
        if any(w.untyped_storage() in flat.borrowed for w in call.fingerprint.normed_weights()):
            raise ModelFault("it reads a weight that weight_norm has left from an earlier call")
        return _describe(program, flat, call)
    except ModelFault as fault:
        fault.conditions = table.conditions
        raise


def _use_traced_forwards(shadow: Shadow, call: Call) -> None:
    """Gives each layer of the copy the traceable `forward` that the conventions have for it."""
    for layer in shadow.module.modules():
        if function := call.fingerprint.conventions.walker.traced_forward(layer):
            bound, own = types.MethodType(function, layer), vars(layer).get("forward")
            if layer is shadow.module and is_class_forward(shadow.forward, layer):
                shadow.forward = bound
            elif own is None or is_class_forward(own, layer):
                vars(layer)["forward"] = bound


class _FlatCall:
    """The call as a function from a flat list of tensors to a flat list of tensors."""

    output: outputs.Node

    def __init__(
        self,
        shadow: Shadow,
        table: numbers.NumberTable,
        ranks: RankTrace,
        call: Call,
        ints: Ints | None,
    ) -> None:
        self.shadow, self.table, self.ranks, self.call = shadow, table, ranks, call
        self.names = list(shadow.arguments.tensors)
        self._ints = ints
        self.carried = ints.values if ints else {}
        """The ints that are inputs, by path. Their carriers follow the arguments' tensors."""
        self.borrowed: list[torch.UntypedStorage] = []
        """The storages of real tensors that the call used and that are not inputs of the graph."""
        self.asked: list[str] = []

    def as_module(self) -> torch.nn.Module:
        """Wraps the call in a module without attributes, since export takes those for state."""
        run = self._run

        class Program(torch.nn.Module):
            def forward(self, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
                return run(inputs)

        return Program()

    def examples(self) -> list[torch.Tensor]:
        # Copies, so that no two inputs are views of each other, and none is an inference tensor.
        inputs = [
            tensor.detach().clone(memory_format=torch.contiguous_format)
            for tensor in self.shadow.arguments.tensors.values()
        ]
        inputs += (carrier(value, self.call.device) for value in self.carried.values())
        if self.table:
            inputs.append(self.table.example(self.call.device))
        return inputs + [_alias(weight) for weight in self.call.weights]

    def _run(self, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        count, weights = len(self.names) + len(self.carried), self.call.weights
        self.table.vector = inputs[count] if self.table else None
        self.table.device = self.call.device
        real = [*self.shadow.arguments.tensors.values(), *weights]
        given = [
            tensor.clone() if name in self.call.written else tensor
            for name, tensor in zip(self.names, inputs, strict=False)
        ]
        mode = _Substitution(
            real,
            [*given, *inputs[len(inputs) - len(weights) :]],
            [name for name, _ in self.call.named_inputs()],
            self.ranks,
        )
        for index in self.call.fingerprint.with_own_bytes:
            mode.follow_memory(weights[index])
        require_confined()
        callbacks.intercept(self.call.fingerprint.packing_libraries, self.ranks, mode.substitute)
        self.ranks.start()
        carriers = inputs[len(self.names) : count]
        following = self._ints.following(self.shadow, carriers) if self._ints else nullcontext()
        with following, bypassed(), mode:
            result = self.shadow.run()
        mode.refuse_writes(but={f"the argument {name}" for name in self.call.written})
        self.borrowed, self.asked = mode.borrowed, sorted(mode.questions.flags)
        self.output, tensors = outputs.flatten(result, self.shadow.held)
        if not tensors:
            raise ModelFault("it returns no tensor")
        return self.ranks.finish([*map(mode.substitute, tensors)])


def _alias(weight: torch.Tensor) -> torch.Tensor:
    """Returns a tensor in the weight's memory, with no offset or base, as the library sees it."""
    return torch.empty(0, dtype=weight.dtype, device=weight.device).set_(
        weight.untyped_storage(), 0, weight.shape, weight.stride()
    )


class _Substitution(TorchFunctionMode):
    """Swaps real tensors for the graph's inputs in each operation, however code reached them."""

    def __init__(
        self, real: list[torch.Tensor], fake: list[torch.Tensor], names: list[str], ranks: RankTrace
    ) -> None:
        super().__init__()
        self._ranks = ranks
        self._fakes = dict(zip(map(id, real), fake, strict=True))
        self.questions = Questions()
        self._by_memory: dict[object, torch.Tensor] = {}
        self.borrowed: list[torch.UntypedStorage] = []
        self._watched = {
            id(tensor): (tensor, internals.version(tensor), name)
            for tensor, name in zip(fake, names, strict=True)
        }

    def follow_memory(self, weight: torch.Tensor) -> None:
        """Swaps every tensor that has this weight's elements. Quantized layers make such views."""
        fake = self._fakes[id(weight)]
        if self._by_memory.setdefault(_position(weight), fake) is not fake:
            raise ModelFault("two of its quantized weights lie in the same memory", try_blocks=True)

    def substitute(self, value: Any) -> Any:
        if packed.is_wrapper(value):
            return packed.twin(value, self.substitute) if _holds_real(value) else value
        may_be_view = self._by_memory and id(value) not in self._fakes and _is_real(value)
        if may_be_view and (fake := self._by_memory.get(_position(value))) is not None:
            return fake
        if type(value) is torch.nn.Parameter and id(value) not in self._fakes:
            raise ModelFault("a parameter that it does not hold would be baked into the graph")
        if type(value) is torch.Tensor and id(value) not in self._fakes:
            self.borrowed.append(value.untyped_storage())
        return self._fakes.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signals.deliver()
        if any(map(_is_left_to_class, types)):
            return NotImplemented  # The subclass runs first, and its plain operations come here.
        args, kwargs = internals.map_leaves(self.substitute, (args, kwargs or {}))
        if internals.operators_behind(func) and any(
            map(has_path, internals.leaves((args, kwargs)))
        ):
            raise ModelFault(f"it gives {func} a path, which its entry would publish")
        if (result := self._ranks.apply(func, args, kwargs)) is not NotImplemented:
            return result
        if any(type(leaf) is numbers.RuntimeNumber for leaf in internals.leaves((args, kwargs))):
            return numbers.apply(func, args, kwargs)
        if func is torch.as_tensor and [*map(type, args)] == [torch.SymInt]:
            func = torch.tensor  # Export follows a size only through this one.
        source = self._watched.get(id(args[0])) if args else None
        if source and getattr(func, "__name__", "") == "__set__":
            raise side_effect(source[2])
        try:
            result = self.questions.ask(func, args, kwargs)
        except RuntimeError:
            if not shapes.assume_quotients_of_one(internals.leaves((args, kwargs))):
                raise
            result = self.questions.ask(func, args, kwargs)
        if source and getattr(func, "__self__", None) is torch.Tensor.data:
            # `.data` has its own version counter, so watch that too.
            self._watched[id(result)] = result, internals.version(result), source[2]
        return result

    def refuse_writes(self, but: set[str]) -> None:
        for tensor, version, name in self._watched.values():
            if internals.version(tensor) != version and name not in but:
                raise side_effect(name)


def _is_left_to_class(cls: type) -> bool:
    return packed.wraps(cls) and internals.handles_functions_now(cls)


def _is_real(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not internals.has_own_dispatch(type(value))


def _holds_real(value: object) -> bool:
    parts = packed.parts(value) or {}
    return _is_real(value) or any(map(_holds_real, parts.values()))


def _position(tensor: torch.Tensor) -> object:
    return internals.position(packed.own_bytes(tensor))


def _export(flat: _FlatCall, dynamic: bool) -> torch.export.ExportedProgram:
    with torch.inference_mode(False), torch.no_grad():
        module, inputs = flat.as_module(), tuple(flat.examples())
        try:
            if not dynamic:
                return torch.export.export(module, inputs, strict=False)
            free = [dict.fromkeys(range(t.dim()), torch.export.Dim.AUTO) for t in inputs]
            given = [*free[: len(flat.names)], *({1: torch.export.Dim.AUTO} for _ in flat.carried)]
            sizes = (*given, *[None] * (len(inputs) - len(given)))
            with internals.size_one_is_not_special():
                return torch.export.export(module, inputs, dynamic_shapes=(sizes,), strict=False)
        except WarmpipeError:
            raise
        except callbacks.MACHINE_ERRORS as error:
            raise CompileError(f"tracing it failed on this machine: {error!r}") from error
        except Exception as error:
            if gpu_memory.is_lacking(error):
                raise OutOfMemory.of("tracing it") from error
            place = _locate(error, flat.shadow.module)
            reason = f"it can't be exported{place}: {summary(error)}"
            raise ModelFault(reason, try_blocks=True) from error


def require_working_tracer() -> None:
    """Raises `CompileError` if even a trivial export fails, so that the model is not blamed."""
    try:
        with confined_to_this_thread(), torch.inference_mode(False):
            torch.export.save(torch.export.export(torch.nn.SiLU(), (torch.ones(2),)), io.BytesIO())
    except Exception as error:
        raise CompileError(f"torch.export is broken in this process: {summary(error)}") from error


def _locate(error: BaseException, root: torch.nn.Module) -> str:
    """Says in which submodule, and at which line of the model's own code, an error arose."""
    names = {id(module): name for name, module in root.named_modules()}
    submodule, line = "", ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        submodule = names.get(id(frame.f_locals.get("self")), submodule)
        if package_of(frame.f_globals.get("__name__")) not in ("torch", "warmpipe", "contextlib"):
            line = f" at {Path(frame.f_code.co_filename).name}:{number}"
    return f" in {submodule or type(root).__name__}{line}"


def _refuse_bad_operators(program: torch.export.ExportedProgram) -> None:
    graphs = (m for m in program.graph_module.modules() if isinstance(m, torch.fx.GraphModule))
    nodes = [node for module in graphs for node in module.graph.nodes]
    for node in nodes:
        # From the same seed, a graph would draw other numbers than eager code does.
        if internals.draws_random_numbers(node.target, node.args, node.kwargs):
            raise ModelFault(f"it draws random numbers ({node.target})")
    for node in nodes:
        if callbacks.needs_callback(node.target, node.args, node.kwargs):
            raise callbacks.refusal(node.target, "is called inside an operator for control flow")


def _refuse_baked_weights(program: torch.export.ExportedProgram, call: Call) -> None:
    """Raises `ModelFault` if any constant of the program is one of the module's tensors."""
    module, weights = call.module, zip(call.fingerprint.weight_names, call.weights, strict=True)
    held = {
        tensor.untyped_storage().data_ptr(): name
        for name, tensor in (*module.named_parameters(), *module.named_buffers(), *weights)
        if type(tensor) in packed.PLAIN and tensor.numel()
    }
    for constant in (*program.constants.values(), *program.state_dict.values()):
        if not isinstance(constant, torch.Tensor):
            raise ModelFault("an object would be baked into the graph")
        if name := held.get(constant.untyped_storage().data_ptr()):
            raise ModelFault(f"{name} would be baked into the graph")


def _call_key(flat: _FlatCall, fakes: dict[str, torch.Tensor]) -> CallKey:
    request = flat.call.request
    tensors = {
        name: TensorKey([dtype_name(fake.dtype)], shapes.static_shape(fake), fake.device.type)
        for name, fake in fakes.items()
        if name in flat.names
    }
    is_dynamic = replace(request.key.call, tensors=tensors).dynamic
    if flat.carried and not is_dynamic:
        raise ModelFault("only a graph with a dynamic size takes ints")
    conditions = flat.table.conditions + shapes.size_conditions(fakes)
    if is_dynamic and not flat.carried:
        conditions += (["==", path, value] for path, value in request.ints.items())
    general = request.general_key(dynamic=is_dynamic).call
    return replace(general, tensors=tensors, conditions=conditions)


def _describe(program: torch.export.ExportedProgram, flat: _FlatCall, call: Call) -> Exported:
    inputs = shapes.user_inputs(program)
    names = [*flat.names, *(CARRIER + path for path in flat.carried)]
    key = _call_key(flat, dict(zip(names, inputs, strict=False)))
    interface = Interface(
        names,
        list(flat.table),
        len(call.weights),
        flat.output,
        uploaded_weights=uploads.move_to_device(program, call),
        borrows=bool(flat.borrowed),
        written=sorted(call.written),
        flags=flat.asked,
    )
    internals.forget_example_inputs(program)
    saved = io.BytesIO()
    try:
        with confined_to_this_thread():
            torch.export.save(program, saved)
    except Exception as error:
        raise ModelFault(f"its program can't be saved: {error}", try_blocks=True) from error
    return Exported(
        saved.getvalue(),
        key,
        interface,
        shapes.sized_by_data(program),
        flat.ranks.groups,
        flat.ranks.reads,
        callbacks.calls_custom(program),
    )
