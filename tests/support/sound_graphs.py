"""Compares sound graphs with eager code on ordinary calls, to count the refusals."""

import contextlib
import functools
import io
import random
from typing import NamedTuple
from unittest import mock

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import warmpipe
from support import faults
from support.keys import Watcher
from warmpipe.graph.comparison.example import Example
from warmpipe.graph.comparison.variations import Variations
from warmpipe.graph.errors import BadMoment, Disagreement
from warmpipe.graph.results.interface import Interface
from warmpipe.graph.runtime.runner import Runner
from warmpipe.graph.torch_compat import torch_versions
from warmpipe.graph.tracing.export import export
from warmpipe.keys.manifest import read_blob
from warmpipe.store import Store

aten = torch.ops.aten


class Verdict(NamedTuple):
    call: str
    refusal: str | None
    runs: int
    """Of eager code and of the graph together."""
    is_first: bool


class WideConv2d(nn.Conv2d):
    """Adds in float32 and rounds once, as a GPU does. A CPU's own half kernels are very slow."""

    def forward(self, sample):
        wide = (tensor.float() for tensor in (sample, self.weight, self.bias))
        return self._conv_forward(*wide).to(sample.dtype)


class Tf32(TorchDispatchMode):
    """Rounds the operands of convolutions as cuDNN does. The first `exact` use another kernel."""

    def __init__(self, exact=0):
        super().__init__()
        self._exact = exact

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is aten.convolution.default and args[0].dtype == torch.float32:
            self._exact -= 1
            if self._exact < 0:
                bits = ((each.view(torch.int32) + (1 << 12)) & -(1 << 13) for each in args[:2])
                args = (*(each.view(torch.float32) for each in bits), *args[2:])
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def tf32_allowed():
    """This CPU ignores the switch, but a key has it."""
    torch_versions.set_float32_precisions("cpu", "none", "tf32")
    try:
        yield
    finally:
        torch_versions.set_float32_precisions("cpu", "none", "none")


@torch.no_grad()
def verdicts(model, arguments, dtype, count, cache_dir, seed=0):
    """Builds the model's graph, and checks it on `count` calls from `arguments(rng)`."""
    rng, precision = random.Random(seed), getattr(torch, dtype.replace("tf32", "float32"))
    model = nn.Module.to(model, precision)
    for layer in model.modules() if precision != torch.float32 else ():
        if type(layer) is nn.Conv2d and layer.weight.numel() > 1 << 14:
            layer.__class__ = WideConv2d

    def draw():
        label, args = arguments(rng)
        return label, [a.to(precision) if a.is_floating_point() else a for a in args]

    args = draw()[1]
    with tf32_allowed() if dtype == "tf32" else contextlib.nullcontext():
        graph = _with_tf32(model, args) if dtype == "tf32" else _compiled(model, args, cache_dir)
        layouts = set()
        for _ in range(count):
            label, args = draw()
            call = Watcher(model, *args).call()
            is_first = call.layout not in layouts
            layouts.add(call.layout)
            with contextlib.suppress(BadMoment):  # Eager code overflows.
                yield Verdict(label, *_check(call, graph, is_first), is_first)


class _Graph(NamedTuple):
    run: object
    traced: object
    conditions: list
    eager_mode: object = contextlib.nullcontext


def _compiled(model, args, cache_dir):
    store = Store(cache_dir)
    manifest = store.get(warmpipe.Cache(cache_dir).compile(model, args).id)
    blobs = store.read(manifest)
    runner = Runner(manifest.key, blobs, torch.device("cpu"))
    traced = read_blob(blobs["interface"], Interface).output
    return _Graph(runner.run, traced, manifest.key.call.conditions)


def _with_tf32(model, args):
    """The traced program, in which the first convolution, or every one, gets an exact kernel."""
    exported = export(Watcher(model, *args).call(), dynamic=False, lift=False)
    graph = torch_versions.unguarded_module(torch.export.load(io.BytesIO(exported.program)))
    rng = random.Random(0)

    def run(call, *given):
        with torch.utils._python_dispatch._disable_current_modes(), Tf32(rng.choice([1, 1000])):
            return faults.run(graph, *given)

    return _Graph(run, exported.interface.output, exported.call.conditions, Tf32)


def _check(call, graph, is_first):
    """Returns the reason for a refusal, if any, and the number of runs."""
    run = mock.Mock(side_effect=functools.partial(graph.run, call))
    with (
        mock.patch.object(Variations, "run", autospec=True, side_effect=Variations.run) as varied,
        graph.eager_mode(),
    ):
        example = Example(call, graph.traced, graph.conditions if is_first else None)
        try:
            example.check(run, keeps_evidence=False)
            refusal = None
        except Disagreement as error:
            refusal = str(error)
    return refusal, 1 + varied.call_count + run.call_count
