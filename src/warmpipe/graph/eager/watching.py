"""Sets this thread's trace and profile hooks, and gives them back to any debugger afterwards."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

Hook = Callable[[FrameType, str, Any], Any]


@contextlib.contextmanager
def watching(trace: Hook, profile: Hook | None = None) -> Iterator[None]:
    tracer: Any = sys.gettrace()
    profiler: Any = sys.getprofile()
    sys.settrace(trace)
    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.settrace(tracer)
        sys.setprofile(profiler if callable(profiler) else None)
        if profiler and not callable(profiler):  # `cProfile` hooks in from C.
            profiler.enable()
