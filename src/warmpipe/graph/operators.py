"""Defines `warmpipe::call`, through which a graph calls the operators that it does not compile.

The compiler child imports none of the user's code, so it doesn't know custom operators. This one
carries the real operator's name and its results' layouts in its arguments. At run time it calls
whatever is registered under that name, and checks that the results are as they were traced.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import msgspec
import torch

from warmpipe.graph.errors import summary
from warmpipe.graph.ranks import collectives
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.encoding import Strict


class Operand(Strict, frozen=True, omit_defaults=True):
    """One argument of an operator. The `value` of a tensor, a size or a group is its index."""

    kind: Literal["tensor", "size", "group", "list", "literal", "float", "torch", "device"]
    value: int | bool | str | None = None
    items: "list[Operand]" = []  # noqa: RUF012


class DeclaredResult(Strict, frozen=True):
    """One result of an operator. Its shape and then its strides are in `sizes`, from `start` on."""

    dtype: str
    device: str
    rank: int
    start: int


class OperatorCall(Strict, frozen=True):
    name: str
    overload: str
    schema: str
    args: list[Operand]
    kwargs: dict[str, Operand]
    written: list[int]
    """The indexes of the tensors that it writes to. It gets copies, returned after its results."""
    results: list[DeclaredResult | None]
    autocast: dict[str, str]
    """The autocast dtype for each device type that had autocast on."""
    is_ordered: bool = False
    """Whether its last tensor and last result are tokens, which chain it to other such calls."""


class _Layout(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    dtype: torch.dtype
    device: torch.device

    def empty(self) -> torch.Tensor:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device=self.device)

    def is_that_of(self, tensor: torch.Tensor) -> bool:
        return (tensor.stride(), tensor.storage_offset()) == ((*self.strides,), 0)


class _Thread(threading.local):
    error: BaseException | None = None
    """The exception that an operator raised. The library only reports that there was one."""
    called: set[Any] | None = None


_thread = _Thread()


def has_failed() -> bool:
    return _thread.error is not None


def take_failure() -> BaseException | None:
    """Returns and clears the operator's exception that ended this thread's last run, if any."""
    error, _thread.error = _thread.error, None
    return error


@contextlib.contextmanager
def noting_calls() -> Iterator[set[Any]]:
    """Collects the operators that graphs call in this thread."""
    outer, _thread.called = _thread.called, set()
    try:
        yield _thread.called
    finally:
        _thread.called = outer


def _run(text: str, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    call = _decoded(text)
    try:
        return _results(call, tensors or [], sizes or [])  # A library passes `None` for no items.
    except Exception as error:
        _thread.error = RuntimeError(f"the operator {call.name} raised {summary(error)}")
        raise
    except BaseException as interrupt:
        _thread.error = interrupt
        raise


def _results(
    call: OperatorCall, tensors: list[torch.Tensor], sizes: list[int]
) -> list[torch.Tensor]:
    operator = internals.find_operator(call.name, call.overload)
    if internals.schema_of(operator) != call.schema:
        raise TypeError(f"its graph was built for {call.schema}")
    if _thread.called is not None:
        _thread.called.add(operator)
    for index in call.written:
        tensors[index] = internals.clone_with_strides(tensors[index])
    read = functools.partial(_value, tensors=tensors, sizes=sizes)
    with contextlib.ExitStack() as stack:
        for device, dtype in call.autocast.items():
            stack.enter_context(torch.autocast(device, vars(torch)[dtype]))
        returned = operator(*map(read, call.args), **{k: read(v) for k, v in call.kwargs.items()})
    results = internals.leaves(collectives.waited(operator, returned))
    results += (tensors[index] for index in call.written)
    results += [torch.empty_like(tensors[-1])] if call.is_ordered else []
    layouts = _layouts(call, tensors, sizes)
    got, wanted = ([*map(_described, each)] for each in (results, layouts))
    if got != wanted:
        raise TypeError(f"it returned {got}, where its fake implementation declared {wanted}")
    # Copy, since the library reuses a result's memory and the operator may still hold it.
    is_let_go = call.is_ordered and not call.written and collectives.takes_group(operator)
    return [
        result if is_let_go and at.is_that_of(result) else at.empty().copy_(result)
        for at, result in zip(layouts, results, strict=True)
        if at
    ]


def _fake(text: str, tensors: list[torch.Tensor], sizes: list[int]) -> list[torch.Tensor]:
    return [layout.empty() for layout in _layouts(_decoded(text), tensors, sizes) if layout]


@functools.lru_cache(maxsize=4096)
def _decoded(text: str) -> OperatorCall:
    return msgspec.json.decode(text, type=OperatorCall)


def _value(operand: Operand, tensors: list[torch.Tensor], sizes: list[int]) -> object:
    value: Any = operand.value
    match operand.kind:
        case "tensor":
            return tensors[value]
        case "size":
            return sizes[value]
        case "group":
            return collectives.name_at(value)
        case "list":
            return [_value(item, tensors, sizes) for item in operand.items]
        case "float":
            return float.fromhex(value)
        case "torch":
            return vars(torch)[value]
        case "device":
            return _device(value, tensors)
    return value


def _layouts(
    call: OperatorCall, tensors: list[torch.Tensor], sizes: list[int]
) -> list[_Layout | None]:
    def layout(result: DeclaredResult) -> _Layout:
        both = sizes[result.start : result.start + 2 * result.rank]
        shape, strides = both[: result.rank], both[result.rank :]
        return _Layout(shape, strides, vars(torch)[result.dtype], _device(result.device, tensors))

    return [layout(result) if result else None for result in call.results]


def _device(kind: str, tensors: list[torch.Tensor]) -> torch.device:
    """Takes the device's index from the tensors, since one graph serves every GPU index."""
    return next((t.device for t in tensors if t.device.type == kind), torch.device(kind))


def _described(result: Any) -> str | None:
    if result is None:
        return None
    return f"{result.dtype} {list(result.shape)} on {result.device.type}"


_library = torch.library.Library("warmpipe", "DEF")
_library.define(
    "call(str call, Tensor[] tensors, SymInt[] sizes) -> Tensor[]",
    tags=(torch.Tag.needs_exact_strides,),
)
_library.impl("call", _run, "CompositeExplicitAutograd")

CALL = torch.ops.warmpipe.call.default


@functools.cache
def make_traceable() -> None:
    """Registers the fake implementation. This is slow and a warm start has no need of it."""
    torch.library.register_fake("warmpipe::call", _fake, lib=_library)
    collectives.make_traceable()
