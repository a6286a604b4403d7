"""Each way in which a CPU graph computes a convolution, a product or a group norm."""

import copy
import random
import re

import pytest
import torch
from torch import nn

import warmpipe
from support import scripts
from support.extremes import EXTREMES
from support.likeness import assert_same_outcome
from support.twins import distance
from support.versions import IS_OLDEST_TORCH
from support.wide import wide, wide_inputs

pytestmark = pytest.mark.compiles


def attach(module, cache, **options):
    return warmpipe.attach(module, cache_dir=cache, **options)


def assert_one_graph_served(cached):
    assert [report.state for report in cached.report()] == ["whole"]
    assert (cached.stats.compiles + cached.stats.loads, cached.stats.eager_calls) == (1, 0)


def kernels_of(call, capfd):
    """What oneDNN ran: each kernel's kind and sizes."""
    capfd.readouterr()
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        call()
    return re.findall(r"exec,cpu,(\w+),.*,([^,]+),[^,]+\n", capfd.readouterr().out)


def test_onednn_computes_every_layer_and_reads_large_weights_in_place(shared_cache, capfd):
    module = wide()
    cached = attach(module, shared_cache)
    assert_same_outcome(module, wide(), wide_inputs())
    kernels = kernels_of(lambda: module(*wide_inputs()), capfd)
    assert len([kind for kind, _ in kernels if kind != "reorder"]) == len([*module.children()])
    # In these three, the rows are the weight's, and the columns are the activations'.
    assert ("inner_product", "mb176ic384oc32") in kernels
    assert ("inner_product", "mb200ic384oc36") in kernels
    assert any(sizes.startswith("mb1_ic384oc80_ih520") for _, sizes in kernels)
    assert_one_graph_served(cached)


@pytest.mark.parametrize("extreme", EXTREMES)
def test_extreme_inputs(extreme, shared_cache):
    module = wide()
    cached = attach(module, shared_cache)
    module(*wide_inputs())
    spoiled = [*map(EXTREMES[extreme], wide_inputs())]
    assert_same_outcome(module, wide(), spoiled, may_overflow=extreme == "large")
    assert_one_graph_served(cached)


def test_one_graph_serves_sizes_that_would_take_other_ways(tmp_path):
    module = wide()
    cached = attach(module, tmp_path, dynamic=True)
    for sizes in (2, 20, 18, 35), (1, 7, 9, 2), (3, 41, 30, 300):
        assert_same_outcome(module, wide(), wide_inputs(torch.float32, *sizes))
    assert_one_graph_served(cached)


def test_channels_last_weights(tmp_path):
    module = wide()
    cached = attach(module, tmp_path, channels_last=True)
    for got, wanted in zip(module(*wide_inputs()), wide()(*wide_inputs()), strict=True):
        assert distance(got, wanted) < 1e-5
    assert_one_graph_served(cached)


@pytest.mark.parametrize(
    "dtype", [torch.bfloat16, pytest.param(torch.float16, marks=pytest.mark.wide)], ids=str
)
def test_a_narrow_dtype_is_as_exact_as_its_rounding(dtype, tmp_path):
    module, given = wide(dtype), wide_inputs(dtype)
    cached = attach(module, tmp_path)
    exact = wide(dtype).double()(*(each.double() for each in given))
    for got, wanted in zip(module(*given), exact, strict=True):
        assert got.dtype == dtype
        assert distance(got, wanted) < torch.finfo(dtype).eps / 2
    assert_one_graph_served(cached)


@pytest.mark.skipif(IS_OLDEST_TORCH, reason="it has no switch for convolutions")
def test_a_lower_precision_of_convolutions_does_not_reach_products(tmp_path, capfd):
    layer, tokens = wide().swapped, wide_inputs()[1]
    cached = attach(layer, tmp_path)
    torch.backends.mkldnn.conv.fp32_precision = "bf16"
    try:
        layer(tokens)
        assert "convolution" not in dict(kernels_of(lambda: layer(tokens), capfd))
    finally:
        torch.backends.mkldnn.conv.fp32_precision = "none"
    assert_one_graph_served(cached)


VIEWS = [
    lambda t: t,
    lambda t: t.sin(),
    lambda t: t.mT.contiguous().mT,
    lambda t: t.movedim(1, -1).contiguous().movedim(-1, 1),
    lambda t: torch.cat([t * 2, t])[len(t) :],
    lambda t: t.repeat_interleave(2, -1)[..., 1::2],
    lambda t: t[:1].expand_as(t),
    lambda t: t.clone().mul_(2),
]


class RandomLayers(nn.Module):
    """Convolutions and linear layers of odd sizes, on views of their inputs and weights."""

    def __init__(self, rng, count):
        super().__init__()
        self.operands, self.steps = nn.ParameterList(), []
        for _ in range(count):
            axes, batch = rng.choice([0, 2, 2, 3]), rng.choice([1, 1, 3])
            inputs, outputs = rng.choice([(257, 33), (130, 600), (520, 520), (1, 1000), (1000, 1)])
            if axes:
                kernel = rng.choices([1, 1, 2, 3], k=axes)
                window = {name: rng.choices([1, 1, 2], k=axes) for name in ("stride", "dilation")}
                window["padding"] = rng.choices([0, 0, 1, 3], k=axes)
                space = [2 * each - 1 + rng.choice([0, 2, 24 // axes]) for each in kernel]
                sizes = [batch, inputs, *space], [outputs, inputs, *kernel]
            else:
                window = {}
                sizes = [batch, rng.choice([4, 37, 600]), inputs], [outputs, inputs]
            self.operands.extend(torch.randn(each) for each in (*sizes, [outputs]))
            self.steps.append((axes, window, *rng.choices(VIEWS, k=2), rng.random() < 0.5))

    def forward(self, scale):
        results = []
        for index, (axes, window, of_input, of_weight, has_bias) in enumerate(self.steps):
            given, weight, bias = (self.operands[3 * index + each] for each in range(3))
            layer = getattr(nn.functional, f"conv{axes}d" if axes else "linear")
            given = of_input(given * scale)
            results.append(layer(given, of_weight(weight), bias if has_bias else None, **window))
            results.append(given.add_(1) if given.is_contiguous() else given + 1)
        return results


@pytest.mark.wide
def test_random_layers(program_seed, tmp_path):
    torch.manual_seed(program_seed)
    plain = RandomLayers(random.Random(program_seed), 10).eval().requires_grad_(False)
    module = copy.deepcopy(plain)
    cached = attach(module, tmp_path)
    assert_same_outcome(module, plain, [torch.tensor(0.5)])
    assert_one_graph_served(cached)


def test_a_long_sum_in_another_order_is_not_refused(tmp_path):
    torch.manual_seed(0)
    layer, image = nn.Conv2d(2560, 32, 3).eval().requires_grad_(False), torch.randn(2, 2560, 8, 8)
    expected, cached = layer(image), attach(layer, tmp_path)
    assert distance(layer(image), expected) < 1e-5
    assert_one_graph_served(cached)


def test_a_norm_of_a_large_image_is_as_exact_as_eager_codes(tmp_path):
    norm = nn.GroupNorm(8, 32).eval().requires_grad_(False)
    image = torch.randn(2, 32, 368, 360, generator=torch.Generator().manual_seed(0)) + 20
    image += torch.linspace(0, 3, 368)[:, None]  # So that the runs of pixels differ in their means.
    exact = nn.functional.group_norm(image.double(), 8)
    eager, cached = norm(image), attach(norm, tmp_path)
    assert distance(norm(image), exact) < 2 * distance(eager, exact)
    assert_one_graph_served(cached)


def test_a_result_that_gets_huge_pages(tmp_path):
    layer = nn.Conv2d(3, 32, 3, padding=1).eval().requires_grad_(False)
    image = torch.randn(2, 3, 368, 360)
    expected, cached = layer(image), attach(layer, tmp_path)
    assert expected.nbytes > 32 << 20
    for _ in range(2):
        assert distance(layer(image), expected) < 1e-6
    assert_one_graph_served(cached)


def test_a_descriptor_holds_nothing_of_the_process_that_made_it():
    script = """
        from warmpipe.graph.compiler.patches.onednn import _descriptor
        report(text=_descriptor((40, 32, 3, 2), torch.float32))
    """
    assert scripts.run(script)["text"] == scripts.run(script)["text"]
