"""Components are found by what they are, in pipelines of many kinds."""

import functools

import diffusers
import pytest
import torch
from PIL import Image

import warmpipe
from support import models
from support.twins import Twins

pytestmark = pytest.mark.compiles

IMAGE = Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 20).convert("RGB")
MASK = Image.linear_gradient("L").resize((16, 16))


@pytest.mark.parametrize(
    ("cls", "arguments"),
    [
        (diffusers.StableDiffusionImg2ImgPipeline, {}),
        (diffusers.StableDiffusionInpaintPipeline, {"mask_image": MASK}),
    ],
)
@pytest.mark.wide
def test_pipelines_that_start_from_a_picture(cls, arguments, shared_cache):
    twins = Twins(lambda: models.stable_diffusion(cls=cls), models.picture, cache_dir=shared_cache)
    twins.other_graphs(3, image=IMAGE, num_inference_steps=4, strength=0.5, **arguments)


def test_controlnet_is_one_graph_and_its_scale_is_an_input(shared_cache):
    twins = Twins(
        models.controlled, functools.partial(models.picture, image=IMAGE), cache_dir=shared_cache
    )
    rise = twins.agree()
    assert (rise.compiles + rise.loads, rise.compiled_calls) == (3, 2 + 2 + 1)
    twins.same_graph(controlnet_conditioning_scale=0.4)
    twins.same_graph(control_guidance_end=0.5)


@pytest.mark.wide
def test_residuals_appear_in_a_unet_that_has_served_without_them(shared_cache):
    def make():
        return models.stable_diffusion(unet=models.deep_unet())

    twins = Twins(make, lambda pipe, run: run(pipe), cache_dir=shared_cache)
    twins.agree(run=models.picture)

    def with_control(pipe):
        cls = diffusers.StableDiffusionControlNetPipeline
        return models.picture(cls.from_pipe(pipe, controlnet=models.controlnet()), image=IMAGE)

    twins.other_graphs(run=with_control)


def test_several_controlnets_share_one_graph(shared_cache):
    run = functools.partial(models.picture, image=[IMAGE, IMAGE.rotate(90)])
    twins = Twins(lambda: models.controlled(nets=2), run, cache_dir=shared_cache)
    rise = twins.agree(controlnet_conditioning_scale=[1.0, 0.5])
    assert (rise.compiles + rise.loads, rise.compiled_calls) == (3, 4 + 2 + 1)
    twins.same_graph(controlnet_conditioning_scale=[0.2, 0.9])


@pytest.mark.parametrize("make", [models.flux, pytest.param(models.sd3, marks=pytest.mark.wide)])
def test_transformers(make, shared_cache):
    run = functools.partial(models.picture, **models.embedded_prompt())
    twins = Twins(make, run, cache_dir=shared_cache)
    twins.other_graphs(2)
    twins.same_graph(seed=1)


@pytest.mark.wide
def test_a_pipeline_of_the_users_own(shared_cache):
    class Sampler(diffusers.DiffusionPipeline):
        def __init__(self, painter, embedder):
            self.register_modules(painter=painter, embedder=embedder)

        def __call__(self, steps):
            sample = self.embedder(torch.ones(1, 3, 8, 8))
            for step in steps:
                output = self.painter(sample, step)
                assert type(output) is diffusers.models.unets.unet_2d.UNet2DOutput
                sample = output.sample
            return sample

    def make():
        return Sampler(models.unconditional_unet(), torch.nn.Conv2d(3, 3, 1))

    twins = Twins(make, lambda pipe, steps: pipe(steps), cache_dir=shared_cache)
    twins.other_graphs(steps=[900, 500, 100])  # Python numbers: one graph for all steps.
    twins.same_graph(steps=[3, 2])
    twins.other_graphs(steps=[7.9, 0.5])  # This UNet truncates a Python float, and so must we.
    assert twins.cached.stats.compiled_calls == 7
    with pytest.raises(warmpipe.UsageError, match="Did you mean 'painter'"):
        warmpipe.attach(make(), components=["paintre"])
