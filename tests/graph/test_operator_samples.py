"""Compiles torch's own samples of each operator that Inductor may generate, and checks them."""

import functools
import io
import random
from itertools import chain, islice

import pytest
import torch
from torch import nn
from torch.utils import _pytree

from support.extremes import EXTREMES
from warmpipe.graph import operators
from warmpipe.graph.compiler import client
from warmpipe.graph.compiler.protocol import CompileJob
from warmpipe.graph.device.machine import machine_key
from warmpipe.graph.runtime import library
from warmpipe.graph.tracing import callbacks, generated, isolation
from warmpipe.graph.tracing.ranks import RankTrace
from warmpipe.keys.recipe import recipe_for

pytestmark = [pytest.mark.compiles, pytest.mark.wide]

CPU = torch.device("cpu")
GROUPS, SAMPLES = 8, 10
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 6e-2, torch.int64: 1e-4}
OTHER_NAMES = {"interpolate", "pad", "normalize", "floor_divide", "fmod", "remainder"}
SUMS = (
    "conv",
    "norm",
    "mm",
    "matmul",
    "linear",
    "einsum",
    "sum",
    "mean",
    "var",
    "pool",
    "index_add",
)
UNDEFINED = ("empty", "dropout", "scatter", "index_put", "index_copy")
"""Operators whose results are random, or depend on the order of writes to one place."""


@functools.cache
def infos():
    from torch.testing._internal.common_methods_invocations import op_db

    def is_wanted(info):
        name = info.name.removeprefix("nn.functional.").replace("linalg.", "linalg_").strip("_")
        return name in generated.NAMES | OTHER_NAMES and not any(u in name for u in UNDEFINED)

    return [*filter(is_wanted, op_db)]


def cases_of(info, dtype):
    torch.manual_seed(0)
    samples = [*info.sample_inputs("cpu", dtype)] if dtype in info.supported_dtypes("cpu") else []
    random.Random(0).shuffle(samples)
    for sample in samples:
        leaves, layout = _pytree.tree_flatten(((sample.input, *sample.args), sample.kwargs))
        tensors = [leaf for leaf in leaves if torch.is_tensor(leaf)]
        is_pure = not any(map(sample.kwargs.get, ("dropout_p", "training", "inplace")))
        if sample.kwargs.get("num_classes") == -1:  # The output's size would depend on data.
            continue
        # The norm of one element is only rounding noise.
        is_noise = "norm" in info.name and sample.input.numel() == 1
        if (
            is_pure
            and not is_noise
            and all(t.numel() and t.layout == torch.strided for t in tensors)
        ):
            yield (
                Case(info, leaves, layout),
                [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors],
            )


class Case:
    def __init__(self, info, leaves, layout):
        self.info, self.leaves, self.layout = info, leaves, layout

    def __call__(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        args, kwargs = _pytree.tree_unflatten(leaves, self.layout)
        return [result.clone() for result in _pytree.tree_leaves(self.info.op(*args, **kwargs))]

    def __repr__(self):
        leaves = [f"T{list(x.shape)}" if torch.is_tensor(x) else x for x in self.leaves]
        given = _pytree.tree_unflatten(leaves, self.layout)
        return f"{self.info.name} {self.info.variant_test_name} {given}"


def compiled(cases, tensors):
    """Compiles the cases as one unchecked graph, so that one wrong operator hides no other."""

    class Samples(nn.Module):
        def forward(self, *flat):
            given = iter(flat)
            inputs = [[next(given) for _ in own] for own in tensors]
            return tuple(chain(*(case(own) for case, own in zip(cases, inputs, strict=True))))

    module, flat = Samples(), tuple(chain(*tensors))
    run_cases, ranks = module.forward, RankTrace(None, None, lift=False, communicates=False)
    module.forward = lambda *flat: callbacks.intercept((), ranks, None) or run_cases(*flat)
    operators.make_traceable()
    with isolation.confined_to_this_thread(), torch.no_grad():
        program = torch.export.export(module, flat, strict=False)
    torch.export.save(program, saved := io.BytesIO())
    level = machine_key(CPU).cpu_level
    job = CompileJob("cpu", level, recipe_for("default"), {}, [], False, False)
    run = library.load(client.compile_program(job, saved.getvalue(), None)[0], CPU)
    counts = [len(case(own)) for case, own in zip(cases, tensors, strict=True)]

    def run_graph(tensors):
        results = iter(run([tensor.contiguous() for tensor in chain(*tensors)]))
        return [[*islice(results, count)] for count in counts]

    return run_graph


def by_each_kernel(case, tensors):
    """Eager code's results. On infinities and NaN, oneDNN's depend on the CPU and the layout."""
    yield case(tensors)
    if "gelu" in case.info.name:
        with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None):
            yield case(tensors)
    if "conv2d" in case.info.name:
        layout = torch.channels_last
        yield case([t.to(memory_format=layout) if t.dim() == 4 else t for t in tensors])


def difference(got, wanted, tolerance, *, may_overflow):
    if wanted.is_complex():
        got, wanted = map(torch.view_as_real, (got, wanted))
    if not wanted.is_floating_point():
        return None if torch.equal(got, wanted) else "other values"
    got, wanted = got.double(), wanted.double()
    size = float(wanted[wanted.isfinite()].abs().median().nan_to_num()) + 1
    close = torch.isclose(got, wanted, tolerance, tolerance * size, equal_nan=True)
    if may_overflow:  # Whether a sum overflows depends on the order of its terms.
        close |= ~(got.isfinite() & wanted.isfinite())
    return None if close.all() else f"{got[~close][:3].tolist()}, not {wanted[~close][:3].tolist()}"


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("group", range(GROUPS))
def test_each_operator_gives_what_eager_code_does(group, dtype):
    chosen = (islice(cases_of(info, dtype), SAMPLES) for info in infos()[group::GROUPS])
    cases, tensors = zip(*chain(*chosen), strict=True)
    graph, wrong = compiled(cases, tensors), []
    for name, spoil in {"as it is": torch.clone, **EXTREMES}.items():
        for place in (0, -1):  # The first operand, or the last.
            given = [[*own] for own in tensors]
            for own in given:
                if floats := [
                    i for i, tensor in enumerate(own) if tensor.dtype == dtype != torch.int64
                ]:
                    own[floats[place]] = spoil(own[floats[place]])
            for case, own, results in zip(cases, given, graph(given), strict=True):
                adds = name == "large" and any(each in case.info.name for each in SUMS)
                for got, *answers in zip(results, *by_each_kernel(case, own), strict=True):
                    found = [
                        difference(got, wanted, TOLERANCES[dtype], may_overflow=adds)
                        for wanted in answers
                    ]
                    if all(found):
                        wrong.append(f"{case} with {name} in {place}: {found[0]}")
    assert not wrong, "\n".join(wrong)
