"""Runs a call eagerly, to learn the values and the form that a graph's output must have."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.comparison import agreement, made_up
from warmpipe.graph.comparison.reference import Reference, Run, on_made_up_values
from warmpipe.graph.eager.shadow import Shadow, lasting, run_eagerly
from warmpipe.graph.errors import Disagreement, WeightsChanged
from warmpipe.graph.ranks import stand_ins
from warmpipe.graph.results import outputs, placement
from warmpipe.graph.results.interface import Form, Tensors
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.conditions import Expression

_UNWATCHED = nullcontext()
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Example:
    """A call's inputs and eager outputs. The call must have no side effects besides its state."""

    def __init__(
        self,
        call: Call,
        conditions: Sequence[Expression] | None,
        shadow: Shadow | None = None,
        tensors: Mapping[str, torch.Tensor] | None = None,
        watching: AbstractContextManager[object] = _UNWATCHED,
    ) -> None:
        """Runs the shadow on the call's tensors, or on `tensors`. Raises `BadCall` if that fails.

        If the graph's `conditions` are given, it also runs on made-up values that meet them. The
        `watching` context is entered around the first run only.
        """
        shadow = shadow or Shadow(call)
        # Copy the inputs, so that an output can be a view of only one of them.
        self.tensors = {
            name: internals.clone_with_strides(tensor.detach())
            for name, tensor in (tensors or call.arguments.tensors).items()
        }
        self.layout = call.arguments.layout(self.tensors)
        self._weights = [_Weight(lasting(call, weight)) for weight in call.weights]
        self._weight_stamps = self._stamps_of(call.weights)
        with stand_ins.alone() as self.collectives, watching:
            output = run_eagerly(lambda: shadow.run_on(self.tensors))
        shadow.require_stable_state(output, self.tensors)
        self.output, expected = outputs.flatten(output)
        self._placements = placement.describe(expected, [*self.tensors.values(), *call.weights])
        agreement.require_comparable(expected, self.tensors.values())
        self._devices = [tensor.device for tensor in expected]
        self._real = Reference(call, shadow, self.tensors, made_up.Values(), output)
        del output, expected
        self._real.measure_noise(call, shadow)
        self._made_up: list[Reference] = []
        if conditions is not None:
            self._made_up = on_made_up_values(call, shadow, self.tensors, conditions, self._real)

    def weights(self) -> Tensors:
        """Returns the weights as they were laid out, even if the module was since cast or moved."""
        return [weight.as_traced() for weight in self._weights]

    def bytes_needed(self) -> int:
        """Returns the memory that a check needs for made-up weights, and for cast or moved ones."""
        moved = sum(weight.bytes_moved() for weight in self._weights)
        return moved + max((made.bytes for made in self._made_up), default=0)

    def _sources_in(self, traced: outputs.Node) -> list[int]:
        """Returns, for each eager output tensor, the index of the graph's matching result."""
        sources = outputs.sources(self.output, traced)
        if sources is None:
            raise Disagreement("traced and eager code return different things")
        return sources

    def views_among(self, traced: outputs.Node) -> set[int]:
        """Returns the indexes of the results that, in eager code, share another tensor's memory."""
        pairs = zip(self._sources_in(traced), self._placements, strict=True)
        return {source for source, at in pairs if at.kind == "view" or at.memory}

    def check(
        self, run: Run, traced: outputs.Node, *, keeps_evidence: bool = True
    ) -> tuple[Form, Tensors]:
        """Checks a graph against eager code. Returns the output's form and the graph's results.

        Raises `Disagreement`, or `WeightsChanged` if the two may have run on different weights.
        """
        weights = self.weights()
        try:
            sources = self._sources_in(traced)
            for reference in self._made_up:
                reference.check(run, weights, sources, keeps_evidence)
            with stand_ins.alone() as collectives:
                results = self._real.check(run, weights, sources, keeps_evidence)
            if collectives != self.collectives:
                raise Disagreement("the graph makes other collective calls than eager code does")
            return self._form(results, sources, weights, keeps_evidence), results
        finally:
            if self._stamps_of(weights) != self._weight_stamps:
                raise WeightsChanged("its weights were changed while its graph was checked")

    def _form(self, results: Tensors, sources: list[int], weights: Tensors, evidence: bool) -> Form:
        """Works out the form, and checks that filling it gives just what eager code returned."""
        chosen, inputs = [results[index] for index in sources], [*self.tensors.values(), *weights]
        if [tensor.device for tensor in chosen] != self._devices:
            raise Disagreement("the graph leaves an output on another device than eager code does")
        form = Form(self.output, placement.simplified(self._placements, chosen, inputs), sources)
        output, received = outputs.flatten(form.filled(results, inputs))
        if output != self.output:
            raise Disagreement("the graph's output can't be put together as eager code's is")
        self._real.require_agreement(received, self.tensors if evidence else None)
        return form

    def _stamps_of(self, weights: Tensors) -> list[object]:
        """Returns checksums and write counts. A count alone would miss writes through `.data`."""
        return [*map(_checksum, weights), *(weight.writes() for weight in self._weights)]


class _Weight:
    """A weight and its original layout. It holds no GPU memory once the model has moved off."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._tensor = weight if weight.is_cuda else weight.detach()
        self._layout = _layout(weight)

    def bytes_moved(self) -> int:
        shape, _, dtype, _ = self._layout
        return 0 if _layout(self._tensor) == self._layout else shape.numel() * dtype.itemsize

    def writes(self) -> int:
        return 0 if self._tensor.is_inference() else internals.version(self._tensor)

    def as_traced(self) -> torch.Tensor:
        tensor = self._tensor.detach()
        if _layout(tensor) == self._layout:
            return tensor
        shape, strides, dtype, device = self._layout
        if tensor.shape != shape:
            raise Disagreement("a weight was resized while its graph was being built")
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(tensor)


def _checksum(weight: torch.Tensor) -> int:
    real = torch.view_as_real(weight.detach()) if weight.is_complex() else weight.detach()
    integers = _INTEGERS[real.element_size()]
    return int(real.view(integers).sum(dtype=integers))


def _layout(tensor: torch.Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
