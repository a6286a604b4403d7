"""Loads a compiled library and runs it on a call's live tensors."""

import contextlib
import functools
import operator
import threading
from pathlib import Path
from typing import Any

import msgspec
import torch

from warmpipe.errors import CorruptArtifact, StoreError
from warmpipe.graph import internals, outputs
from warmpipe.graph.call import Call
from warmpipe.graph.cuda_graphs import CudaGraphs, Way
from warmpipe.keys import package
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Blobs
from warmpipe.keys.records import Record
from warmpipe.system import scratch

_ALIGNMENT = 16  # In bytes. GPU kernels assume it of every input.


class Interface(Record, frozen=True, omit_defaults=True):
    """The `interface` blob. The library takes the tensors, the numbers if any, then the weights."""

    tensors: list[str]
    numbers: list[str]
    weights: int
    output: outputs.Node
    uploads: list[str] = []  # noqa: RUF012
    """The tensors that come on the CPU, and that the library takes on its GPU."""
    capturable: bool = False
    """Whether the library only launches GPU kernels."""


class Runner:
    """A loaded library. It checks nothing: a call gets here only if the graph's key serves it."""

    def __init__(self, key: Key, blobs: Blobs, device: torch.device) -> None:
        try:
            self._interface = msgspec.json.decode(blobs["interface"], type=Interface)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise CorruptArtifact(f"the graph's interface is malformed: {error}") from error
        if self._interface.tensors != sorted(key.call.tensors):
            raise CorruptArtifact("the graph's interface does not match its key")
        tensors = key.call.tensors
        self._dtypes = {name: getattr(torch, tensors[name].dtypes[0]) for name in sorted(tensors)}
        self.device = device
        self._numbers: tuple[object, torch.Tensor] | None = None
        self._busy = threading.Lock()
        self._scratch = scratch.Scratch()
        try:
            with self._on_device():
                run = _load(blobs["package"], self._scratch.path, device)
        except BaseException:
            self._scratch.remove()
            raise
        # Kernels that are not inside the library are read from the folder when first used.
        if device.type == "cpu" or not any(self._scratch.path.rglob("*.cubin")):
            self._scratch.remove()
        self._run = run if device.type == "cpu" else lambda inputs: run(_aligned(inputs))
        self._cuda_graphs = CudaGraphs(self._run, device) if self._interface.capturable else None

    def __call__(self, call: Call, *, capture: bool = False) -> tuple[Any, Way]:
        """The call's output, and how it was run. `capture` asks for a CUDA graph."""
        results, way = self.run(call.arguments.tensors, call.request.numbers, call.weights, capture)
        return outputs.rebuild(self._interface.output, results), way

    def run(
        self,
        tensors: dict[str, torch.Tensor],
        numbers: dict[str, float],
        weights: list[torch.Tensor],
        capture: bool = False,
    ) -> tuple[list[torch.Tensor], Way]:
        if len(weights) != self._interface.weights:
            raise CorruptArtifact("the graph's interface does not match its module")
        # The graph holds the casts that autocast made. It must not be cast a second time.
        uncast = torch.autocast(self.device.type, enabled=False)
        with self._busy, torch.no_grad(), uncast, self._on_device():
            inputs = [self._argument(name, tensors[name]) for name in self._dtypes]
            if self._interface.numbers:
                inputs.append(self._as_tensor([numbers[name] for name in self._interface.numbers]))
            if capture and self._cuda_graphs:
                return self._cuda_graphs.run(inputs, weights)
            return self._run(inputs + weights), "uncaptured_calls"

    @property
    def why_uncaptured(self) -> str:
        if self._cuda_graphs is None:
            return "part of it runs on the CPU, or has sizes that depend on data"
        return self._cuda_graphs.failure or "its sizes or its weights' addresses keep changing"

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        """A library loads on the current device, and runs on that device's current stream."""
        on_gpu = self.device.type == "cuda"
        return torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext()

    def _argument(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        tensor = _row_major(tensor.to(self._dtypes[name]))
        return self._upload(tensor) if name in self._interface.uploads else tensor

    def _as_tensor(self, values: list[float]) -> torch.Tensor:
        """Copies to the device only when a number has changed, or another stream needs them."""
        on_gpu = self.device.type == "cuda"
        wanted = values, on_gpu and torch.cuda.current_stream().cuda_stream
        if self._numbers is None or self._numbers[0] != wanted:
            vector = torch.tensor(values, dtype=torch.float64, device="cpu")
            self._numbers = wanted, self._upload(vector) if on_gpu else vector
        return self._numbers[1]

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copies to the device through pinned memory. Any other copy waits for the device."""
        staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return staged.to(self.device, non_blocking=True)


def _aligned(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Copies those that start at an odd address, as an element of a schedule does."""
    if not functools.reduce(operator.or_, map(torch.Tensor.data_ptr, tensors), 0) % _ALIGNMENT:
        return tensors
    return [internals.clone_with_strides(t) if t.data_ptr() % _ALIGNMENT else t for t in tensors]


def _row_major(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with row-major strides, which `contiguous` spares dimensions of size 1."""
    return tensor.contiguous().view(-1).view(tensor.shape)


def _load(archive: bytes, folder: Path, device: torch.device) -> internals.Run:
    """Loads a private copy of the verified bytes, which nobody can change or delete under it."""
    members = package.unpack(archive)
    libraries = [name for name in members if name.endswith(".so")]
    if len(libraries) != 1:
        raise CorruptArtifact(f"the package holds {len(libraries)} libraries, not one")
    try:
        for name, data in members.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        if run := internals.load_library(folder / libraries[0], device):
            return run
        (folder / "graph.pt2").write_bytes(archive)
        return internals.load_package(folder / "graph.pt2", device)
    except OSError as error:
        raise scratch.unusable(error) from error
    except RuntimeError as error:
        if "failed to map segment" in str(error):
            raise scratch.unusable("it does not allow execution") from error
        raise StoreError(f"this machine can't load the graph: {error}") from error
