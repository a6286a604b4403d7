"""Traces what Inductor must not see: wrapper subclasses, and operators that are left to torch."""

from collections.abc import Callable, Container
from typing import Any

import msgspec
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.utils._python_dispatch import TorchDispatchMode

from warmpipe.graph import operators
from warmpipe.graph.device import gpu_memory
from warmpipe.graph.device.switches import dtype_name
from warmpipe.graph.errors import ModelFault, summary
from warmpipe.graph.fingerprint import packed
from warmpipe.graph.operators import DeclaredResult, Operand, OperatorCall
from warmpipe.graph.ranks import collectives, groups
from warmpipe.graph.torch_compat import internals
from warmpipe.graph.torch_compat.patching import Patch, original
from warmpipe.graph.tracing import generated, shapes
from warmpipe.graph.tracing.ranks import RankTrace

MACHINE_ERRORS = (OSError, ImportError, RecursionError)
_NAMED_BY_TORCH = (torch.dtype, torch.layout, torch.memory_format)


def intercept(inlined: Container[str], ranks: RankTrace, substitute: Callable[[Any], Any]) -> None:
    """Patches this thread's trace to unwrap wrappers, and to record callbacks for operators.

    Composite operators of the `inlined` namespaces are traced through, so the key must cover them.
    `substitute` gives the graph's input for a real tensor.
    """
    recorder: Any = get_proxy_mode()
    record = original(recorder, "__torch_dispatch__")

    def dispatch(func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        operator, kwargs = func, kwargs or {}
        wrappers = [leaf for leaf in internals.leaves((args, kwargs)) if packed.is_wrapper(leaf)]
        if not wrappers and not needs_callback(operator, args, kwargs):
            return record(operator, types, args, kwargs)
        if (wrappers or operator.namespace in inlined) and internals.is_composite(operator):
            with recorder:
                return operator.decompose(*args, **kwargs)
        if any(groups.is_spread(type(wrapper)) for wrapper in wrappers):
            with _Beneath(dispatch):  # torch unwraps these in C++, after the recorder's turn.
                return operator(*args, **kwargs)
        if wrappers:
            classes: Any = tuple(dict.fromkeys(map(type, wrappers)))
            with recorder:
                return classes[0].__torch_dispatch__(operator, classes, args, kwargs)
        if collectives.only_waits(operator):
            return args[0]
        if not collectives.is_c10d(operator):
            return _call_back(operator, args, kwargs, recorder, ranks)
        if not collectives.is_repeatable(operator):
            raise collectives.unrepeatable(operator)
        with recorder:  # A group's own methods have not passed through the substitution.
            given = collectives.Collective.of(operator, args, kwargs).as_arguments()
            given = internals.map_leaves(substitute, given)
        _call_back(collectives.EXCHANGE, given, {}, recorder, ranks)
        return collectives.finished(operator, args[0])

    Patch(recorder, "__torch_dispatch__", dispatch)


class _Beneath(TorchDispatchMode):
    """Records the operations that a wrapper makes on the tensors inside it."""

    def __init__(self, dispatch: Callable[..., Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._dispatch = dispatch

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(map(packed.wraps, types)):
            return NotImplemented
        return self._dispatch(func, types, args, kwargs)


def needs_callback(operator: Any, args: Any, kwargs: Any) -> bool:
    """Whether to call an operator through torch: it is custom, or Inductor may get it wrong."""
    if not internals.is_operator(operator) or operator is operators.CALL:
        return False
    is_custom = operator.namespace not in internals.TORCH_NAMESPACES
    return is_custom or generated.is_left_to_torch(operator, args, kwargs)


def calls_custom(program: torch.export.ExportedProgram) -> bool:
    """Whether a program calls an operator that is not torch's own."""
    nodes = program.graph.find_nodes(op="call_function", target=operators.CALL)
    names = (msgspec.json.decode(node.args[0], type=OperatorCall).name for node in nodes)
    return any(map(internals.is_custom_name, names))


def refusal(operator: Any, reason: str) -> ModelFault:
    return ModelFault(f"the operator {operator.name()} {reason}", try_blocks=True)


def _call_back(
    operator: Any, args: Any, kwargs: dict[str, Any], recorder: Any, ranks: RankTrace
) -> Any:
    """Records `operators.CALL` in the place of the operator."""
    written = internals.written_arguments(operator, args, kwargs)
    returned = _declared_results(operator, args, kwargs)
    results = internals.leaves(returned)
    token = ranks.token_for(operator)
    if token is None and not written and all(result is None for result in results):
        raise refusal(operator, "returns no tensor, so a graph would not call it")
    inputs, tokens = _Inputs(operator, ranks), [] if token is None else [token]
    names = internals.argument_names(operator)
    call = OperatorCall(
        *internals.operator_name(operator),
        schema=internals.schema_of(operator),
        args=[*map(inputs.argument, names, args)],
        kwargs={name: inputs.argument(name, value) for name, value in kwargs.items()},
        written=[*map(inputs.index, written)],
        results=[*map(inputs.declare, [*results, *written, *tokens])],
        autocast={
            device: dtype_name(torch.get_autocast_dtype(device))
            for device in ("cpu", "cuda")
            if torch.is_autocast_enabled(device)
        },
        is_ordered=bool(tokens),
    )
    with recorder:
        text = msgspec.json.encode(call).decode()
        outputs = iter(
            operators.CALL(text, inputs.tensors + tokens, shapes.recomputed(inputs.sizes, recorder))
        )
        traced = [None if result is None else next(outputs) for result in results]
        for tensor in written:
            tensor.copy_(next(outputs))
        ranks.token = next(outputs, ranks.token)
    same: dict[int, Any] = {id(tensor): tensor for tensor in written}
    pairs = iter(zip(results, traced, strict=True))

    def take(_: object) -> Any:
        result, output = next(pairs)
        return same.get(id(result), output)

    return internals.map_leaves(take, returned)


def _declared_results(operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs the operator's fake implementation, to learn the layouts of its results."""
    if internals.returns_views(operator):
        raise refusal(operator, "returns a view of an argument")
    try:
        with enable_python_dispatcher():  # The C++ kernels would make dynamic sizes static.
            return operator(*args, **kwargs)
    except Exception as error:
        if isinstance(error, MACHINE_ERRORS) or gpu_memory.is_lacking(error):
            raise
        if internals.fake_of(operator) is None:  # Its real kernel failed on fake tensors.
            advice = "Give it one with torch.library.register_fake"
            raise refusal(operator, f"has no fake implementation. {advice}") from error
        raise refusal(operator, f"can't be traced: {summary(error)}") from error


class _Inputs:
    """Collects the tensors and sizes of one operator call into the lists for `operators.CALL`."""

    def __init__(self, operator: Any, ranks: RankTrace) -> None:
        self._operator, self._ranks = operator, ranks
        self.tensors: list[torch.Tensor] = []
        self.sizes: list[int | torch.SymInt] = []

    def index(self, tensor: torch.Tensor) -> int:
        if id(tensor) not in (known := [*map(id, self.tensors)]):
            self.tensors.append(tensor)
            return len(known)
        return known.index(id(tensor))

    def argument(self, name: str, value: Any) -> Operand:
        if name == collectives.GROUP_ARGUMENT and collectives.takes_group(self._operator):
            return Operand("group", self._ranks.position(collectives.resolved(value)))
        return self.operand(value)

    def operand(self, value: Any) -> Operand:
        if isinstance(value, torch.Tensor):
            return Operand("tensor", self.index(value))
        if isinstance(value, torch.SymInt):
            self.sizes.append(value)
            return Operand("size", len(self.sizes) - 1)
        if isinstance(value, list | tuple):
            return Operand("list", items=[*map(self.operand, value)])
        if value is None or type(value) in (bool, int, str):
            return Operand("literal", value)
        if type(value) is float:
            return Operand("float", value.hex())
        if isinstance(value, _NAMED_BY_TORCH):
            return Operand("torch", str(value).removeprefix("torch."))
        if isinstance(value, torch.device):
            return Operand("device", value.type)
        raise refusal(self._operator, f"takes a value of type {type(value).__name__}")

    def declare(self, result: Any) -> DeclaredResult | None:
        if result is None:
            return None
        if not isinstance(result, torch.Tensor):
            raise refusal(self._operator, f"returns a value of type {type(result).__name__}")
        if free_unbacked_symbols(result):
            raise refusal(self._operator, "returns a tensor whose size depends on data")
        start = len(self.sizes)
        self.sizes += [*result.shape, *result.stride()]
        return DeclaredResult(dtype_name(result.dtype), result.device.type, result.dim(), start)
