"""`main_job.py CACHE cold|warm`: the DDPM pipeline in float16, attached, beside eager code."""

import sys
from contextlib import nullcontext

import diffusers
import torch
from checks import IS_TINY, TOLERANCES, nearly_full, require_whole, show_progress
from steps import report
from subjects import random_weights
from timing import timed

import warmpipe
from support import real_model
from support.twins import distance

STEPS = 3 if IS_TINY else 50


def random_unet(widths: tuple[int, ...], layers: int, side: int) -> diffusers.UNet2DModel:
    """With the published sizes, this has the published model's configuration."""
    torch.manual_seed(0)
    plain = len(widths) - 2
    return random_weights(
        diffusers.UNet2DModel,
        sample_size=side,
        block_out_channels=widths,
        layers_per_block=layers,
        down_block_types=("DownBlock2D", "AttnDownBlock2D", *["DownBlock2D"] * plain),
        up_block_types=(*["UpBlock2D"] * plain, "AttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=None,
        downsample_padding=0,
        flip_sin_to_cos=False,
        freq_shift=1,
        norm_eps=1e-6,
    )


def pipeline() -> tuple[diffusers.DDPMPipeline, str]:
    """The pipeline, and where its weights are from."""
    if IS_TINY:
        return diffusers.DDPMPipeline(
            random_unet((32, 32), 1, 4), diffusers.DDPMScheduler()
        ), "tiny"
    try:
        return diffusers.DDPMPipeline.from_pretrained(real_model.NAME), "published"
    except OSError:
        unet = random_unet((128, 256, 256, 256), 2, 32)
        return diffusers.DDPMPipeline(unet, diffusers.DDPMScheduler()), "random"


def picture(pipe: diffusers.DDPMPipeline) -> torch.Tensor:
    generator = torch.Generator().manual_seed(1)
    return torch.tensor(pipe(generator=generator, num_inference_steps=STEPS, output_type="np")[0])


def main(cache: str, start: str) -> None:
    show_progress()
    pipe, weights = pipeline()
    pipe.to("cuda", torch.float16).set_progress_bar_config(disable=True)
    on_miss = "compile" if start == "cold" else "raise"
    # A real device is shared with the other steps, so it can't be filled.
    limit = nearly_full(lambda: picture(pipe)) if IS_TINY else nullcontext((0, picture(pipe)))
    with limit as (_, expected):
        cached = warmpipe.attach(pipe, cache_dir=cache, mode="reduce-overhead", on_miss=on_miss)
        first, _ = timed(lambda: cached.warm(num_inference_steps=1))
        error = distance(picture(pipe), expected)
    report(weights=weights, first=first, error=error)
    require_whole(cached, compiles=start == "cold", replayed=True)
    assert error < TOLERANCES[torch.float16]


if __name__ == "__main__":
    main(*sys.argv[1:])
