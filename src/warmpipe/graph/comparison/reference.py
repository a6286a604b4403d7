"""Eager code's outputs for one set of values, and how much of them is rounding noise."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.comparison import agreement, made_up, rounding
from warmpipe.graph.comparison.agreement import Distance
from warmpipe.graph.eager.shadow import Shadow, run_eagerly
from warmpipe.graph.errors import BadCall, ModelFault
from warmpipe.graph.results import outputs
from warmpipe.graph.results.interface import Tensors
from warmpipe.keys.conditions import Expression

# With few operators or few output elements the noise varies a lot, so it is measured repeatedly.
_MOST_RUNS, _ENOUGH_OPERATIONS, _ENOUGH_ELEMENTS = 8, 300, 64
_HARDLY_NOISE, _MOSTLY_NOISE = 1e-4, 0.05

Run = Callable[[Mapping[str, torch.Tensor], Mapping[str, float], Tensors], Tensors]
"""Runs a graph on tensors, numbers and weights."""


class Reference:
    """The outputs that a graph must match. They are kept on the CPU, to save GPU memory."""

    def __init__(
        self,
        call: Call,
        shadow: Shadow,
        tensors: Mapping[str, torch.Tensor],
        values: made_up.Values,
        output: object = None,
    ) -> None:
        """Runs the shadow, unless its `output` is given. Raises `BadCall` if that fails."""
        self._given, self.values = tensors, values
        self._is_real = output is not None
        self.bytes = values.weights.bytes if values.weights else 0
        self._numbers = {**call.request.numbers, **values.numbers}
        if output is None:
            output = self._run(call, shadow)
        self.output, expected = outputs.flatten(output)
        self.expected = [tensor.detach().to("cpu", copy=True) for tensor in expected]
        self.noise = [Distance()] * len(expected)

    def measure_noise(self, call: Call, shadow: Shadow) -> None:
        """Runs again with random rounding errors, and keeps the largest change of each output."""
        operations = 0
        is_small = any(0 < tensor.numel() < _ENOUGH_ELEMENTS for tensor in self.expected)
        for seed in range(_MOST_RUNS):
            if operations >= _ENOUGH_OPERATIONS and not is_small:
                break
            errors = rounding.RoundingNoise(call, seed)
            with contextlib.suppress(BadCall):
                found = outputs.flatten(self._run(call, shadow, errors))[1]
                distances = map(agreement.distance, found, self.expected)
                self.noise = [
                    Distance(*map(max, *pair)) for pair in zip(self.noise, distances, strict=True)
                ]
                del found
            operations += errors.operations

    @property
    def most_noise(self) -> float:
        return max((each.overall for each in self.noise), default=0)

    def check(self, run: Run, weights: Tensors, sources: list[int], evidence: bool) -> Tensors:
        """Runs a graph on these values, and returns its results if they agree with eager code.

        `sources` says which result is which output. With `evidence`, a failure saves the tensors.
        """
        tensors, weights = self._inputs(weights)
        results = run(tensors, self._numbers, weights)
        chosen = [results[index] for index in sources if index < len(results)]
        self.require_agreement(chosen, tensors if evidence else None)
        return results

    def _inputs(self, real_weights: Tensors) -> tuple[dict[str, torch.Tensor], Tensors]:
        """Returns the tensors, with the strides of the call's own, and the weights."""
        tensors, weights = dict(self._given), self.values.weights
        for name, values in self.values.tensors.items():
            tensors[name] = torch.empty_like(tensors[name]).copy_(values)
        return tensors, weights.among(real_weights) if weights else real_weights

    def require_agreement(
        self, results: Tensors, evidence: Mapping[str, torch.Tensor] | None
    ) -> None:
        values = "" if self._is_real else " on made-up values"
        agreement.require_agreement(results, self.expected, self.noise, evidence, values)

    def _run(
        self, call: Call, shadow: Shadow, noise: rounding.RoundingNoise | None = None
    ) -> object:
        tensors, weights = self._inputs(call.weights)
        pairs = [
            (real, own) for real, own in zip(call.weights, weights, strict=True) if own is not real
        ]
        with shadow.using(pairs, self.values.numbers), rounding.SwappedWeights(pairs, noise):
            return run_eagerly(lambda: shadow.run_on(tensors))


def on_made_up_values(
    call: Call,
    shadow: Shadow,
    tensors: Mapping[str, torch.Tensor],
    conditions: Sequence[Expression],
    real: Reference,
) -> list[Reference]:
    """Returns up to two references on made-up values.

    The first uses the best values that the model accepts and that don't give mostly noise. If its
    noise is very low, the second uses tiny values. Otherwise the second uses the real weights, with
    which a deep layer may matter more than it does among random ones.
    """

    def attempt(values: made_up.Values) -> Reference | None:
        with contextlib.suppress(BadCall, ModelFault):
            made = Reference(call, shadow, tensors, values)
            pairs = zip(made.expected, real.expected, strict=False)
            if made.output == real.output and all(_is_usable(*pair) for pair in pairs):
                made.measure_noise(call, shadow)
                return made
        return None

    possible = filter(None, map(attempt, made_up.choices(call, tensors, conditions)))
    if (best := next(possible, None)) is None:
        return []
    if best.most_noise > _MOSTLY_NOISE:
        best = min(best, next(possible, best), key=lambda each: each.most_noise)
    if best.most_noise < _HARDLY_NOISE:
        second = attempt(made_up.scaled_down(call, best.values))
    else:
        second = attempt(best.values._replace(weights=None)) if best.values.weights else None
    return [best, second] if second else [best]


def _is_usable(made: torch.Tensor, real: torch.Tensor) -> bool:
    if made.numel() and not agreement.is_finite(real):  # For example, a mask that holds -inf.
        return bool(made.float().isfinite().any())
    return agreement.is_finite(made)
