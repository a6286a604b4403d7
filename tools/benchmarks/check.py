"""The cost of the check before each call, on a UNet with all of SDXL's modules and weights."""

import statistics
import time

import diffusers
import torch
from subjects import random_weights

from warmpipe.graph.state.call import Observer
from warmpipe.key import ModelKey

CALLS = 300


def sdxl_unet():
    """Narrower than SDXL's: the check reads no weight's values."""
    return random_weights(
        diffusers.UNet2DConditionModel,
        block_out_channels=(32, 64, 128),
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        transformer_layers_per_block=(1, 2, 10),
        attention_head_dim=(1, 2, 4),
        cross_attention_dim=64,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=80,
    )


@torch.no_grad()
def main():
    unet = sdxl_unet()
    args = torch.randn(2, 4, 128, 128), torch.tensor(500), torch.randn(2, 77, 64)
    added = {"text_embeds": torch.randn(2, 32), "time_ids": torch.randn(2, 6)}
    observer, model, times = Observer(unet), ModelKey("r", "unet", None), []
    for _ in range(CALLS + 1):
        started = time.perf_counter()
        call = observer.observe(model, unet.forward, args, {"added_cond_kwargs": added})
        hash(call.identity)
        times.append((time.perf_counter() - started) * 1000)
    first, *later = times
    print(f"{len([*unet.modules()])} modules, {len(call.weights)} weights")
    print(f"the first call, and one after a change: {first:.0f} ms")
    slow = statistics.quantiles(later, n=10)[-1]
    print(
        f"each other call: median {statistics.median(later):.2f} ms, 90th percentile {slow:.2f} ms"
    )


if __name__ == "__main__":
    main()
