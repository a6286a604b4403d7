"""The cost of the check before each call, on a UNet with all of SDXL's modules and weights."""

import statistics

import diffusers
import torch
from subjects import random_weights
from timing import timed

from warmpipe.graph.call import CallDescriber
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.keys.key import ModelKey

CALLS = 1000
EVICTING_BYTES = 128 << 20  # A step on the CPU leaves nothing of the module in its caches.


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
    describer, model = CallDescriber(unet, CONVENTIONS), ModelKey("r", "unet", None)

    def check():
        call = describer.describe(model, unet.forward, args, {"added_cond_kwargs": added})
        hash(call.identity)

    print(f"{len([*unet.modules()])} modules, {len([*unet.parameters()])} weights")
    print(f"the first call, and one after a change: {timed(check)[0] * 1000:.0f} ms")
    for label, size in ("each other call", 0), ("with the CPU's caches emptied", EVICTING_BYTES):
        filler, times = torch.zeros(size, dtype=torch.uint8).numpy(), []
        for _ in range(CALLS):
            filler += 1
            times.append(timed(check)[0] * 1000)
        slow = statistics.quantiles(times, n=10)[-1]
        print(f"{label}: median {statistics.median(times):.2f} ms, 90th percentile {slow:.2f} ms")


if __name__ == "__main__":
    main()
