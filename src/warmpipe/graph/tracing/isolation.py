"""Keeps `torch.export` from changing what other threads compute.

While it traces, export turns cuDNN, oneDNN and NNPACK off, says that the process is compiling,
and replaces `max`, `min`, `math.pow` and `Module.__call__`, all for the whole process. Here each
of those is left out, or made to apply to the tracing thread alone.
"""

import builtins
import contextlib
import inspect
import logging
import math
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._export import non_strict_utils
from torch._export.serde import serialize
from torch.export import _trace
from torch.fx import _symbolic_trace

from warmpipe.graph.tracing import backends, shapes

_Function = Callable[..., Any]


class _InTracingThread:
    """A flag that is true in one thread, while that traces."""

    thread: int | None = None

    def __bool__(self) -> bool:
        return threading.get_ident() == self.thread

    def __eq__(self, other: object) -> bool:
        return bool(self) == other


_is_tracing = _InTracingThread()


@contextlib.contextmanager
def confined_to_this_thread() -> Iterator[None]:
    """Sets up for an export in this thread. Other exports of ours, and `torch.compile`, wait."""
    with compile_lock, contextlib.ExitStack() as undo:

        def assign(owner: object, name: str, value: object) -> None:
            undo.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        assign(_is_tracing, "thread", threading.get_ident())
        for owner, name in _flags():
            assign(owner, name, _is_tracing)
        for owner, name, replacement in _functions():
            assign(owner, name, _by_thread(replacement, getattr(owner, name)))
        yield


def _flags() -> Iterator[tuple[object, str]]:
    yield torch.compiler, "_is_compiling_flag"
    yield torch.compiler, "_is_exporting_flag"
    if hasattr(_symbolic_trace, "_is_fx_tracing_flag"):  # Since torch 2.14, each thread has one.
        yield _symbolic_trace, "_is_fx_tracing_flag"


def _functions() -> Iterator[tuple[object, str, _Function]]:
    for name in ("_ignore_backend_decomps", "_compiling_state_context", "_override_builtin_ops"):
        yield _trace, name, contextlib.nullcontext
    # Export prints the partial graph of a failure, and logs more. Our one warning says it all.
    yield builtins, "print", lambda *args, **kwargs: None
    yield logging.Logger, "isEnabledFor", lambda logger, level: False
    # Saving makes a second form of the program, only to see that it can.
    yield serialize, "canonicalize", lambda program, *args, **kwargs: program
    trace = _with_own_globals(_symbolic_trace.Tracer.trace, _new_patcher=_NoPatches)
    yield _symbolic_trace.Tracer, "trace", _without_stack_traces(trace)
    yield from backends.unconditional_choices()
    yield torch.SymBool, "__bool__", shapes.noting_truth

    copies: Any = types.SimpleNamespace(max=max, min=min, pow=math.pow)
    own = _with_own_globals(non_strict_utils._override_builtin_ops, builtins=copies, math=copies)
    with contextlib.contextmanager(own)():
        yield from ((builtins, "max", copies.max), (builtins, "min", copies.min))
        yield math, "pow", copies.pow


class _NoPatches(_symbolic_trace._Patcher):
    """A patcher that does nothing. Its patches track submodules, and our program has none."""

    def patch(self, *args: Any, **kwargs: Any) -> None:
        pass

    def patch_method(self, *args: Any, **kwargs: Any) -> None:
        pass


def _without_stack_traces(trace: _Function) -> _Function:
    """Noting where each operation came from is a tenth of an export, and nothing reads it."""

    def traced(tracer: Any, *args: Any, **kwargs: Any) -> Any:
        tracer.record_stack_traces = False
        return trace(tracer, *args, **kwargs)

    return traced


def _by_thread(tracing: _Function, others: _Function) -> _Function:
    return lambda *args, **kwargs: (tracing if _is_tracing else others)(*args, **kwargs)


def _with_own_globals(function: Any, **changes: object) -> _Function:
    """A copy of the bare function, whose assignments to global names nobody else sees."""
    function = inspect.unwrap(function)
    names = function.__globals__ | changes
    return types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
