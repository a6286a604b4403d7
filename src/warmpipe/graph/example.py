"""An eager run of a call: what a graph must match, and the form that its output must take."""

from collections.abc import Callable, Mapping

import torch

from warmpipe.graph import agreement, internals, outputs, placement
from warmpipe.graph.call import Call
from warmpipe.graph.faults import Disagreement
from warmpipe.graph.interface import Form, Tensors
from warmpipe.graph.tracing.shadow import Shadow, run_eagerly

Run = Callable[[Mapping[str, torch.Tensor], Mapping[str, float], Tensors], Tensors]


class Example:
    """Inputs, and what eager code makes of them. It must have no side effects but its state's."""

    def __init__(
        self,
        call: Call,
        shadow: Shadow | None = None,
        tensors: Mapping[str, torch.Tensor] | None = None,
    ) -> None:
        """Runs the shadow on the call's tensors, or on others. Raises `BadCall` if that fails."""
        shadow = shadow or Shadow(call)
        # Copies, so that an output is a view of one at most.
        self.tensors = {
            name: internals.clone_with_strides(tensor.detach())
            for name, tensor in (tensors or call.arguments.tensors).items()
        }
        self.layout = call.layout_with(self.tensors)
        self.numbers = call.request.numbers
        self._weights = [_Weight(weight) for weight in call.weights]
        output = run_eagerly(lambda: shadow.run_on(self.tensors))
        shadow.require_settling(output, self.tensors)
        self.output, expected = outputs.flatten(output)
        self._placements = placement.describe(expected, [*self.tensors.values(), *call.weights])
        agreement.require_comparable(expected, self.tensors.values())
        # On the host, so that the graph and the compiler have all the room that eager code had.
        self._expected = [tensor.detach().to("cpu", copy=True) for tensor in expected]
        self._devices = [tensor.device for tensor in expected]
        dtypes = call.fingerprint.dtypes | {t.dtype for t in (*expected, *self.tensors.values())}
        self._tolerance = agreement.tolerance(
            dtypes, call.request.key.call.switches, call.fingerprint.activation_dtypes
        )

    def weights(self) -> Tensors:
        """The weights, laid out as they were, whatever has been done to the module since."""
        return [weight.as_traced() for weight in self._weights]

    def bytes_moved(self) -> int:
        """What `weights` would have to copy, as the module has been cast or offloaded since."""
        return sum(weight.bytes_moved() for weight in self._weights)

    def sources_in(self, traced: outputs.Node) -> list[int]:
        """For each output tensor, the graph's result that has its values."""
        if outputs.has_records(traced):
            return list(range(len(self._expected)))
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
        """Runs a graph. Returns the form and the results, if together they are what eager gave."""
        sources, weights = self.sources_in(traced), self.weights()
        results = run(self.tensors, self.numbers, weights)
        chosen = [results[index] for index in sources if index < len(results)]
        inputs = [*self.tensors.values(), *weights]
        evidence = self.tensors if keeps_evidence else None
        agreement.require_agreement(chosen, self._expected, self._tolerance, evidence)
        if [tensor.device for tensor in chosen] != self._devices:
            raise Disagreement("the graph leaves an output on another device than eager code does")
        form = Form(self.output, placement.simplified(self._placements, chosen, inputs), sources)
        output, received = outputs.flatten(form.filled(results, inputs))
        if output != self.output:
            raise Disagreement("the graph's output can't be put together as eager code's is")
        agreement.require_agreement(received, self._expected, self._tolerance, evidence)
        return form, results


class _Weight:
    """A weight of the call. It keeps nothing on a GPU that the model has moved off it."""

    def __init__(self, weight: torch.Tensor) -> None:
        self._tensor = weight if weight.is_cuda else weight.detach()
        self._layout = _layout(weight)

    def bytes_moved(self) -> int:
        shape, _, dtype, _ = self._layout
        return 0 if _layout(self._tensor) == self._layout else shape.numel() * dtype.itemsize

    def as_traced(self) -> torch.Tensor:
        tensor = self._tensor.detach()
        if _layout(tensor) == self._layout:
            return tensor
        shape, strides, dtype, device = self._layout
        if tensor.shape != shape:
            raise Disagreement("a weight was resized while its graph was being built")
        return torch.empty_strided(shape, strides, dtype=dtype, device=device).copy_(tensor)


def _layout(tensor: torch.Tensor) -> tuple[torch.Size, tuple[int, ...], torch.dtype, torch.device]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
