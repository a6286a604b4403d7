"""A transformer with Flux's blocks at SD3's width, and the ways of making it fit or skip."""

import diffusers
import torch
from subjects import random_weights

HEADS, PATCHES, TOKENS = 12, 256, 64


def transformer(double, single):
    torch.manual_seed(0)
    sizes = {"num_layers": double, "num_single_layers": single, "num_attention_heads": HEADS}
    return random_weights(diffusers.FluxTransformer2DModel, **sizes).requires_grad_(False)


def step(model):
    torch.manual_seed(0)
    shapes = (1, PATCHES, 64), (1, TOKENS, 4096), (1, 768), (1,), (PATCHES, 3), (TOKENS, 3)
    with model.cache_context("cond"):
        return model(*map(torch.rand, shapes)).sample


def offload(model, folder=None):
    model.enable_group_offload(
        torch.device("cpu"), num_blocks_per_group=1, offload_to_disk_path=folder
    )


def cast(model):
    model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)


def quantize(model):
    from torchao.quantization import Int8WeightOnlyConfig, quantize_

    quantize_(model, Int8WeightOnlyConfig())


def cache_steps(model):
    """It never skips, so that every step does the same work."""
    model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=-1.0))
