"""Pipelines as people run them on a GPU. Each case returns a target and a way to call it."""

import functools

import torch
from PIL import Image

from support import models

_PICTURE = Image.effect_mandelbrot((16, 16), (-2, -1, 1, 1), 20).convert("RGB")


def _half(pipe):
    return pipe.to("cuda", torch.float16)


def channels_last_sd():
    pipe = _half(models.stable_diffusion())
    for model in (pipe.unet, pipe.vae):
        model.to(memory_format=torch.channels_last)
    return pipe, models.picture


def circular_sd():
    pipe = _half(models.stable_diffusion())
    for layer in (*pipe.unet.modules(), *pipe.vae.modules()):
        if isinstance(layer, torch.nn.Conv2d):
            layer.padding_mode = "circular"
    return pipe, models.picture


def sdxl():
    return _half(models.sdxl()), models.picture


def svd():
    sizes = {"height": 8, "width": 8, "num_frames": 2}
    run = functools.partial(models.picture, image=_PICTURE.resize((8, 8)), **sizes)
    return _half(models.stable_video_diffusion()), run


def offloaded_controlnet():
    pipe = models.controlled().to(torch.float16, silence_dtype_warnings=True)
    pipe.enable_model_cpu_offload()
    return pipe, functools.partial(models.picture, image=_PICTURE)


def flux_transformer():
    def run(transformer, seed):
        generator = torch.Generator().manual_seed(seed)
        shapes = (1, 16, 16), (1, 16, models.WIDTH), (1, models.WIDTH), (1,), (16, 3), (16, 3)
        tensors = (torch.rand(shape, generator=generator) for shape in shapes)
        return transformer(*(t.to("cuda", torch.bfloat16) for t in tensors)).sample.float().cpu()

    return models.flux_transformer().to("cuda", torch.bfloat16), run
