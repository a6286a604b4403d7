"""The comparison with eager code sees a fault, whatever the call that a graph is built for."""

import time

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import warmpipe
from support import fault_subjects, ordinary_calls
from support.faults import Subject
from support.keys import Watcher
from support.sound_graphs import tf32_allowed, verdicts
from support.twins import Twins, distance
from support.versions import IS_OLDEST_TORCH
from warmpipe.graph.comparison import made_up
from warmpipe.graph.comparison.example import Example
from warmpipe.graph.compiler import client
from warmpipe.graph.errors import ChangedMeanwhile, Disagreement
from warmpipe.graph.results import outputs

SAMPLE = torch.randn(1, 4, 8, 8, generator=torch.Generator().manual_seed(0))
TENSOR = outputs.Node("tensor", 0)
NEEDS_TF32 = pytest.mark.skipif(IS_OLDEST_TORCH, reason="its CPU has no switch for convolutions")


class Denoiser(nn.Module):
    """At timestep 1,000 it returns its input."""

    def __init__(self):
        super().__init__()
        self.inner, self.outer = nn.Conv2d(4, 4, 3, padding=1), nn.Conv2d(4, 4, 1)

    def forward(self, sample, timestep, scale=1.0):
        return denoised(sample, timestep, scale, *self.parameters())


def denoised(sample, timestep, scale, first, first_bias, second, second_bias, wave=torch.sin):
    hidden = wave(torch.conv2d(sample, first, first_bias, padding=1) * sample)
    return sample + torch.conv2d(hidden, second, second_bias) * (1 - timestep / 1000) ** 2 * scale


def denoiser(*, fresh=False, dtype=torch.float32):
    torch.manual_seed(0)
    module = Denoiser().eval().requires_grad_(False).to(dtype)
    module.outer.weight.mul_(not fresh)
    return module


def compare(example, wave):
    def run(tensors, numbers, weights):
        first_bias, first, second_bias, second = weights
        given = tensors["sample"], tensors["timestep"], numbers["scale"]
        return [denoised(*given, first, first_bias, second, second_bias, wave)]

    example.check(run, keeps_evidence=False)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("hiding", ["timestep", "weights", "scale", "sample"])
def test_a_call_that_hides_a_fault(hiding, dtype):
    module = denoiser(fresh=hiding == "weights", dtype=dtype)
    sample = SAMPLE.to(dtype) * (hiding != "sample")
    timestep = torch.tensor(1000 if hiding == "timestep" else 50)
    call = Watcher(module, sample, timestep, float(hiding != "scale")).call()
    before, state = [weight.clone() for weight in call.weights], torch.get_rng_state()
    compare(Example(call, TENSOR, None), torch.tanh)  # The real call alone is blind to it.
    for is_first in (True, False):
        example = Example(call, TENSOR, [], is_first=is_first)
        compare(example, torch.sin)
        with pytest.raises(Disagreement, match="on made-up values"):
            compare(example, torch.tanh)
    assert all(map(torch.equal, before, call.weights))
    assert torch.equal(torch.get_rng_state(), state)


def test_numbers_stay_within_the_conditions_and_masks_and_integers_stay():
    given = {"mask": torch.ones(2, 3), "ids": torch.arange(6.0), "labels": torch.tensor([1, 2])}
    call = Watcher(denoiser(), SAMPLE, torch.tensor(5), 8.0).call()
    values = next(made_up.choices(call, given | {"x": SAMPLE}, [[">", "scale", 7]]))
    assert (values.tensors.keys(), values.numbers) == ({"x"}, {"scale": 10.0})


def test_made_up_weights_differ_and_take_about_the_memory_of_the_largest():
    module = nn.Sequential(*(nn.Linear(256, 256) for _ in range(50))).eval()
    call = Watcher(module, torch.ones(256)).call()
    weights = made_up.MadeUpWeights(call, 1)
    assert len({float(weight.flatten()[0]) for weight in weights.among(call.weights)}) == 100
    assert weights.bytes < 1.5 * module[0].weight.nbytes


@pytest.mark.parametrize("write", [lambda w: w.data.add_(1), lambda w: w.mul_(1)])
def test_weights_that_change_during_a_comparison_are_no_disagreement(write):
    module = denoiser()
    example = Example(Watcher(module, SAMPLE, torch.tensor(5), 1.0).call(), TENSOR, [])
    write(module.inner.bias)
    with pytest.raises(ChangedMeanwhile):
        compare(example, torch.sin)


def test_a_setting_that_changes_before_the_noise_is_measured_excuses_no_fault():
    example = Example(Watcher(denoiser(), SAMPLE, torch.tensor(5), 1.0).call(), TENSOR, [])
    with sdpa_kernel(SDPBackend.MATH), pytest.raises(ChangedMeanwhile, match="a setting"):
        compare(example, torch.tanh)


@pytest.mark.compiles
def test_a_white_picture_gets_a_graph(shared_cache):
    white = torch.ones(1, 64, 64, 3).permute(0, 3, 1, 2)  # With the strides that a pipeline gives.
    make, run = ordinary_calls.small_encoder, lambda encoder: encoder(white)
    twins = Twins(make, run, tolerance=0.01, cache_dir=shared_cache)
    twins.agree()
    assert [report.state for report in twins.cached.report()] == ["whole"]


@pytest.mark.parametrize(
    "dtype",
    [pytest.param("tf32", marks=NEEDS_TF32), pytest.param("float32", marks=pytest.mark.compiles)],
)
def test_a_sound_graph_is_not_refused_on_flat_pictures(dtype, shared_cache):
    """Eager code's own norm is the inexact side here, and TF32 errs alike at every pixel."""
    pictures = ordinary_calls.of_pictures(1, 3, 64, 64, kinds=ordinary_calls.FLAT_PICTURES)
    found = [*verdicts(ordinary_calls.small_encoder(), pictures, dtype, 24, shared_cache)]
    assert f"white, {torch.channels_last}" in [verdict.call for verdict in found]
    assert [verdict for verdict in found if verdict.refusal] == []


@NEEDS_TF32
def test_the_switch_for_convolutions_loosens_no_other_product():
    with tf32_allowed():
        call = Watcher(nn.Linear(64, 64).eval().requires_grad_(False), torch.randn(8, 64)).call()

        def run(tensors, numbers, weights):
            return [(tensors["input"] @ weights[1].T + weights[0]) * 1.0001]

        with pytest.raises(Disagreement):
            Example(call, TENSOR, None).check(run, keeps_evidence=False)


@pytest.mark.parametrize(
    ("model", "dtype"), [("sd", torch.bfloat16), ("flux", torch.float16), ("vae", torch.bfloat16)]
)
def test_planted_faults_are_caught(model, dtype):
    outcomes = [*Subject(*fault_subjects.SUBJECTS[model](), dtype).outcomes(16)]
    assert len(outcomes) > 2
    assert [outcome.fault for outcome in outcomes if not outcome.is_caught] == []


@pytest.mark.compiles
def test_a_compiler_that_takes_the_cosine_for_the_sine(tmp_path, monkeypatch, warnings_logged):
    compiler = tmp_path / "compiler"
    compiler.write_text(
        '#!/bin/sh\nfor word; do case $word in *kernel.cpp) sed -i "s/sin(/cos(/g" "$word";; esac; '
        'done\nexec g++ "$@"\n'
    )
    compiler.chmod(0o755)
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("WARMPIPE_PREBUILT_DIR", "off")
    module = denoiser(fresh=True)
    cached = warmpipe.attach(module, cache_dir=tmp_path / "cache")
    module(SAMPLE, torch.tensor(981))
    client._keeper.stop()
    module.load_state_dict(denoiser().state_dict())
    assert torch.equal(module(SAMPLE, torch.tensor(50)), denoiser()(SAMPLE, torch.tensor(50)))
    assert cached.stats.compiled_calls == 0
    assert "on made-up values" in warnings_logged()[0]


@pytest.mark.compiles
def test_new_weights_during_a_background_build(tmp_path):
    def make():
        return nn.Sequential(*(nn.Sequential(nn.Conv2d(4, 4, 1), nn.SiLU()) for _ in "ab")).eval()

    module, deadline = make(), time.monotonic() + 300
    cached = warmpipe.attach(module, cache_dir=tmp_path, on_miss="background")
    with torch.no_grad():
        while not cached.stats.compiled_calls and time.monotonic() < deadline:
            module.load_state_dict((plain := make()).state_dict())
            assert distance(module(SAMPLE), plain(SAMPLE)) < 1e-5
            time.sleep(0.01)
    assert [report.state for report in cached.report()] == ["whole"]
    assert (cached.stats.compiles, cached.stats.checks) == (1, 1)
    assert len(warmpipe.Cache(tmp_path).entries()) == 1
