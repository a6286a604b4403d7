"""Loads a compiled library and runs it on a call's live tensors."""

import threading
from pathlib import Path
from typing import Any

import msgspec
import torch

from warmpipe import package, scratch
from warmpipe.errors import CorruptArtifact, StoreError
from warmpipe.graph import internals, outputs
from warmpipe.graph.state.call import Call
from warmpipe.key import Key, Record
from warmpipe.manifest import Blobs


class Interface(Record, frozen=True):
    """The `interface` blob. The library takes the tensors, the numbers if any, then the weights."""

    tensors: list[str]
    numbers: list[str]
    weights: int
    output: outputs.Node


class Runner:
    """Checks nothing: a call gets here only if the graph's key serves it."""

    def __init__(self, key: Key, blobs: Blobs, device: torch.device) -> None:
        try:
            self._interface = msgspec.json.decode(blobs["interface"], type=Interface)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise CorruptArtifact(f"the graph's interface is malformed: {error}") from error
        if self._interface.tensors != sorted(key.call.tensors):
            raise CorruptArtifact("the graph's interface does not match its key")
        tensors = key.call.tensors
        self._dtypes = {name: getattr(torch, tensors[name].dtypes[0]) for name in sorted(tensors)}
        self._device = device
        self._numbers: tuple[list[float], torch.Tensor] | None = None
        self._busy = threading.Lock()
        self._scratch = scratch.Scratch()
        try:
            self._run = _load(blobs["package"], self._scratch.path, device)
        except BaseException:
            self._scratch.remove()
            raise
        if device.type == "cpu":  # GPU kernels are read from the folder when first used.
            self._scratch.remove()

    def __call__(self, call: Call) -> Any:
        results = self.run(call.arguments.tensors, call.request.numbers, call.weights)
        return outputs.rebuild(self._interface.output, results)

    def run(
        self,
        tensors: dict[str, torch.Tensor],
        numbers: dict[str, float],
        weights: list[torch.Tensor],
    ) -> list[torch.Tensor]:
        if len(weights) != self._interface.weights:
            raise CorruptArtifact("the graph's interface does not match its module")
        inputs = [_row_major(tensors[name].to(dtype)) for name, dtype in self._dtypes.items()]
        if self._interface.numbers:
            inputs.append(self._as_tensor([numbers[name] for name in self._interface.numbers]))
        # The graph holds the casts that autocast made. It must not be cast a second time.
        with self._busy, torch.no_grad(), torch.autocast(self._device.type, enabled=False):
            if self._device.type == "cpu":
                return self._run(inputs + weights)
            with torch.cuda.device(self._device):  # It runs on that device's current stream.
                return self._run(inputs + weights)

    def _as_tensor(self, values: list[float]) -> torch.Tensor:
        """Copies to the device only when a number has changed."""
        latest = self._numbers
        if latest is None or latest[0] != values:
            latest = values, torch.tensor(values, dtype=torch.float64, device=self._device)
            self._numbers = latest
        return latest[1]


def _row_major(tensor: torch.Tensor) -> torch.Tensor:
    """`contiguous` alone would leave odd strides on dimensions of size 1."""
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
