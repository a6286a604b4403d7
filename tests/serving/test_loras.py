"""A LoRA for each request, swapped in under one graph."""

from copy import deepcopy

import pytest
import torch
from safetensors.torch import save_file

from support import models, scripts
from support.twins import Twins
from warmpipe.graph.fingerprint.fingerprint import Fingerprint
from warmpipe.integrations.conventions import CONVENTIONS

compiles = pytest.mark.compiles


def swappable(first_rank=2):
    pipe = models.stable_diffusion()
    pipe.enable_lora_hotswap(target_rank=8)
    pipe.load_lora_weights(models.lora(0, first_rank), adapter_name="x")
    return pipe


def swap(seed, rank, leaving_out="nothing"):
    weights = {n: w for n, w in models.lora(seed, rank).items() if leaving_out not in n}
    # A copy for each twin: peft 0.17 swaps the tensors that it is given.
    return lambda pipe: pipe.load_lora_weights(deepcopy(weights), adapter_name="x", hotswap=True)


def scalings(pipe):
    layers = (module for module in pipe.unet.modules() if hasattr(module, "scaling"))
    return [layer.scaling["x"] for layer in layers]


def scaled(scale):
    return {"cross_attention_kwargs": {"scale": scale}}


def assert_same_state(twins):
    left, right = ([*map(float, scalings(pipe))] for pipe in (twins.target, twins.plain))
    assert left == pytest.approx(right, rel=1e-6)


def describe(pipe):
    return Fingerprint(pipe.unet, pipe.unet.forward, CONVENTIONS)


def test_the_key_is_that_of_a_plain_lora_of_the_padded_rank():
    plain, weighted = models.stable_diffusion(), swappable(4)
    plain.load_lora_weights(models.lora(1, 8))
    weighted.set_adapters(["x"], [0.7])
    pipes = (plain, weighted, swappable(2), swappable(8))
    assert len({describe(pipe).key.structure for pipe in pipes}) == 1


def test_a_scaling_that_is_filled_in_place_is_noticed():
    pipe = swappable()
    fingerprint = describe(pipe)
    assert fingerprint.live_weights() is not None
    scalings(pipe)[-1].data.fill_(0.25)
    assert fingerprint.live_weights() is None
    assert sorted(describe(pipe).numbers.values()) == [0.25, 1.0, 1.0]


@compiles
def test_one_graph_serves_every_rank_subset_weight_and_scale(shared_cache):
    twins = Twins(swappable, models.picture, cache_dir=shared_cache, components=["unet"])
    twins.other_graphs(**scaled(1.0))
    changes = [
        (swap(1, 8), 0.6),
        (swap(2, 3, leaving_out="attn1"), 1.0),
        (lambda pipe: [tensor.fill_(0.5) for tensor in scalings(pipe)], 1.3),
        (lambda pipe: pipe.set_adapters(["x"], [0.7]), 0.4),
        (swap(3, 1, leaving_out="conv_out"), -0.5),
    ]
    for step, (change, scale) in enumerate(changes):
        twins.do(change)
        twins.same_graph(**scaled(scale))
        assert_same_state(twins)
        assert all(map(torch.is_tensor, scalings(twins.target))) == (step < 3)


@compiles
@pytest.mark.wide
def test_requests_with_no_scale_and_a_start_with_no_compiler(shared_cache, tmp_path):
    twins = Twins(swappable, models.picture, cache_dir=shared_cache)
    twins.other_graphs(2)
    twins.do(swap(1, 4, leaving_out="attn2"))
    twins.same_graph()
    twins.other_graphs(**scaled(0.5))
    twins.do(lambda pipe: pipe.set_adapters(["x"], [0.7]))
    twins.same_graph()
    save_file({"picture": twins.output.contiguous()}, tmp_path / "expected")
    code = """
        from safetensors.torch import load_file
        from support import models
        pipe = models.stable_diffusion()
        pipe.enable_lora_hotswap(target_rank=8)
        pipe.load_lora_weights(models.lora(5, 8), adapter_name="y")
        cached = warmpipe.attach(pipe, cache_dir=sys.argv[1], on_miss="raise")
        models.picture(pipe, cross_attention_kwargs={"scale": 0.9})
        weights = {name: w for name, w in models.lora(1, 4).items() if "attn2" not in name}
        pipe.load_lora_weights(weights, adapter_name="y", hotswap=True)
        pipe.set_adapters(["y"], [0.7])
        report(cached, error=distance(models.picture(pipe), load_file(sys.argv[2])["picture"]))
    """
    ran = scripts.run(code, shared_cache, tmp_path / "expected", **scripts.NO_COMPILER)
    assert (ran["loads"], ran["compiles"], ran["eager_calls"]) == (3, 0, 0)
    assert ran["error"] < 1e-4


@compiles
@pytest.mark.wide
def test_a_scale_of_zero_resets_the_weights_as_it_does_unattached(tmp_path):
    twins = Twins(swappable, models.picture, cache_dir=tmp_path, components=["unet"])
    twins.do(lambda pipe: pipe.set_adapters(["x"], [0.7]))
    twins.agree(**scaled(0.0), eager=True)
    assert [*map(float, scalings(twins.target))] == [1.0] * 3
    twins.agree(**scaled(0.5))
    assert_same_state(twins)
