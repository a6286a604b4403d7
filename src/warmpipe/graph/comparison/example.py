"""Eager runs of a call: what a graph must match, and the form that its output must take."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.comparison import agreement, made_up, reference
from warmpipe.graph.eager.shadow import Shadow, run_eagerly
from warmpipe.graph.errors import Disagreement, WeightsChanged
from warmpipe.graph.results import outputs, placement
from warmpipe.graph.results.interface import Form, Tensors
from warmpipe.graph.torch_compat import internals
from warmpipe.keys.conditions import Expression

_NOBODY = nullcontext()
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Run = Callable[[Mapping[str, torch.Tensor], Mapping[str, float], Tensors], Tensors]


class Example:
    """Inputs, and what eager code makes of them. It must have no side effects but its state's."""

    def __init__(
        self,
        call: Call,
        conditions: Sequence[Expression] | None,
        shadow: Shadow | None = None,
        tensors: Mapping[str, torch.Tensor] | None = None,
        watching: AbstractContextManager[object] = _NOBODY,
    ) -> None:
        """Runs the shadow on the call's tensors, or on others. Raises `BadCall` if that fails.

        Given the graph's `conditions`, it also runs on made-up values that meet them. The first
        run is made in the context of `watching`.
        """
        shadow = shadow or Shadow(call)
        # Copies, so that an output is a view of one at most.
        self.tensors = {
            name: internals.clone_with_strides(tensor.detach())
            for name, tensor in (tensors or call.arguments.tensors).items()
        }
        self.layout = call.layout_with(self.tensors)
        self._weights = [_Weight(weight) for weight in call.weights]
        self._marks = self._marks_of(call.weights)
        with watching:
            output = run_eagerly(lambda: shadow.run_on(self.tensors))
        shadow.require_settling(output, self.tensors)
        self.output, expected = outputs.flatten(output)
        self._placements = placement.describe(expected, [*self.tensors.values(), *call.weights])
        agreement.require_comparable(expected, self.tensors.values())
        self._devices = [tensor.device for tensor in expected]
        real = self._real = reference.Reference(
            call, shadow, self.tensors, made_up.Values(), output
        )
        del output, expected
        real.measure_noise(call, shadow)
        self._made_up: list[reference.Reference] = []
        if conditions is not None:
            self._made_up = reference.on_made_up_values(
                call, shadow, self.tensors, conditions, real
            )

    def weights(self) -> Tensors:
        """The weights, laid out as they were, whatever has been done to the module since."""
        return [weight.as_traced() for weight in self._weights]

    def bytes_needed(self) -> int:
        """For made-up weights, and for those that have been cast or offloaded since."""
        moved = sum(weight.bytes_moved() for weight in self._weights)
        return moved + max((made.bytes for made in self._made_up), default=0)

    def sources_in(self, traced: outputs.Node) -> list[int]:
        """For each output tensor, the graph's result that has its values."""
        sources = outputs.sources(self.output, traced)
        if sources is None:
            raise Disagreement("traced and eager code return different things")
        return sources

    def views_among(self, traced: outputs.Node) -> set[int]:
        """The graph's results that eager code leaves in the memory of another tensor."""
        pairs = zip(self.sources_in(traced), self._placements, strict=True)
        return {source for source, at in pairs if at.kind == "view" or at.memory}

    def form_for(
        self, run: Run, traced: outputs.Node, *, keeps_evidence: bool = True
    ) -> tuple[Form, Tensors]:
        """Runs a graph. Returns the form and the results, if together they are what eager gave.

        Raises `WeightsChanged` if the two may not have run on the same weights.
        """
        weights = self.weights()
        try:
            for made in self._made_up:
                tensors, own = made.inputs(weights)
                results = run(tensors, made.numbers, own)
                chosen = [results[i] for i in self.sources_in(traced) if i < len(results)]
                made.require_agreement(chosen, tensors if keeps_evidence else None)
                del tensors, own, results, chosen
            return self._real_form(run, traced, weights, keeps_evidence)
        finally:
            if self._marks_of(weights) != self._marks:
                raise WeightsChanged("its weights were changed while its graph was checked")

    def _real_form(
        self, run: Run, traced: outputs.Node, weights: Tensors, keeps_evidence: bool
    ) -> tuple[Form, Tensors]:
        sources, results = self.sources_in(traced), run(self.tensors, self._real.numbers, weights)
        chosen = [results[index] for index in sources if index < len(results)]
        inputs = [*self.tensors.values(), *weights]
        evidence = self.tensors if keeps_evidence else None
        self._real.require_agreement(chosen, evidence)
        if [tensor.device for tensor in chosen] != self._devices:
            raise Disagreement("the graph leaves an output on another device than eager code does")
        form = Form(self.output, placement.simplified(self._placements, chosen, inputs), sources)
        output, received = outputs.flatten(form.filled(results, inputs))
        if output != self.output:
            raise Disagreement("the graph's output can't be put together as eager code's is")
        self._real.require_agreement(received, evidence)
        return form, results

    def _marks_of(self, weights: Tensors) -> list[object]:
        """They change with the values. A count of writes alone would miss those to `.data`."""
        return [*map(_checksum, weights), *(weight.writes() for weight in self._weights)]


class _Weight:
    """A weight of the call. It keeps nothing on a GPU that the model has moved off it."""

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
