"""Replays a GPU library's launches from CUDA graphs, which are captured at run time.

A capture holds for given input sizes and weight addresses, and both are compared on each call.
It reads the weights where they lie, so it follows a change of their values. Inputs are copied in
and outputs are copied out, so between calls a capture needs no memory of its own.
"""

import ctypes
import math
import threading
import time
import weakref
from collections import OrderedDict
from typing import Any, Literal, NamedTuple

import torch

from warmpipe.graph import operators
from warmpipe.graph.device import gpu_memory, switches
from warmpipe.graph.errors import Unsupported
from warmpipe.graph.results.interface import Tensors
from warmpipe.graph.runtime.kernel_watch import KernelWatch
from warmpipe.graph.torch_compat import internals

MAX_CAPTURES = 128
"""The most captures for each library. A regional graph needs one for each of its blocks."""

# No other code can use the pool's memory. With this share, whatever fits with 15% to spare still
# fits. A model that needs more has large kernels, and gains little from a capture.
_SHARE_OF_MEMORY = 1 / 8
_SECONDS_AFTER_NO_ROOM = 600
_TOO_LARGE = "a capture would keep over an eighth of the GPU's usable memory"
_NON_BLOCKING_STREAM = 1

Way = Literal["captures", "replayed_calls", "uncaptured_calls"]


class _Key(NamedTuple):
    shapes: tuple[torch.Size, ...]
    addresses: tuple[int, ...]
    switches: tuple[bool, ...]


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: Tensors
    outputs: Tensors


class _Refusal(NamedTuple):
    reason: str
    until: float = math.inf


class _NoRoom(MemoryError):
    """A capture did not fit. With it, the pool would have at least `size` bytes."""

    def __init__(self, reason: str, size: int) -> None:
        super().__init__(reason)
        self.size = size


class _Pool:
    """The memory that all captures on one device share. Only one of them may run at a time."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()
        self.users: weakref.WeakSet[CudaGraphs] = weakref.WeakSet()
        self._device = device
        self._size = 0
        self._failed: list[torch.cuda.CUDAGraph] = []
        self._capture_stream: torch.cuda.Stream | None = None
        self._last_stream: torch.cuda.Stream | None = None

    def replay(self, capture: _Capture, inputs: Tensors) -> Tensors:
        stream = torch.cuda.current_stream(self._device)
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream
        internals.copy_each(capture.inputs, inputs)
        capture.graph.replay()
        return [output.clone() for output in capture.outputs]

    def capture(self, run: internals.Run, inputs: Tensors, weights: Tensors) -> _Capture:
        """Records a CUDA graph, or raises `_NoRoom`. After any error, empty the pool."""
        # torch frees a pool with its last graph. cuBLAS keeps a workspace there for the stream.
        sibling = next((each for user in self.users for each in user.captures.values()), None)
        if sibling is None:
            self._capture_stream, self._size = _private_stream(self._device), 0
        pool = sibling.graph.pool() if sibling else torch.cuda.graph_pool_handle()
        before = torch.cuda.memory_reserved(self._device)
        free = gpu_memory.within_reach(self._device) - before
        try:
            capture = self._record(run, inputs, weights, pool)
        except RuntimeError as error:
            if gpu_memory.has_run_out(self._device) or gpu_memory.is_lacking(error):
                raise _NoRoom("a capture ran out of memory", self._size + free) from None
            raise
        self._size += torch.cuda.memory_reserved(self._device) - before
        if not self.may_have(self._size):
            raise _NoRoom(_TOO_LARGE, self._size)
        return capture

    def may_have(self, size: int) -> bool:
        return size <= gpu_memory.within_reach(self._device) * _SHARE_OF_MEMORY

    def empty(self) -> None:
        """Drops every capture, which is the only way to free any of the pool."""
        for user in self.users:
            user.captures.clear()
        torch.cuda.empty_cache()

    def _record(self, run: internals.Run, inputs: Tensors, weights: Tensors, pool: Any) -> _Capture:
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(self._capture_stream):
            graph.capture_begin(pool, capture_error_mode="thread_local")
            try:
                copies = [torch.empty_like(tensor) for tensor in inputs]
                outputs = run(copies + weights)
            finally:
                self._end(graph, pool)
            return _Capture(graph, *([*map(internals.unowned, ts)] for ts in (copies, outputs)))

    def _end(self, graph: torch.cuda.CUDAGraph, pool: Any) -> None:
        try:
            graph.capture_end()
        except RuntimeError:
            self._failed.append(graph)  # torch goes on reading it.
            internals.recover_from_capture(graph, self._device, pool)
            raise


_pools: dict[torch.device, _Pool] = {}


def make_room(device: torch.device) -> bool:
    """Frees the device's captures, and pauses new ones. Returns `False` if there were none."""
    if (pool := _pools.get(device)) is None:
        return False
    with pool.lock:
        holders = [user for user in pool.users if user.captures]
        for user in holders:
            user.pause("other work needed the memory of its capture")
        if holders:
            pool.empty()
    return bool(holders)


class CudaGraphs:
    """The captures of one library. Its device must be the current one."""

    def __init__(self, run: internals.Run, device: torch.device) -> None:
        self.captures: OrderedDict[_Key, _Capture] = OrderedDict()
        self._run = run
        self._refusal = _Refusal("", until=0)
        if torch.cuda.get_allocator_backend() != "native":
            # Only torch's own allocator keeps a capture's freed memory for its replays.
            self._refusal = _Refusal("PYTORCH_CUDA_ALLOC_CONF names another backend than native")
        self._pool_sizes: dict[tuple[torch.Size, ...], int] = {}
        """By the inputs' sizes, how large the pool was with a capture that did not fit."""
        self._kernels: KernelWatch | None = None
        self._turned_away: set[int] = set()
        self._pool = _pools.setdefault(device, _Pool(device))
        with self._pool.lock:
            self._pool.users.add(self)

    @property
    def failure(self) -> str | None:
        """Why no capture is tried for now."""
        return self._refusal.reason if time.monotonic() < self._refusal.until else None

    @property
    def why_uncaptured(self) -> str:
        if self.failure or self._pool_sizes:
            return self.failure or _TOO_LARGE
        return "its sizes or its weights' addresses keep changing"

    def pause(self, reason: str) -> None:
        self._refusal = _Refusal(reason, time.monotonic() + _SECONDS_AFTER_NO_ROOM)

    def run(self, inputs: Tensors, weights: Tensors) -> tuple[Tensors, Way]:
        addresses = tuple(map(torch.Tensor.data_ptr, weights))
        key = _Key(tuple(each.shape for each in inputs), addresses, switches.read_by_libraries())
        with self._pool.lock:
            self._drop_if_kernels_changed()
            if capture := self.captures.get(key):
                self.captures.move_to_end(key)
                return self._pool.replay(capture, inputs), "replayed_calls"
            # This run also loads the kernels and makes cuDNN's plans, which a capture can't.
            with operators.noting_calls() as called:
                outputs = self._run(inputs + weights)
            if self.failure is None and self._has_room_for(key):
                self._try_capture(key, inputs, weights, outputs, called)
            return outputs, "captures" if key in self.captures else "uncaptured_calls"

    def _try_capture(
        self, key: _Key, inputs: Tensors, weights: Tensors, outputs: Tensors, called: set[Any]
    ) -> None:
        # A failure costs every other graph its captures, so it is not risked again in vain.
        if key.shapes in self._pool_sizes and not self._pool.may_have(self._pool_sizes[key.shapes]):
            return
        try:
            self._kernels = self._kernels or (KernelWatch(called) if called else None)
        except (Unsupported, RecursionError) as error:
            self._refusal = _Refusal(f"it calls a custom operator, and {error}")
            return
        try:
            if all(other.shapes != key.shapes for other in self.captures):
                torch.cuda.empty_cache()  # The pool may grow, and can't take what is cached.
            self.captures[key] = self._pool.capture(self._run, inputs, weights)
            if called:
                self._require_replay(key, inputs, outputs)
        except (MemoryError, RuntimeError, OSError) as error:
            reason = str(error).strip().partition("\n")[0]
            if isinstance(error, _NoRoom):
                self._pool_sizes[key.shapes] = error.size
            if gpu_memory.is_lacking(error):
                self.pause(reason)
            else:
                self._refusal = _Refusal(reason)
        if self.failure:  # Only here, where no traceback holds the capture any more.
            self._pool.empty()
        elif len(self.captures) > MAX_CAPTURES:
            self.captures.popitem(last=False)
        self._drop_if_kernels_changed()

    def _require_replay(self, key: _Key, inputs: Tensors, expected: Tensors) -> None:
        """Checks a replay's results, since a capture silently omits kernels of other streams."""
        if not all(map(torch.equal, self._pool.replay(self.captures[key], inputs), expected)):
            raise RuntimeError(
                "a replay gave another result. A custom operator may not use the current stream"
            )

    def _drop_if_kernels_changed(self) -> None:
        if self._kernels and not self._kernels.holds():
            self._kernels = None
            self._refusal = _Refusal("it calls a custom operator whose Python reads changing data")
            self.captures.clear()

    def _has_room_for(self, key: _Key) -> bool:
        """Whether to capture. At the limit, a call displaces another only on its second visit."""
        if len(self.captures) < MAX_CAPTURES or hash(key) in self._turned_away:
            return True
        if len(self._turned_away) >= MAX_CAPTURES:
            self._turned_away.clear()
        self._turned_away.add(hash(key))
        return False


def _private_stream(device: torch.device) -> torch.cuda.Stream:
    """A stream that no other thread can be given, as it could one from torch's pool."""
    handle = ctypes.c_void_p()
    if status := ctypes.CDLL("libcuda.so.1").cuStreamCreate(
        ctypes.byref(handle), _NON_BLOCKING_STREAM
    ):
        raise RuntimeError(f"the CUDA driver made no stream: error {status}")
    return torch.cuda.ExternalStream(handle.value, device)
