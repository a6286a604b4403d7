"""Dynamic, regional and channels-last graphs."""

import functools

import pytest
import torch
from PIL import Image

import warmpipe
from support import models
from support.graphs import copy_of_nets_graph
from support.modules import Net, inputs, net
from support.twins import Twins

pytestmark = pytest.mark.compiles


@pytest.mark.wide
def test_one_dynamic_graph_each_for_unet_controlnet_and_vae(tmp_path):
    def run(pipe, size=(16, 16), batch=1, tokens=7, guidance=1.0):
        torch.manual_seed(0)
        text = torch.randn(2, batch, tokens, models.WIDTH)
        prompts = {"prompt": None, "prompt_embeds": text[0], "negative_prompt_embeds": text[1]}
        image = Image.effect_mandelbrot(size, (-2, -1, 1, 1), 20).convert("RGB")
        return models.picture(pipe, image=image, guidance_scale=guidance, **prompts)

    twins = Twins(models.controlled, run, cache_dir=tmp_path, dynamic=True)
    assert twins.agree().compiles == 3
    twins.same_graph(size=(32, 24), batch=3, tokens=20, guidance=5.0)
    twins.same_graph(size=(8, 40), batch=2, tokens=154)

    cache = warmpipe.Cache(tmp_path)
    (entry,) = cache.entries(filters=["component=controlnet"])
    assert entry.inputs["sample"] == "float32 [*, 4, *, *]"
    twins.cached.detach()
    warmpipe.attach(twins.target, cache_dir=tmp_path, on_miss="raise")
    large, small = torch.zeros(1, 8, 17, 19), torch.zeros(1, 8, 9, 10)
    with torch.no_grad(), pytest.raises(warmpipe.ArtifactMismatch) as refusal:
        twins.target.unet(
            *models.unet_inputs(batch=1, height=17, width=19),
            down_block_additional_residuals=[t.clone() for t in (large, large, small, small)],
            mid_block_additional_residual=small,
            return_dict=False,
        )
    assert ("sample.shape[2]", "(sample.shape[2] % 2) == 0", "17") in refusal.value.differences


def test_an_exact_graph_is_preferred(shared_cache, tmp_path):
    cache = warmpipe.Cache(tmp_path / "cache")
    exact = copy_of_nets_graph(shared_cache, cache.dir)
    dynamic = cache.compile(net(), inputs(), dynamic=True)
    for arguments, entry in [(inputs(), exact), (inputs(batch=5, size=13), dynamic)]:
        twins = Twins(
            net, lambda module, given: module(*given), cache_dir=cache.dir, on_miss="raise"
        )
        twins.agree(given=arguments)
        warmpipe.save_pipe(twins.target, tmp_path / entry.id)
        assert [used.id for used in warmpipe.Cache(tmp_path / entry.id).entries()] == [entry.id]
    with pytest.raises(warmpipe.ArtifactMismatch, match="sample shape"):
        cache.load(dynamic.id, net())(torch.randn(1, 5, 8, 8), torch.tensor(1))


class Paired(Net):
    def forward(self, sample, timestep):
        return self.conv(sample) * (2 if sample.shape[0] == 1 else 1)


@pytest.mark.parametrize(("cls", "graphs"), [(Net, 1), (Paired, 2)])
def test_a_batch_of_one_shares_a_graph_unless_the_model_branches(cls, graphs, tmp_path):
    twins = Twins(
        lambda: net(cls=cls),
        lambda module, batch: module(*inputs(batch)),
        cache_dir=tmp_path,
        dynamic=True,
    )
    for batch in (2, 1, 7):
        twins.agree(batch=batch)
    assert twins.cached.stats.compiles == graphs


RUN_FLUX = functools.partial(models.picture, **models.embedded_prompt())


def test_each_kind_of_block_is_compiled_once(shared_cache, tmp_path):
    make = functools.partial(models.flux, double=2, single=3)
    twins = Twins(make, RUN_FLUX, cache_dir=shared_cache, regional=True, components=["transformer"])
    rise = twins.agree()
    assert (rise.compiles + rise.loads, rise.compiled_calls) == (2, 2 * (2 + 3))
    twins.do(lambda pipe: pipe.transformer.single_transformer_blocks[2].proj_out.bias.data.add_(1))
    twins.same_graph()

    warmpipe.save_pipe(twins.target, tmp_path)
    pipe = make()
    with warmpipe.load_pipe(pipe, tmp_path, components=["transformer"]) as cached:
        cached.warm(num_inference_steps=30, **models.embedded_prompt())
    assert (cached.stats.loads, cached.stats.compiled_calls, cached.stats.eager_calls) == (2, 5, 0)
    assert not any("forward" in vars(module) for module in pipe.transformer.modules())


class Moody(torch.nn.Module):
    def forward(self, hidden):
        return hidden if hidden.sum() > 0 else -hidden


def test_blocks_are_the_fallback_for_what_cannot_be_exported_whole(shared_cache, warnings_logged):
    def make():
        pipe = models.flux(double=2, single=3)
        pipe.transformer.proj_out = torch.nn.Sequential(pipe.transformer.proj_out, Moody()).eval()
        return pipe

    twins = Twins(make, RUN_FLUX, cache_dir=shared_cache, components=["transformer"])
    assert twins.agree().compiled_calls >= 2 * (2 + 3)
    assert not [text for text in warnings_logged() if "eagerly" in text]
    twins.cached.warm(**models.embedded_prompt())
    (report,) = twins.cached.report()
    assert report.state == "parts" and len(report.compiled) == 1 + 2 + 3
    assert "in proj_out.1 at test_fewer_graphs.py:" in report.uncompiled[0].reason


def test_channels_last_is_applied_and_undone(shared_cache):
    twins = Twins(net, lambda module: module(*inputs()), cache_dir=shared_cache, channels_last=True)
    twins.agree()
    assert not twins.target.conv.weight.is_contiguous()
    twins.cached.detach()
    assert twins.target.conv.weight.stride() == twins.plain.conv.weight.stride()
