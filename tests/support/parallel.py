"""Small Flux and Wan pipelines that span several ranks."""

import dataclasses

import diffusers
import torch
from diffusers.models import attention_dispatch

import warmpipe
from support import models
from support.twins import distance

SPLITS = {
    "ulysses": lambda size: diffusers.ContextParallelConfig(ulysses_degree=size),
    "ring": lambda size: diffusers.ContextParallelConfig(ring_degree=size),
    "both": lambda size: diffusers.ContextParallelConfig(ring_degree=2, ulysses_degree=size // 2),
    "tensor": lambda size: diffusers.TensorParallelConfig(tp_degree=size),
}


def _attention_with_sums(ctx, query, key, value, *_, **__):
    """Ring attention needs the sums of the softmax, which diffusers gets only from GPU kernels."""
    heads_first = (each.transpose(1, 2) for each in (query, key, value))
    output, sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(*heads_first)
    return output.transpose(1, 2), sums.transpose(1, 2)


def allow_ring_on_cpu():
    attention_dispatch._native_attention_forward_op = _attention_with_sums


def pipeline(name):
    """A pipeline, and the arguments of a call whose sequences four ranks can share."""
    torch.manual_seed(1)
    call = {"prompt": None, "guidance_scale": 1.0, "height": 16, "width": 16}
    call["prompt_embeds"] = torch.randn(1, 8, models.WIDTH)
    if name == "wan":
        return models.wan(), call | {"num_frames": 3}
    pipe = models.flux(heads=4)
    pipe.transformer.pos_embed.axes_dim = [*pipe.transformer.pos_embed.axes_dim]  # As it is loaded.
    return pipe, call | {"pooled_prompt_embeds": torch.randn(1, models.WIDTH)}


def serve(*cases):
    """On each rank: serves each `pipeline:split`, and compares it with the undivided pipeline."""
    found, native = {}, attention_dispatch._native_attention_forward_op
    for case in cases:
        name, split = case.split(":")
        pipe, call = pipeline(name)
        attention_dispatch._native_attention_forward_op = native
        plain = models.picture(pipe, **call)
        if split in ("ring", "both"):
            allow_ring_on_cpu()
        if split == "tensor":
            from diffusers.hooks import tensor_parallel

            tensor_parallel._SUPPORTED_TP_DEVICES = ("cpu",)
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
