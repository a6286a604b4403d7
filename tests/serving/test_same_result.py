"""What a caller gets is what the plain model gives, beyond the values."""

import contextlib
import copy
import dataclasses
import functools
import os
import re

import pytest
import torch
from safetensors import safe_open
from torch.autograd import forward_ad
from torch.nn import functional

import warmpipe
from support import models
from support.graphs import copy_of_nets_graph
from support.keys import Watcher, key_of
from support.likeness import assert_same_outcome
from support.modules import Net, inputs, net, with_body
from support.twins import Twins
from warmpipe.graph.comparison import evidence
from warmpipe.graph.tracing import trial

compiles = pytest.mark.compiles


@compiles
def test_strides_follow_the_inputs_and_each_layout_is_checked_once(shared_cache):
    warmpipe.Cache(shared_cache).compile(net(), inputs())
    module, (sample, timestep) = net(), inputs()
    cached = warmpipe.attach(module, cache_dir=shared_cache, on_miss="raise")
    for given in [sample, sample.to(memory_format=torch.channels_last)] * 2:
        assert_same_outcome(module, net(), (given, timestep))
    assert (cached.stats.compiled_calls, cached.stats.checks) == (4, 1)


@compiles
def test_seeded_noise_after_encoding_a_picture_is_the_same(shared_cache):
    def encode(vae):
        picture = torch.linspace(-1, 1, 16 * 16 * 3).view(1, 16, 16, 3).permute(0, 3, 1, 2)
        return vae.encode(picture).latent_dist.sample(torch.manual_seed(0)) + torch.randn_like(
            vae.encoder(picture)[:, :4]
        )

    Twins(models.vae, encode, cache_dir=shared_cache).agree()


@dataclasses.dataclass
class Halved:
    latent: torch.Tensor

    def __post_init__(self):
        self.latent = self.latent * 0.5


@dataclasses.dataclass
class Extended:
    latent: torch.Tensor

    def __post_init__(self):
        self.negated = -self.latent


@compiles
@pytest.mark.parametrize("cls", [Halved, Extended])
def test_an_output_is_as_eager_code_left_it(cls, tmp_path):
    make = functools.partial(with_body, lambda self, x: cls(x + 7))
    module = make()
    cached = warmpipe.attach(module, cache_dir=tmp_path)
    for _ in range(2):
        assert_same_outcome(module, make(), inputs()[:1])
    assert (cached.stats.compiled_calls, cached.stats.checks) == (2, 0)


def replica(module):
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


@pytest.mark.parametrize("duplicate", [copy.copy, replica])
def test_a_shallow_copy_runs_itself(duplicate, tmp_path):
    module, plain = net(), net()
    cached = warmpipe.attach(module, cache_dir=tmp_path, on_miss="raise")
    twin = duplicate(module)
    twin.gain = plain.gain = 4.0
    assert torch.equal(twin(*inputs()), plain(*inputs()))
    assert vars(twin).keys() == vars(plain).keys()
    with pytest.raises(warmpipe.CacheMiss):
        module(*inputs())
    cached.detach()


@compiles
def test_a_tangent_is_carried(shared_cache, warnings_logged):
    def tangent(module):
        sample, timestep = inputs()
        with forward_ad.dual_level():
            dual = forward_ad.make_dual(sample, torch.ones_like(sample))
            return forward_ad.unpack_dual(module(dual, timestep)).tangent

    twins = Twins(net, lambda module, run: run(module), cache_dir=shared_cache)
    twins.agree(run=lambda module: module(*inputs()))
    twins.agree(run=tangent, eager=True)
    assert "forward-mode" in warnings_logged()[-1]


@compiles
def test_code_that_branches_on_strides_or_on_the_mode_is_right(tmp_path, warnings_logged):
    def body(self, x):
        return x * (2 if x.is_contiguous() else 3) + torch.is_inference_mode_enabled()

    module, (sample, _) = with_body(body), inputs()
    cached = warmpipe.attach(module, cache_dir=tmp_path)
    for given, mode in [(sample, torch.no_grad), (sample.mT, torch.no_grad)] * 2 + [
        (sample, torch.inference_mode)
    ]:
        with mode():
            assert_same_outcome(module, with_body(body), (given,))
    assert (cached.stats.compiled_calls, cached.stats.eager_calls) == (2, 3)


@compiles
def test_a_graph_that_holds_a_memoized_tensor_is_checked_for_each_module(tmp_path):
    noise = functools.cache(lambda: torch.randn(8))
    make, arguments = functools.partial(with_body, lambda self, x: x + noise()), inputs()[:1]
    for served in (1, 0):
        module = make()
        noise().neg_()  # As another process would have drawn other noise.
        cached = warmpipe.attach(module, cache_dir=tmp_path)
        assert_same_outcome(module, make(), arguments)
        assert cached.stats.compiled_calls == served


def test_compiling_a_neighbour_leaves_the_key_alone():
    before = key_of(models.unconditional_unet())
    with torch.no_grad():
        torch.compile(models.unconditional_unet(), backend="aot_eager", dynamic=False)(*inputs())
    assert key_of(models.unconditional_unet()) == before


class Resizing(Net):
    def forward(self, x):
        wrong = bool(torch.compiler.is_compiling()) * (torch.arange(x.shape[2]) == 14).sum()
        unlucky = wrong * (torch.arange(x.shape[2]) == 15).sum().logical_not()
        small = bool(torch.compiler.is_compiling()) * ~(torch.arange(x.shape[2]) == 3).any()
        return functional.interpolate(x, scale_factor=1.3) + unlucky + small


@compiles
def test_a_dynamic_graph_gives_up_a_wrong_edge_and_is_checked_at_each_size(
    tmp_path, warnings_logged
):
    cache, module = warmpipe.Cache(tmp_path), net(cls=Resizing)
    entry = cache.compile(module, (torch.randn(2, 3, 10, 12),), dynamic=True)
    with pytest.raises(warmpipe.ArtifactMismatch, match=r"x.shape\[2\] >= 10"):
        cache.load(entry.id, module)(torch.randn(2, 3, 3, 12))
    cached = warmpipe.attach(module, cache_dir=tmp_path, on_miss="eager")
    for height in (10, 11, 15, 11, 15):
        assert_same_outcome(module, net(cls=Resizing), (torch.randn(2, 3, height, 12),))
    assert (cached.stats.compiled_calls, cached.stats.checks) == (3, 1)
    assert "is not used for Resizing at this size" in warnings_logged()[0]


class TwoFaced(Net):
    def forward(self, sample, timestep):
        return sample * (2 if torch.compiler.is_compiling() else 3)


@compiles
def test_a_graph_that_disagrees_is_not_stored_and_leaves_its_tensors(tmp_path):
    cache = warmpipe.Cache(tmp_path)
    with pytest.raises(warmpipe.CompileError, match=r"disagrees with eager code.*0\.33") as caught:
        cache.compile(net(cls=TwoFaced), inputs())
    assert cache.entries() == []
    path = re.search(r"are in (.*\.safetensors)", str(caught.value))[1]
    with safe_open(path, "pt") as kept:
        for name, factor in [("compiled.0", 2), ("eager.0", 3)]:
            assert torch.equal(kept.get_tensor(name), kept.get_tensor("input.sample") * factor)
    assert os.stat(path).st_mode & 0o777 == 0o600
    os.remove(path)


def test_the_files_of_disagreements_are_bounded(tmp_path, monkeypatch):
    monkeypatch.setenv("WARMPIPE_TMPDIR", str(tmp_path))
    monkeypatch.setattr(evidence, "MAX_BYTES", 2 << 20)
    tensors = {
        "small": torch.ones(2, 3).T,
        "a": torch.rand(999, 999),
        "b": torch.ones(1 << 20) * 1j,
    }
    paths = [evidence.keep(tensors) for _ in range(evidence.MAX_FILES + 2)]
    assert len(list(tmp_path.iterdir())) == evidence.MAX_FILES
    assert 1 << 19 < paths[-1].stat().st_size <= 2 << 20
    with safe_open(paths[-1], "pt") as kept:
        assert torch.equal(kept.get_tensor("small"), tensors["small"])
        assert kept.metadata()["a"] == "[999, 999] strides [999, 1]"


@compiles
def test_an_error_of_our_own_reaches_no_caller(
    shared_cache, tmp_path, monkeypatch, warnings_logged
):
    copy_of_nets_graph(shared_cache, tmp_path)
    monkeypatch.setattr("warmpipe.graph.results.placement.place", None)
    Twins(net, lambda module: module(*inputs()), cache_dir=tmp_path).agree(eager=True)
    assert "warmpipe failed on it: TypeError" in warnings_logged()[0]


def test_flex_attention_is_right_and_goes_on_working(shared_cache):
    """It calls `torch.compile`, which remembers code that it met under another's mode."""
    from torch.nn.attention.flex_attention import flex_attention

    module = with_body(lambda self, x: flex_attention(x * 2, x, x))
    x = torch.randn(1, 2, 16, 16, generator=torch.Generator().manual_seed(0))
    expected = torch.nn.functional.scaled_dot_product_attention(x * 2, x, x)
    with torch.no_grad():
        with contextlib.suppress(warmpipe.CompileError):
            trial.attempt(Watcher(module, x).call())
        with warmpipe.attach(module, cache_dir=shared_cache):
            torch.testing.assert_close(module(x), expected)
        torch.testing.assert_close(flex_attention(x * 2, x, x), expected)
