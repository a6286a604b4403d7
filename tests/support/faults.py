"""Plants random faults in traced graphs, to measure what the comparison with eager code catches."""

import copy
import io
import random
from typing import NamedTuple

import torch
from torch.overrides import TorchFunctionMode

from support.keys import Watcher
from warmpipe.graph.comparison import agreement
from warmpipe.graph.comparison.example import Example
from warmpipe.graph.errors import Disagreement
from warmpipe.graph.results import outputs
from warmpipe.graph.torch_compat import torch_versions
from warmpipe.graph.tracing.export import export

aten = torch.ops.aten
TIMES_THE_NOISE = 5
_PAIRS = [
    (aten.add.Tensor, aten.sub.Tensor),
    (aten.mul.Tensor, aten.div.Tensor),
    (aten.sin.default, aten.cos.default),
    (aten.silu.default, aten.gelu.default),
    (aten.exp.default, aten.sigmoid.default),
    (aten.rsqrt.default, aten.reciprocal.default),
    (aten.neg.default, aten.abs.default),
]
_SWAPS = {**dict(_PAIRS), **{second: first for first, second in _PAIRS}}


def _layout(node):
    value = node.meta.get("val") if isinstance(node, torch.fx.Node) else None
    return (value.shape, value.dtype) if torch.is_tensor(value) else None


def _drop(nodes, weights, rng):
    def can_go(node):
        is_view = getattr(node.target, "is_view", False)
        return (
            node.args and _layout(node) and _layout(node) == _layout(node.args[0]) and not is_view
        )

    node = rng.choice([node for node in nodes if can_go(node)])
    node.replace_all_uses_with(node.args[0])
    return f"{node.name} dropped"


def _swap(nodes, weights, rng):
    node = rng.choice([node for node in nodes if node.target in _SWAPS])
    node.target = _SWAPS[node.target]
    return f"{node.name} swapped"


def _exchange(nodes, weights, rng):
    first = rng.choice(weights)
    second = rng.choice([each for each in weights if _layout(each) == _layout(first)])
    users = list(second.users)
    first.replace_all_uses_with(second, lambda user: user not in users)
    for user in users:
        user.replace_input_with(second, first)
    return f"{first.name} and {second.name} exchanged"


def _change_a_constant(nodes, weights, rng):
    def places(node):
        is_arithmetic = node.target in _SWAPS or node.target is aten.pow.Tensor_Scalar
        kinds = (float, int) if is_arithmetic else (float,)
        return [(node, i) for i, value in enumerate(node.args) if type(value) in kinds and value]

    node, place = rng.choice([each for node in nodes for each in places(node)])
    factor = rng.choice([0.5, 1.1, 2, 10])
    node.update_arg(place, node.args[place] * factor)
    return f"a constant of {node.name} times {factor}"


KINDS = (_drop, _swap, _exchange, _change_a_constant)


def plant(graph, weights, number, rng):
    """Spoils a graph whose last inputs are that many weights. Returns what it did."""
    given = graph.find_nodes(op="placeholder")[-weights:]
    nodes = [node for node in graph.nodes if node.op == "call_function"]
    return KINDS[number % len(KINDS)](nodes, given, rng)


class WideConvolutions(TorchFunctionMode):
    """Adds in float32 and rounds once, as a GPU does. A CPU's own half kernels are very slow."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (torch.conv2d, aten.conv2d.default) or args[0].element_size() > 2:
            return func(*args, **(kwargs or {}))
        wide = (arg.float() if torch.is_tensor(arg) else arg for arg in args)
        return func(*wide, **(kwargs or {})).to(args[0].dtype)


class Outcome(NamedTuple):
    """Whether the comparison caught one fault that is large enough to matter."""

    fault: str
    is_caught: bool
    first_error: agreement.Distance
    """The error that the fault causes on the call that the graph was built for."""


class Subject:
    """A model and the arguments of several steps. The graph is built for the first step."""

    def __init__(self, model, steps, dtype):
        def cast(args, dtype):
            return [
                a.to(dtype) if torch.is_tensor(a) and a.is_floating_point() else a for a in args
            ]

        wider = torch.float64 if dtype == torch.float32 else torch.float32
        model, steps = torch.nn.Module.to(model, dtype), [cast(args, dtype) for args in steps]
        exact = torch.nn.Module.to(copy.deepcopy(model), wider)
        self._calls = [Watcher(model, *args).call() for args in steps]
        with torch.no_grad():
            self._exported = export(self._calls[0], dynamic=False, lift=False)
        with torch.no_grad(), WideConvolutions():
            self._expected = [_first(model(*args)) for args in steps]
            truths = (_first(exact(*cast(args, wider))) for args in steps)
            self.noise = [*map(_error, self._expected, truths)]
            traced = self._exported.interface.output
            self._example = Example(self._calls[0], traced, self._exported.call.conditions)
        program = torch.export.load(io.BytesIO(self._exported.program))
        self._graph = torch_versions.unguarded_module(program)
        assert not self._is_refused(self._graph), "the sound graph was refused"

    def outcomes(self, count, seed=0):
        """Plants `count` faults. Yields those that change a step by five times its noise."""
        rng = random.Random(seed)
        for number in range(count):
            graph = torch.fx.GraphModule(self._graph, copy.deepcopy(self._graph.graph))
            fault = plant(graph.graph, len(self._calls[0].weights), number, rng)
            graph.recompile()
            try:
                first = self._moved(graph, 0)
            except RuntimeError:
                continue  # The graph raises an error, so no comparison is needed.
            later = (self._moved(graph, step) for step in range(1, len(self._calls)))
            errors = (error for errors in ([first], later) for error in errors)
            if any(
                e.overall > TIMES_THE_NOISE * n for e, n in zip(errors, self.noise, strict=True)
            ):
                yield Outcome(fault, self._is_refused(graph), first)

    def _moved(self, graph, step):
        call = self._calls[step]
        found = run(graph, call.arguments.tensors, {}, call.weights)[0]
        is_finite = agreement.is_finite(found)
        return agreement.distance(found, self._expected[step]) if is_finite else _NOT_FINITE

    def _is_refused(self, graph):
        try:
            with WideConvolutions():
                self._example.check(lambda *given: run(graph, *given), keeps_evidence=False)
        except Disagreement:
            return True
        return False


_NOT_FINITE = agreement.Distance(float("inf"), float("inf"))


@torch.no_grad()
def run(graph, tensors, numbers, weights):
    with WideConvolutions():
        return list(graph(*(tensor.contiguous() for tensor in tensors.values()), *weights))


def _first(output):
    return outputs.flatten(output)[1][0]


def _error(actual, expected):
    return agreement.distance(actual, expected).overall
