"""Runs a call eagerly, to learn the values and the form that a graph's output must have."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch

from warmpipe.graph.call import Call
from warmpipe.graph.comparison import agreement, made_up
from warmpipe.graph.comparison.inputs import TracedInputs, copies, shared_storages
from warmpipe.graph.comparison.reference import Reference, Run
from warmpipe.graph.comparison.variations import Variations
from warmpipe.graph.comparison.weights import TracedWeights
from warmpipe.graph.eager import real
from warmpipe.graph.eager.shadow import Shadow, run_eagerly
from warmpipe.graph.errors import BadCall, ChangedMeanwhile, Disagreement, ModelFault
from warmpipe.graph.ranks import stand_ins
from warmpipe.graph.results import outputs, placement, state
from warmpipe.graph.results.interface import Form, Tensors
from warmpipe.graph.results.placement import Placement
from warmpipe.keys.conditions import Expression

_UNWATCHED = nullcontext()


class Example:
    """A call's inputs and eager outputs, against which a graph can be checked, now or later."""

    def __init__(
        self,
        call: Call,
        traced: outputs.Node,
        conditions: Sequence[Expression] | None,
        *,
        is_first: bool = True,
        shadow: Shadow | None = None,
        tensors: Mapping[str, torch.Tensor] | None = None,
        watching: AbstractContextManager[object] = _UNWATCHED,
    ) -> None:
        """Runs the real call, or else the shadow on `tensors`. Raises `BadCall` if that fails.

        `traced` is the graph's output. If the graph's `conditions` are given, the shadow also runs
        on made-up values that meet them. After a graph's first check, it does so only if the call
        may hide a fault. The `watching` context is entered around the first run.
        """
        self._traced = traced
        given = tensors or call.arguments.tensors
        self._inputs = TracedInputs(call, tensors)
        self.tensors = self._inputs.tensors
        self.layout = call.arguments.layout(given)
        self._weights = weights = TracedWeights(call)
        self._variations = variations = Variations(call, shadow, self.tensors, weights.as_traced)
        with stand_ins.alone() as self.collectives, watching:
            if tensors:
                given = self.tensors
                output = run_eagerly(lambda: variations.shadow.run_on(self.tensors))
            else:
                watched = () if is_first else call.weights
                output = real.run(call, traced, self.tensors, watched, self._inputs.have_changed)
        if state.in_module(output):  # With that state, it may write to the tensors.
            variations.shadow.require_stable_state(output, copies(self.tensors))
        self._real = Reference(variations, made_up.NONE, output)
        expected = outputs.flatten(output)[1]
        agreement.require_comparable(expected, self.tensors.values())
        self._devices = [tensor.device for tensor in expected]
        self._placements = self._placements_of(expected, [*given.values()], call)
        del output, expected
        self._made_up: list[Reference] = []
        self._further: Iterator[Reference] = iter(())
        if conditions is not None:
            self._make_up(conditions, is_first=is_first)

    def _make_up(self, conditions: Sequence[Expression], *, is_first: bool) -> None:
        """Runs on one set of made-up values at a first check, and on another for a blind call."""
        variations, call = self._variations, self._variations.call
        is_blind = made_up.may_hide_faults(call, self.tensors, self._real.expected)
        choices = functools.partial(made_up.choices, call, self.tensors, conditions)
        self._further = _usable(variations, choices(), self._real)
        is_exact = made_up.is_exact(call)
        if is_first and is_exact:
            # Tiny values test the norms' epsilons, but only the middle of a function like tanh.
            tiny = made_up.scaled_down(call, next(choices()))
            self._made_up += _usable(variations, [tiny], self._real)
        if is_blind or (is_first and not self._made_up):
            self._made_up += itertools.islice(self._further, 1)
        if is_first and is_blind and not is_exact:
            # Among random weights, a deep layer's fault may stay below the noise of 16 bits.
            with_weights = [each.values for each in self._made_up if each.values.weights]
            real_weights = (values._replace(weights=None) for values in with_weights)
            self._made_up += _usable(variations, real_weights, self._real)

    def weights(self) -> Tensors:
        """Returns the weights as they were laid out, even if the module was since cast or moved."""
        return self._weights.as_traced()

    def bytes_needed(self) -> int:
        """Returns the memory that a check needs for made-up weights, and for cast or moved ones."""
        made = [each.values.weights.bytes for each in self._made_up if each.values.weights]
        return self._weights.bytes_moved() + max(made, default=0)

    def views(self) -> set[int]:
        """Returns the indexes of the results that, in eager code, share another tensor's memory."""
        pairs = zip(self._sources(), self._placements, strict=True)
        return {source for source, at in pairs if at.kind == "view" or at.memory}

    def check(self, run: Run, *, keeps_evidence: bool = True) -> tuple[Form, Tensors]:
        """Checks a graph against eager code. Returns the output's form and the graph's results.

        Raises `Disagreement`, or `ChangedMeanwhile` if the two may have run on different weights.
        """
        try:
            sources = self._sources()
            for reference in self._made_up:
                reference.check(run, sources, keeps_evidence=keeps_evidence)
                if reference.is_mostly_noise and len(self._made_up) == 1:
                    self._made_up += itertools.islice(self._further, 1)
            with stand_ins.alone() as collectives:
                results = self._real.check(run, sources, keeps_evidence=keeps_evidence)
            if collectives != self.collectives:
                raise Disagreement("the graph makes other collective calls than eager code does")
            return self._form(results, sources, keeps_evidence), results
        finally:
            if self._weights.have_changed():
                raise ChangedMeanwhile("its weights were changed while its graph was checked")
            if self._inputs.have_changed():
                raise ChangedMeanwhile("its inputs were changed while its graph was checked")

    def _sources(self) -> list[int]:
        """Returns, for each eager output tensor, the index of the graph's matching result."""
        sources = outputs.sources(self._real.output, self._traced)
        if sources is None:
            raise Disagreement("traced and eager code return different things")
        return sources

    def _placements_of(self, expected: Tensors, given: Tensors, call: Call) -> list[Placement]:
        """If arguments share their memory, only a run on copies shows whose view an output is."""
        found = placement.describe(expected, [*given, *call.weights])
        shared = shared_storages([*given, *call.weights]) & {t.untyped_storage() for t in given}
        views = (tensor for tensor, at in zip(expected, found, strict=True) if at.kind == "view")
        if not any(view.untyped_storage() in shared for view in views):
            return found
        node, apart = outputs.flatten(self._variations.run(made_up.NONE))
        if node != self._real.output:
            raise Disagreement("it returns other things if its arguments share their memory")
        return placement.describe(apart, [*self.tensors.values(), *call.weights])

    def _form(self, results: Tensors, sources: list[int], keeps_evidence: bool) -> Form:
        """Works out the form, and checks that filling it gives just what eager code returned."""
        chosen = [results[index] for index in sources]
        inputs = [*self.tensors.values(), *self.weights()]
        if [tensor.device for tensor in chosen] != self._devices:
            raise Disagreement("the graph leaves an output on another device than eager code does")
        placements = placement.simplified(self._placements, chosen, inputs)
        form = Form(self._real.output, placements, sources)
        output, received = outputs.flatten(form.filled(results, inputs))
        if output != self._real.output:
            raise Disagreement("the graph's output can't be put together as eager code's is")
        self._real.require_agreement(received, self.tensors if keeps_evidence else None)
        return form


def _usable(
    variations: Variations, choices: Iterable[made_up.Values], real: Reference
) -> Iterator[Reference]:
    """Yields a reference for each of the made-up values that the model accepts."""
    for values in choices:
        with contextlib.suppress(BadCall, ModelFault):
            made = Reference(variations, values, variations.run(values))
            pairs = zip(made.expected, real.expected, strict=False)
            if made.output == real.output and all(_is_usable(*pair) for pair in pairs):
                yield made


def _is_usable(made: torch.Tensor, real: torch.Tensor) -> bool:
    if made.numel() and not agreement.is_finite(real):  # For example, a mask that holds -inf.
        return bool(made.float().isfinite().any())
    return agreement.is_finite(made)
