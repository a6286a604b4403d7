"""Small Flux and Wan pipelines that span several ranks."""

import dataclasses

import diffusers
import torch

import warmpipe
from support import models
from support.twins import distance

SPLITS = {
    "ulysses": lambda size: diffusers.ContextParallelConfig(ulysses_degree=size),
    "ring": lambda size: diffusers.ContextParallelConfig(ring_degree=size),
    "both": lambda size: diffusers.ContextParallelConfig(ring_degree=2, ulysses_degree=size // 2),
    "tensor": lambda size: diffusers.TensorParallelConfig(tp_degree=size),
}


def pipeline(name):
    """A pipeline, and the arguments of a call whose sequences four ranks can share."""
    torch.manual_seed(1)
    call = {"prompt": None, "guidance_scale": 1.0, "height": 16, "width": 16}
    call["prompt_embeds"] = torch.randn(1, 8, models.WIDTH)
    if name == "wan":
        width = 16 if torch.cuda.is_available() else 12  # cuDNN needs a multiple of 8.
        return models.wan(width), call | {"num_frames": 3}
    pipe = models.flux(heads=4)
    pipe.transformer.pos_embed.axes_dim = [*pipe.transformer.pos_embed.axes_dim]  # As it is loaded.
    return pipe, call | {"pooled_prompt_embeds": torch.randn(1, models.WIDTH)}


def serve(*cases):
    """On each rank: serves each `pipeline:split`, and compares it with the undivided pipeline."""
    found = {}
    for case in cases:
        name, split = case.split(":")
        pipe, call = pipeline(name)
        if torch.cuda.is_available():  # diffusers has ring and tensor parallelism only for GPUs.
            torch.cuda.set_device(torch.distributed.get_rank() % torch.cuda.device_count())
            pipe.to("cuda", torch.float16).transformer.set_attention_backend("_native_cudnn")
            call |= {n: t.to("cuda", torch.float16) for n, t in call.items() if torch.is_tensor(t)}
        plain = models.picture(pipe, **call)
        size = torch.distributed.get_world_size()
        pipe.transformer.enable_parallelism(config=SPLITS[split](size))
        cached = warmpipe.attach(pipe, components=["transformer"])
        error = distance(models.picture(pipe, **call), plain)
        reports = [str(report) for report in cached.report()]
        found[case] = dataclasses.asdict(cached.stats) | {"error": error, "reports": reports}
    return found


def record(folder):
    """On each rank: records a call of a saved Flux that Ulysses divides."""
    absent = dict.fromkeys(("text_encoder", "text_encoder_2", "tokenizer", "tokenizer_2"))
    pipe = diffusers.FluxPipeline.from_pretrained(folder, **absent)
    pipe.transformer.enable_parallelism(config=SPLITS["ulysses"](2))
    warmpipe.attach(pipe, on_miss="eager")
    models.picture(pipe, **pipeline("flux")[1])
