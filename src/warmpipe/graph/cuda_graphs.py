"""Replays a GPU library's launches from CUDA graphs, which are captured at run time.

A capture holds for given input sizes and weight addresses, and both are compared on each call.
It reads the weights where they lie, so it follows a change of their values. Inputs are copied in
and outputs are copied out, so between calls a capture needs no memory of its own.
"""

import ctypes
import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Literal, NamedTuple

import torch

from warmpipe.graph import internals, switches

MAX_CAPTURES = 128
"""For each library. The blocks of a regional graph need one each."""

_NON_BLOCKING_STREAM = 1

Way = Literal["captures", "replayed_calls", "uncaptured_calls"]


class _Capture(NamedTuple):
    graph: torch.cuda.CUDAGraph
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]


class _Pool:
    """The memory that all captures on one device share, and so must take turns in."""

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()
        self._device = device
        self._graphs: weakref.WeakSet[torch.cuda.CUDAGraph] = weakref.WeakSet()
        self._failed: list[torch.cuda.CUDAGraph] = []
        self._capture_stream: torch.cuda.Stream | None = None
        self._last_stream: torch.cuda.Stream | None = None

    def replay(self, capture: _Capture, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        stream = torch.cuda.current_stream(self._device)
        if self._last_stream is not None and self._last_stream != stream:
            stream.wait_stream(self._last_stream)
        self._last_stream = stream
        for target, source in zip(capture.inputs, inputs, strict=True):
            target.copy_(source)
        capture.graph.replay()
        return [output.clone() for output in capture.outputs]

    def capture(
        self, run: internals.Run, inputs: list[torch.Tensor], weights: list[torch.Tensor]
    ) -> _Capture:
        # torch frees a pool with its last graph. cuBLAS keeps a workspace there for the stream.
        sibling = next(iter(self._graphs), None)
        if sibling is None:
            self._capture_stream = _private_stream(self._device)
        pool = sibling.pool() if sibling else torch.cuda.graph_pool_handle()
        graph = torch.cuda.CUDAGraph()
        with torch.inference_mode(False), torch.no_grad(), torch.cuda.stream(self._capture_stream):
            try:
                graph.capture_begin(pool, capture_error_mode="thread_local")
                try:
                    copies = [torch.empty_like(tensor) for tensor in inputs]
                    outputs = run(copies + weights)
                finally:
                    graph.capture_end()
            except RuntimeError:
                # torch goes on recording into that pool, and reading that graph.
                self._graphs.clear()
                self._failed.append(graph)
                internals.recover_from_capture(self._device, pool)
                raise
            self._graphs.add(graph)
            return _Capture(graph, *([*map(internals.unowned, ts)] for ts in (copies, outputs)))


_pools: dict[torch.device, _Pool] = {}


class CudaGraphs:
    """The captures of one library. Its device must be the current one."""

    def __init__(self, run: internals.Run, device: torch.device) -> None:
        self.failure: str | None = None
        """Why a capture failed. No other is tried."""
        self._run = run
        self._pool = _pools.setdefault(device, _Pool(device))
        self._captures: OrderedDict[Hashable, _Capture] = OrderedDict()
        self._turned_away: set[int] = set()

    def run(
        self, inputs: list[torch.Tensor], weights: list[torch.Tensor]
    ) -> tuple[list[torch.Tensor], Way]:
        addresses = tuple(map(torch.Tensor.data_ptr, weights))
        key = tuple(tensor.shape for tensor in inputs), addresses, switches.read_by_libraries()
        with self._pool.lock:
            if capture := self._captures.get(key):
                self._captures.move_to_end(key)
                return self._pool.replay(capture, inputs), "replayed_calls"
            # This run also loads the kernels and makes cuDNN's plans, which a capture can't.
            outputs = self._run(inputs + weights)
            if self.failure is None and self._has_room_for(key):
                try:
                    self._captures[key] = self._pool.capture(self._run, inputs, weights)
                except (RuntimeError, OSError) as error:
                    self.failure = str(error).strip().partition("\n")[0]
                else:
                    if len(self._captures) > MAX_CAPTURES:
                        self._captures.popitem(last=False)
                    return outputs, "captures"
            return outputs, "uncaptured_calls"

    def _has_room_for(self, key: Hashable) -> bool:
        """Whether to capture. Once full, only a call that comes again displaces another."""
        if len(self._captures) < MAX_CAPTURES or hash(key) in self._turned_away:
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
