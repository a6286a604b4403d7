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
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.convert_frame import compile_lock
from torch._export import non_strict_utils
from torch._export.serde import serialize
from torch.export import _trace
from torch.fx import _symbolic_trace

from warmpipe.graph.torch_compat.patching import Patch, original, refuse
from warmpipe.graph.tracing import backends, shapes

_Function = Callable[..., Any]


class _InTracingThread:
    """A flag that is true in one thread, while that traces."""

    thread: int | None = None

    def __bool__(self) -> bool:
        return threading.get_ident() == self.thread

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self) == other

    def match(self, message: str) -> bool:
        """As the pattern of a warnings filter."""
        return bool(self)


_is_tracing = _InTracingThread()
_outside: dict[str, object] = {}


@contextlib.contextmanager
def confined_to_this_thread() -> Iterator[None]:
    """Sets up for an export in this thread. Other exports of ours, and `torch.compile`, wait."""
    with compile_lock, contextlib.ExitStack() as undo:
        undo.callback(setattr, _is_tracing, "thread", _is_tracing.thread)
        _is_tracing.thread = threading.get_ident()
        undo.enter_context(_ignoring_warnings())
        for owner, name in _flags():
            undo.callback(Patch(owner, name, _is_tracing).undo)
        for owner, name, replacement in _functions():
            undo.callback(Patch(owner, name, _by_thread(replacement, original(owner, name))).undo)
        _outside.clear()
        _outside.update(_seen_by_other_threads())
        yield


def require_confined() -> None:
    """For the middle of an export. Raises `CompileError` if that has changed what others see."""
    for name, value in _seen_by_other_threads().items():
        if value is not _outside[name]:
            refuse(f"changes {name} for all threads while it exports")
    if not shapes.notes_questions():
        refuse("does not call SymBool.__bool__")


def _seen_by_other_threads() -> dict[str, object]:
    return {
        "cuDNN's switch": torch.backends.cudnn.enabled,
        "oneDNN's switch": torch.backends.mkldnn.enabled,
        "max": builtins.max,
        "Module.__call__": torch.nn.Module.__call__,
        "is_compiling": torch.compiler._is_compiling_flag,
    }


@contextlib.contextmanager
def _ignoring_warnings() -> Iterator[None]:
    """`catch_warnings` would silence every thread, and undo the filters that those add."""
    rule: Any = ("ignore", _is_tracing, Warning, None, 0)
    filters: Any = warnings.filters
    filters.insert(0, rule)
    try:
        yield
    finally:
        with contextlib.suppress(ValueError):
            filters.remove(rule)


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
    yield warnings.catch_warnings, "__enter__", lambda *_: []
    yield warnings.catch_warnings, "__exit__", lambda *_: None
    for name in ("simplefilter", "filterwarnings"):
        yield warnings, name, lambda *args, **kwargs: None
    # Saving makes a second form of the program, only to see that it can.
    yield serialize, "canonicalize", lambda program, *args, **kwargs: program
    trace = _with_own_globals(original(_symbolic_trace.Tracer, "trace"), _new_patcher=_NoPatches)
    yield _symbolic_trace.Tracer, "trace", _without_stack_traces(trace)
    yield from backends.unconditional_choices()
    yield torch.SymBool, "__bool__", shapes.noting_truth

    copies: Any = types.SimpleNamespace(max=max, min=min, pow=math.pow)
    own = _with_own_globals(
        original(non_strict_utils, "_override_builtin_ops"), builtins=copies, math=copies
    )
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
