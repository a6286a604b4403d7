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

from warmpipe.graph.torch_compat import torch_versions
from warmpipe.graph.torch_compat.patching import Patch, original, refuse
from warmpipe.graph.tracing import backends, shapes

_Function = Callable[..., Any]


class _InTracingThread:
    """A flag that is true only in the thread that is tracing."""

    thread: int | None = None

    def __bool__(self) -> bool:
        return threading.get_ident() == self.thread

    def __eq__(self, other: object) -> bool:
        return other is self or bool(self) == other

    def match(self, message: str) -> bool:
        """Lets the flag be a warnings filter's pattern, which matches only in that thread."""
        return bool(self)


_is_tracing = _InTracingThread()
_before_export: dict[str, object] = {}


@contextlib.contextmanager
def confined_to_this_thread() -> Iterator[None]:
    """Confines an export to this thread. Our other exports, and `torch.compile`, wait for it."""
    with compile_lock, contextlib.ExitStack() as undo:
        undo.callback(setattr, _is_tracing, "thread", _is_tracing.thread)
        _is_tracing.thread = threading.get_ident()
        undo.enter_context(_ignoring_warnings())
        for owner, name in _flags():
            undo.callback(Patch(owner, name, _is_tracing).undo)
        for owner, name, replacement in _functions():
            undo.callback(Patch(owner, name, by_thread(replacement, original(owner, name))).undo)
        _before_export.clear()
        _before_export.update(_seen_by_other_threads())
        yield


def require_confined() -> None:
    """Raises `CompileError` if the export that is running has changed what other threads see."""
    for name, value in _seen_by_other_threads().items():
        if value is not _before_export[name]:
            refuse(f"changes {name} for all threads while it exports")
    if not shapes.is_bool_recorded():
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
    """Silences this thread only. `catch_warnings` would silence all, and drop their new filters."""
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
    """Yields (owner, name, replacement) for each function that the tracing thread sees replaced."""
    for name in ("_ignore_backend_decomps", "_compiling_state_context", "_override_builtin_ops"):
        yield _trace, name, contextlib.nullcontext
    # Export prints and logs the partial graph when it fails. We give one warning instead.
    yield builtins, "print", lambda *args, **kwargs: None
    yield logging.Logger, "isEnabledFor", lambda logger, level: False
    yield warnings.catch_warnings, "__enter__", lambda *_: []
    yield warnings.catch_warnings, "__exit__", lambda *_: None
    for name in ("simplefilter", "filterwarnings"):
        yield warnings, name, lambda *args, **kwargs: None
    # Saving builds a canonical copy of the program and then throws it away.
    yield serialize, "canonicalize", lambda program, *args, **kwargs: program
    trace = with_own_globals(original(_symbolic_trace.Tracer, "trace"), _new_patcher=_NoPatches)
    yield _symbolic_trace.Tracer, "trace", _without_stack_traces(trace)
    yield from backends.unconditional_choices()
    yield from torch_versions.deciding_slices()
    yield torch.SymBool, "__bool__", shapes.recording_bool

    # Let export patch private copies of `max`, `min` and `pow`, and use those in this thread.
    copies: Any = types.SimpleNamespace(max=max, min=min, pow=math.pow)
    own = with_own_globals(
        original(non_strict_utils, "_override_builtin_ops"), builtins=copies, math=copies
    )
    with contextlib.contextmanager(own)():
        yield from ((builtins, "max", copies.max), (builtins, "min", copies.min))
        yield math, "pow", copies.pow


class _NoPatches(_symbolic_trace._Patcher):
    """A patcher that does nothing. The real one tracks submodules, and our program has none."""

    def patch(self, *args: Any, **kwargs: Any) -> None:
        pass

    def patch_method(self, *args: Any, **kwargs: Any) -> None:
        pass


def _without_stack_traces(trace: _Function) -> _Function:
    """Turns off the nodes' stack traces. They take a tenth of an export, and nothing reads them."""

    def traced(tracer: Any, *args: Any, **kwargs: Any) -> Any:
        tracer.record_stack_traces = False
        return trace(tracer, *args, **kwargs)

    return traced


def by_thread(tracing: _Function, others: _Function) -> _Function:
    """A function that is `tracing` in the thread that traces, and `others` in all others."""
    return lambda *args, **kwargs: (tracing if _is_tracing else others)(*args, **kwargs)


def with_own_globals(function: Any, **changes: object) -> _Function:
    """Copies the undecorated function with private globals, so no one else sees what it assigns."""
    function = inspect.unwrap(function)
    names = function.__globals__ | changes
    return types.FunctionType(
        function.__code__, names, None, function.__defaults__, function.__closure__
    )
