"""A small Stable Diffusion pipeline as one checkpoint, with the original project's names."""

import re

from safetensors.torch import save_file

from support import models

_UNET = {
    r"time_embedding.linear_1": "time_embed.0",
    r"time_embedding.linear_2": "time_embed.2",
    r"^conv_in": "input_blocks.0.0",
    r"^conv_norm_out": "out.0",
    r"^conv_out": "out.2",
    r"(resnets.\d.)norm1": r"\1in_layers.0",
    r"(resnets.\d.)conv1": r"\1in_layers.2",
    r"(resnets.\d.)norm2": r"\1out_layers.0",
    r"(resnets.\d.)conv2": r"\1out_layers.3",
    r"time_emb_proj": "emb_layers.1",
    r"conv_shortcut": "skip_connection",
    # Each level has one layer on the way down, and two on the way up.
    r"down_blocks.(\d).resnets.0": lambda m: f"input_blocks.{2 * int(m[1]) + 1}.0",
    r"down_blocks.(\d).attentions.0": lambda m: f"input_blocks.{2 * int(m[1]) + 1}.1",
    r"down_blocks.0.downsamplers.0.conv": "input_blocks.2.0.op",
    r"mid_block.resnets.(\d)": lambda m: f"middle_block.{2 * int(m[1])}",
    r"mid_block.attentions.0": "middle_block.1",
    r"up_blocks.(\d).resnets.(\d)": lambda m: f"output_blocks.{2 * int(m[1]) + int(m[2])}.0",
    r"up_blocks.(\d).attentions.(\d)": lambda m: f"output_blocks.{2 * int(m[1]) + int(m[2])}.1",
    r"up_blocks.0.upsamplers.0": "output_blocks.1.2",
}
_VAE = {
    r"down_blocks.(\d)": r"down.\1",
    r"up_blocks.(\d)": lambda m: f"up.{1 - int(m[1])}",
    r"mid_block.resnets.(\d)": lambda m: f"mid.block_{int(m[1]) + 1}",
    r"mid_block.attentions.0": "mid.attn_1",
    r"resnets": "block",
    r"samplers.0": "sample",
    r"conv_shortcut": "nin_shortcut",
    r"conv_norm_out": "norm_out",
    r"group_norm": "norm",
    r"to_out.0": "proj_out",
    r"to_([qkv])": r"\1",
}


def pipeline(seed):
    """It has the kinds of block that diffusers' conversion expects, and no text encoder."""
    unet = models.unet(
        seed,
        block_out_channels=(8, 8),
        down_block_types=("CrossAttnDownBlock2D",) * 2,
        up_block_types=("CrossAttnUpBlock2D",) * 2,
        mid_block_type="UNetMidBlock2DCrossAttn",
    )
    pipe = models.stable_diffusion(seed, unet=unet)
    vae = models.seeded(
        type(pipe.vae).from_config, seed, pipe.vae.config, mid_block_add_attention=True
    )
    pipe.register_modules(vae=vae, text_encoder=None, tokenizer=None)
    return pipe


def save_as_one_file(pipe, file):
    weights = {}
    for prefix, model, renames in [
        ("model.diffusion_model.", pipe.unet, _UNET),
        ("first_stage_model.", pipe.vae, _VAE),
    ]:
        for name, weight in model.state_dict().items():
            for old, new in renames.items():
                name = re.sub(old, new, name)
            weights[prefix + name] = weight
    save_file(weights, file)
