"""Exports a call as a program that takes every weight as an input, and so holds none."""

import io
import traceback
import types
from collections.abc import Container, Iterator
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
from warmpipe.graph.fingerprint.packages import package_of
from warmpipe.graph.fingerprint.passthrough import bypassed, is_class_forward
from warmpipe.graph.results import outputs
from warmpipe.graph.results.interface import Interface
from warmpipe.graph.torch_compat import internals
from warmpipe.graph.tracing import callbacks, shapes, submodules
from warmpipe.graph.tracing.isolation import confined_to_this_thread, require_confined
from warmpipe.keys.key import CallKey, TensorKey
from warmpipe.system import signals


class Exported(NamedTuple):
    """A traced call: its program, the calls that it serves, and how to run it."""

    program: bytes
    """As `torch.export.save` writes it."""
    call: CallKey
    interface: Interface
    sized_by_data: set[int]
    """The outputs whose size or offset comes from a tensor's values."""


def export(call: Call, *, dynamic: bool, lift: bool, derived: Container[object] = ()) -> Exported:
    """Exports a call. `lift` makes its floats inputs; a timestep always is one.

    `derived` is memory that was computed from the weights or the arguments, and kept.
    """
    operators.make_traceable()
    shadow = Shadow(call)
    _use_traced_forwards(shadow, call)
    submodules.mark_calls_in(shadow.module)
    ledger = numbers.Ledger(call.request.numbers)
    lifted = [
        name for name in ledger if lift or name in call.fingerprint.conventions.timestep_arguments
    ]
    traced = _Traced(shadow, ledger, call)
    try:
        with shadow.forbidding_side_effects(ledger):
            shadow.lift(ledger, lifted)
            with confined_to_this_thread():
                program = _export(traced, dynamic)
        _refuse_randomness(program)
        _refuse_foreign_operators(program)
        _refuse_baked_weights(program, call)
        if any(memory in derived for memory in traced.borrowed):
            raise side_effect("a table of what it has computed from its weights or arguments")
        if any(w.untyped_storage() in traced.borrowed for w in call.fingerprint.normed_weights()):
            raise ModelFault("it reads a weight that weight_norm has left from an earlier call")
        return _describe(program, traced, call)
    except ModelFault as fault:
        fault.conditions = ledger.conditions
        raise


def _use_traced_forwards(shadow: Shadow, call: Call) -> None:
    for layer in shadow.module.modules():
        if function := call.fingerprint.conventions.walker.traced_forward(layer):
            bound, own = types.MethodType(function, layer), vars(layer).get("forward")
            if layer is shadow.module and is_class_forward(shadow.forward, layer):
                shadow.forward = bound
            elif own is None or is_class_forward(own, layer):
                vars(layer)["forward"] = bound


class _Traced:
    """The call as a function from a flat list of tensors to a flat list of tensors."""

    output: outputs.Node

    def __init__(self, shadow: Shadow, ledger: numbers.Ledger, call: Call) -> None:
        self.shadow, self.ledger, self.call = shadow, ledger, call
        self.names = list(shadow.arguments.tensors)
        self.borrowed: list[torch.UntypedStorage] = []
        """The memory of the real tensors that it used, and that are no inputs."""

    def as_module(self) -> torch.nn.Module:
        """The call as a module with no attributes, which export would take for its state."""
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
        if self.ledger:
            inputs.append(self.ledger.example(self.call.device))
        return inputs + [_alias(weight) for weight in self.call.weights]

    def _run(self, inputs: tuple[torch.Tensor, ...]) -> tuple[torch.Tensor, ...]:
        count, weights = len(self.names), self.call.weights
        self.ledger.vector = inputs[count] if self.ledger else None
        real = [*self.shadow.arguments.tensors.values(), *weights]
        if len({*map(id, real)}) != len(real):
            raise CompileError("one of its arguments is also one of its weights")
        mode = _Substitution(
            real,
            [*inputs[:count], *inputs[len(inputs) - len(weights) :]],
            [name for name, _ in self.call.named_inputs()],
        )
        for index in self.call.fingerprint.with_own_bytes:
            mode.follow_memory(weights[index])
        require_confined()
        callbacks.intercept(self.call.fingerprint.packing_libraries)
        with bypassed(), mode:
            result = self.shadow.run()
        mode.refuse_writes()
        self.borrowed = mode.borrowed
        self.output, tensors = outputs.flatten(result, self.shadow.held)
        if not tensors:
            raise ModelFault("it returns no tensor")
        return tuple(map(mode.substitute, tensors))


def _alias(weight: torch.Tensor) -> torch.Tensor:
    """The same memory as a tensor of its own, as the library will see it: no offset, no base."""
    return torch.empty(0, dtype=weight.dtype, device=weight.device).set_(
        weight.untyped_storage(), 0, weight.shape, weight.stride()
    )


class _Substitution(TorchFunctionMode):
    """Swaps real tensors for the graph's inputs in each operation, however code reached them."""

    def __init__(
        self, real: list[torch.Tensor], fake: list[torch.Tensor], names: list[str]
    ) -> None:
        super().__init__()
        self._fakes = dict(zip(map(id, real), fake, strict=True))
        self._by_memory: dict[object, torch.Tensor] = {}
        self.borrowed: list[torch.UntypedStorage] = []
        self._watched = {
            id(tensor): (tensor, internals.version(tensor), name)
            for tensor, name in zip(fake, names, strict=True)
        }

    def follow_memory(self, weight: torch.Tensor) -> None:
        """Swaps each tensor that lies just where this one does. Packed weights make such views."""
        if (
            self._by_memory.setdefault(_extent(weight), self._fakes[id(weight)])
            is not self._fakes[id(weight)]
        ):
            raise ModelFault("two of its quantized weights lie in the same memory", try_blocks=True)

    def substitute(self, value: Any) -> Any:
        if packed.is_wrapper(value):
            return packed.twin(value, self.substitute) if _holds_real(value) else value
        may_be_twin = self._by_memory and id(value) not in self._fakes and _is_real(value)
        if may_be_twin and (fake := self._by_memory.get(_extent(value))) is not None:
            return fake
        if type(value) is torch.nn.Parameter and id(value) not in self._fakes:
            raise ModelFault("a parameter that it does not hold would be baked into the graph")
        if type(value) is torch.Tensor and id(value) not in self._fakes:
            self.borrowed.append(value.untyped_storage())
        return self._fakes.get(id(value), value)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        signals.deliver()
        if any(map(_is_left_to_class, types)):
            return NotImplemented  # Its class computes with plain tensors, and those come here.
        args, kwargs = internals.map_leaves(self.substitute, (args, kwargs or {}))
        if any(type(leaf) is numbers.RuntimeNumber for leaf in internals.leaves((args, kwargs))):
            return numbers.apply(func, args, kwargs)
        source = self._watched.get(id(args[0])) if args else None
        if source and getattr(func, "__name__", "") == "__set__":
            raise side_effect(source[2])
        result = func(*args, **kwargs)
        if source and getattr(func, "__self__", None) is torch.Tensor.data:
            # Writes through `.data` are counted apart from the tensor's own.
            self._watched[id(result)] = result, internals.version(result), source[2]
        return result

    def refuse_writes(self) -> None:
        for tensor, version, name in self._watched.values():
            if internals.version(tensor) != version:
                raise side_effect(name)


def _is_left_to_class(cls: type) -> bool:
    return (
        packed.wraps(cls)
        and internals.handles_functions(cls)
        and internals.subclasses_see_functions()
    )


def _is_real(value: object) -> bool:
    return isinstance(value, torch.Tensor) and not internals.has_own_dispatch(type(value))


def _holds_real(value: object) -> bool:
    parts = packed.parts(value) or {}
    return _is_real(value) or any(map(_holds_real, parts.values()))


def _extent(tensor: torch.Tensor) -> object:
    return internals.position(packed.own_bytes(tensor))


def _export(traced: _Traced, dynamic: bool) -> torch.export.ExportedProgram:
    with torch.inference_mode(False), torch.no_grad():
        module, inputs = traced.as_module(), tuple(traced.examples())
        try:
            if not dynamic:
                return torch.export.export(module, inputs, strict=False)
            free = [dict.fromkeys(range(t.dim()), torch.export.Dim.AUTO) for t in inputs]
            sizes = (*free[: len(traced.names)], *[None] * (len(inputs) - len(traced.names)))
            with internals.size_one_is_not_special():
                return torch.export.export(module, inputs, dynamic_shapes=(sizes,), strict=False)
        except WarmpipeError:
            raise
        except (OSError, ImportError, RecursionError) as error:
            raise CompileError(f"tracing it failed on this machine: {error!r}") from error
        except Exception as error:
            if gpu_memory.is_lacking(error):
                raise OutOfMemory.of("tracing it") from error
            place = _locate(error, traced.shadow.module)
            reason = f"it can't be exported{place}: {summary(error)}"
            raise ModelFault(reason, try_blocks=True) from error


def require_working_tracer() -> None:
    """Raises `CompileError` if this process can export nothing, so that no model is blamed."""
    try:
        with confined_to_this_thread(), torch.inference_mode(False):
            torch.export.save(torch.export.export(torch.nn.SiLU(), (torch.ones(2),)), io.BytesIO())
    except Exception as error:
        raise CompileError(f"torch.export is broken in this process: {summary(error)}") from error


def _locate(error: BaseException, root: torch.nn.Module) -> str:
    """The innermost submodule, and the innermost line that is not torch's or ours."""
    names = {id(module): name for name, module in root.named_modules()}
    submodule, line = "", ""
    for frame, number in traceback.walk_tb(error.__traceback__):
        submodule = names.get(id(frame.f_locals.get("self")), submodule)
        if package_of(frame.f_globals.get("__name__")) not in ("torch", "warmpipe", "contextlib"):
            line = f" at {Path(frame.f_code.co_filename).name}:{number}"
    return f" in {submodule or type(root).__name__}{line}"


def _operations(program: torch.export.ExportedProgram) -> Iterator[torch.fx.Node]:
    for module in program.graph_module.modules():
        if isinstance(module, torch.fx.GraphModule):
            yield from module.graph.nodes


def _refuse_randomness(program: torch.export.ExportedProgram) -> None:
    """A graph would draw other numbers than eager code does from the same seed."""
    for node in _operations(program):
        if internals.draws_random_numbers(node.target, node.args, node.kwargs):
            raise ModelFault(f"it draws random numbers ({node.target})")


def _refuse_foreign_operators(program: torch.export.ExportedProgram) -> None:
    for node in _operations(program):
        if callbacks.must_be_called(node.target, node.args, node.kwargs):
            raise callbacks.refusal(node.target, "is called inside an operator for control flow")


def _refuse_baked_weights(program: torch.export.ExportedProgram, call: Call) -> None:
    """The proof that the graph is weightless: no constant in it is one of the module's tensors."""
    module, weights = call.module, zip(call.fingerprint.weight_names, call.weights, strict=True)
    held = {
        tensor.untyped_storage().data_ptr(): name
        for name, tensor in (*module.named_parameters(), *module.named_buffers(), *weights)
        if type(tensor) in packed.PLAIN and tensor.numel()
    }
    for constant in (*program.constants.values(), *program.state_dict.values()):
        name = (
            "an object"
            if not isinstance(constant, torch.Tensor)
            else held.get(constant.untyped_storage().data_ptr())
        )
        if name:
            raise ModelFault(f"{name} would be baked into the graph")


def _describe(program: torch.export.ExportedProgram, traced: _Traced, call: Call) -> Exported:
    inputs = shapes.user_inputs(program)
    fakes = dict(zip(traced.names, inputs, strict=False))
    key = replace(
        call.request.key.call,
        tensors={
            name: TensorKey([dtype_name(fake.dtype)], shapes.static_shape(fake), fake.device.type)
            for name, fake in fakes.items()
        },
        conditions=traced.ledger.conditions + shapes.size_conditions(fakes),
    )
    interface = Interface(
        traced.names,
        list(traced.ledger),
        len(call.weights),
        traced.output,
        borrows=bool(traced.borrowed),
    )
    internals.forget_example_inputs(program)
    saved = io.BytesIO()
    try:
        with confined_to_this_thread():
            torch.export.save(program, saved)
    except Exception as error:
        raise ModelFault(f"its program can't be saved: {error}", try_blocks=True) from error
    return Exported(saved.getvalue(), key, interface, shapes.sized_by_data(program))
