"""Runs a graph on a call's live tensors, and hands back what eager code would."""

import contextlib
import copy
import functools
import operator
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from warmpipe.errors import CorruptArtifact
from warmpipe.graph.call import Call, sizes_in
from warmpipe.graph.device import gpu_memory
from warmpipe.graph.errors import (
    Disagreement,
    ModelFault,
    OutOfMemory,
    RunFailure,
    summary,
)
from warmpipe.graph.fingerprint.fingerprint import Fingerprint, row_major_strides
from warmpipe.graph.ranks import collectives, stand_ins
from warmpipe.graph.results import state
from warmpipe.graph.results.interface import CARRIER, Form, Interface, Tensors, carrier
from warmpipe.graph.runtime import cuda_graphs, library
from warmpipe.graph.runtime.cuda_graphs import CudaGraphs, Way
from warmpipe.graph.runtime.uploaded import UploadedWeights
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.conditions import Expression
from warmpipe.keys.key import Key
from warmpipe.keys.manifest import Blobs, read_blob
from warmpipe.system import forks

if TYPE_CHECKING:
    from warmpipe.graph.comparison.example import Example

_ALIGNMENT = 16  # In bytes. GPU kernels assume it of every input.
_MAX_LAYOUTS = 4096
_AS_IS = contextlib.nullcontext()
_UNCAPTURED: Way = "uncaptured_calls"


class Outcome(NamedTuple):
    """A call's output, whether a CUDA graph made it, and whether it was compared first."""

    output: Any
    way: Way
    was_checked: bool


class Runner:
    """A loaded graph. The caller must have checked that the graph's key serves the call.

    Eager code may act differently at another size or with other strides, and no key shows that. So
    the first call of each layout is compared with eager code, unless the build compared that
    layout.
    """

    def __init__(self, key: Key, blobs: Blobs, device: torch.device) -> None:
        self._interface = read_blob(blobs["interface"], Interface)
        self._ints, names = self._interface.ints, sorted(key.call.tensors)
        if self._interface.tensors != [*names, *(CARRIER + name for name in self._ints)]:
            raise CorruptArtifact("the graph's interface does not match its key")
        self._tensors = {name: key.call.tensors[name] for name in names}
        self._dtypes = {name: getattr(torch, t.dtypes[0]) for name, t in self._tensors.items()}
        self.device, self._device_type, self._conditions = device, device.type, key.call.conditions
        self._numbers: tuple[object, torch.Tensor] | None = None
        self._verdicts: dict[str, Form | Exception] = dict(self._interface.checked)
        self._borrowers: weakref.WeakKeyDictionary[Fingerprint, dict[str, Form | Exception]] = (
            weakref.WeakKeyDictionary()
        )
        self._uploaded = UploadedWeights(self._interface.uploaded_weights, device)
        self._package = blobs["package"]
        self.built_without_weights = self._interface.built_without_weights
        with self._on_device():
            run = library.load(self._package, device)
        self._run = run if device.type == "cpu" else lambda inputs: run(_aligned(inputs))
        self._cuda_graphs = CudaGraphs(self._run, device) if self._interface.capturable else None

    def __call__(self, call: Call, *, capture: bool = False, compare: bool = False) -> Outcome:
        """Runs the call, from a CUDA graph if `capture`. Raises `Disagreement` if it is wrong.

        With `compare`, it is compared with eager code even if its layout has passed before.
        """
        tensors, verdicts = call.arguments.tensors, self._verdicts_for(call)
        if self._interface.written:
            call.written = frozenset(self._interface.written)
            state.require_own_memory(call)
        call.fingerprint.readings.require_not_among(tensors)
        situation = call.layout + self._interface.circumstances(call)
        verdict, results, way = verdicts.get(situation), None, _UNCAPTURED
        # A layout's first check has made-up weights too, which are not worth a capture.
        checks_replay = capture and compare and isinstance(verdict, Form)
        was_checked = False
        if verdict is None or (compare and isinstance(verdict, Form)):
            verdict, results, way = self._check(call, situation, verdicts, checks_replay)
            was_checked = True
        if not isinstance(verdict, Form):
            raise copy.copy(verdict)
        if results is None and call.known_results:
            results = call.known_results.pop(self._package, None)
        # In a check, the answers of other ranks were made up.
        if results is None or (capture and not checks_replay) or self.communicates:
            results, way = self._serve(call, capture)
        call.fingerprint.renew_normed_weights()
        output = verdict.filled(
            results, [*tensors.values(), *call.weights], call.arguments.object_at
        )
        return Outcome(state.write_back(output, call), way, was_checked)

    def run(
        self,
        call: Call,
        tensors: Mapping[str, torch.Tensor],
        numbers: Mapping[str, float],
        weights: Tensors,
    ) -> Tensors:
        """Runs the library on other values than the call's own, and on this rank alone."""
        return self._run_alone(call, tensors, numbers, weights, False)[0]

    def holds_for_all_dtypes(self, form: Form) -> bool:
        """Whether the form can be reused. It can't if an output aliases an input of two dtypes."""
        either = {i for i, tensor in enumerate(self._tensors.values()) if len(tensor.dtypes) > 1}
        return not any(at.kind in ("input", "view") and at.of in either for at in form.placements)

    def has_effects(self, on_other_ranks: bool) -> bool:
        """Whether a run does more than return its output."""
        return self._interface.output.kind == "changed" or (on_other_ranks and self.communicates)

    @property
    def communicates(self) -> bool:
        return self._interface.communicates

    @property
    def why_uncaptured(self) -> str:
        if self.communicates or self._interface.groups:
            return "it works with other ranks, and warmpipe captures no collective"
        if self._cuda_graphs is None:
            return "part of it runs on the CPU, or has sizes that depend on data"
        return self._cuda_graphs.why_uncaptured

    def _run_alone(
        self,
        call: Call,
        tensors: Mapping[str, torch.Tensor],
        numbers: Mapping[str, float],
        weights: Tensors,
        capture: bool,
    ) -> tuple[Tensors, Way]:
        with stand_ins.alone(), self._with_groups_of(call):
            return self._launch(tensors, {**numbers, **call.request.ints}, weights, capture)

    def _serve(self, call: Call, capture: bool) -> tuple[Tensors, Way]:
        tensors, numbers = call.arguments.tensors, call.request.numbers
        if self._ints:
            numbers = numbers | call.request.ints
        call.has_had_effects = self.communicates
        try:
            with self._with_groups_of(call):
                return self._launch(tensors, numbers, call.weights, capture)
        except RunFailure:
            # Nearly always, the call is at fault, and eager code raises a clearer error.
            shadow = forks.imported("warmpipe.graph.eager.shadow")
            shadow.run_eagerly(shadow.Shadow(call).run)
            raise

    def _with_groups_of(self, call: Call) -> contextlib.AbstractContextManager[object]:
        if not (names := self._interface.groups):
            return _AS_IS
        return collectives.using([*map(call.fingerprint.readings.group, names)])

    def _verdicts_for(self, call: Call) -> dict[str, Form | Exception]:
        if self._interface.borrows:  # Another module, or process, may have found other values.
            return self._borrowers.setdefault(call.fingerprint, {})
        return self._verdicts

    def _check(
        self, call: Call, situation: str, verdicts: dict[str, Form | Exception], capture: bool
    ) -> tuple[Form, Tensors, Way]:
        """Compares the call with eager code. With `capture`, a CUDA graph makes the results."""
        way = _UNCAPTURED

        def replay(
            tensors: Mapping[str, torch.Tensor], numbers: Mapping[str, float], _: Tensors
        ) -> Tensors:
            nonlocal way
            results, way = self._run_alone(call, tensors, numbers, call.weights, True)
            return results

        if len(verdicts) >= _MAX_LAYOUTS and situation not in verdicts:
            verdicts.clear()
        # The graph gets inputs of any strides in one layout, so made-up values show nothing new.
        passed = {sizes_in(at) for at, verdict in [*verdicts.items()] if type(verdict) is Form}
        # A replay takes only the real weights.
        needs_made_up = not capture and sizes_in(situation) not in passed
        conditions = self._conditions_for(call) if needs_made_up else None
        module = forks.imported("warmpipe.graph.comparison.example")  # Most starts need none.
        try:
            example: Example = module.Example(
                call, self._interface.output, conditions, is_first=not passed
            )
            verdict, results = example.check(
                replay if capture else functools.partial(self.run, call)
            )
        except (Disagreement, ModelFault) as error:
            verdicts[situation] = Disagreement(str(error))
            raise Disagreement(str(error)) from None
        if self.holds_for_all_dtypes(verdict):
            verdicts[situation] = verdict
        return verdict, results, way

    def _conditions_for(self, call: Call) -> list[Expression]:
        """What made-up values must meet. An earlier release's graph has a tuple's floats fixed."""
        numbers, taken = call.request.numbers, self._interface.numbers
        fixed = [["==", name, value] for name, value in numbers.items() if name not in taken]
        return [*self._conditions, *fixed]

    def _launch(
        self,
        tensors: Mapping[str, torch.Tensor],
        numbers: Mapping[str, float],
        weights: Tensors,
        capture: bool,
    ) -> tuple[Tensors, Way]:
        if len(weights) != self._interface.weights:
            raise CorruptArtifact("the graph's interface does not match its module")
        # The graph holds the casts that autocast made. It must not be cast a second time.
        kind = self._device_type
        uncast = torch.autocast(kind, enabled=False) if torch.is_autocast_enabled(kind) else _AS_IS
        try:
            with torch.no_grad() if torch.is_grad_enabled() else _AS_IS, uncast, self._on_device():
                inputs = [self._argument(name, tensors[name]) for name in self._dtypes]
                inputs += (carrier(int(numbers[name]), self.device) for name in self._ints)
                if names := self._interface.numbers:
                    inputs.append(self._as_tensor([numbers[name] for name in names]))
                given = self._uploaded.among(weights)
                if capture and self._cuda_graphs:
                    return self._cuda_graphs.run(inputs, given)
                return self._run(inputs + given), _UNCAPTURED
        except RuntimeError as error:
            if not (gpu_memory.has_run_out(self.device) or gpu_memory.is_lacking(error)):
                raise RunFailure(f"its graph failed to run: {summary(error)}") from error
        if not cuda_graphs.make_room(self.device) or self.communicates:
            raise OutOfMemory("its graph ran out of memory")
        return self._launch(tensors, numbers, weights, False)

    def _on_device(self) -> contextlib.AbstractContextManager[object]:
        """Makes the graph's device the current one, since that is where a library runs."""
        return torch.cuda.device(self.device) if self._device_type == "cuda" else _AS_IS

    def _argument(self, name: str, tensor: torch.Tensor) -> torch.Tensor:
        dtype = self._dtypes[name]
        tensor = _row_major(tensor if tensor.dtype is dtype else tensor.to(dtype))
        return self._upload(tensor) if name in self._interface.uploads else tensor

    def _as_tensor(self, values: list[float]) -> torch.Tensor:
        """The numbers as one tensor. It is made again only for new values or another stream."""
        on_gpu = self._device_type == "cuda"
        # In hexadecimal, since 0.0 equals -0.0.
        wanted = (
            [float(v).hex() for v in values],
            on_gpu and torch.cuda.current_stream().cuda_stream,
        )
        latest = self._numbers
        if latest is None or latest[0] != wanted:
            vector = torch.tensor(values, dtype=torch.float64, device="cpu")
            latest = self._numbers = wanted, self._upload(vector) if on_gpu else vector
        return latest[1]

    def _upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Copies to the device through pinned memory. Any other copy waits for the device."""
        staged = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
        return staged.to(self.device, non_blocking=True)


def _aligned(tensors: Tensors) -> Tensors:
    """Replaces misaligned tensors, such as one element of a schedule, with aligned copies."""
    if not functools.reduce(operator.or_, map(torch.Tensor.data_ptr, tensors), 0) % _ALIGNMENT:
        return tensors
    return [internals.clone_with_strides(t) if t.data_ptr() % _ALIGNMENT else t for t in tensors]


def _row_major(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with row-major strides. `contiguous` alone ignores dimensions of size 1."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    strides = row_major_strides(shape := tensor.shape)
    return tensor if tensor.stride() == strides else tensor.contiguous().as_strided(shape, strides)
