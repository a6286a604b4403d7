"""Small diffusers models and pipelines with seeded random weights, built offline."""

import json
import string
import tempfile
from pathlib import Path

import diffusers
import torch
import transformers
from peft import LoraConfig, get_peft_model_state_dict

from support.modules import inputs, net
from support.versions import IS_OLDEST_DIFFUSERS

WIDTH = 8
"""Of the text embeddings."""

# Compile time goes with the number of layers, so there are as few as each test can do with.
_LAYERS = {
    "layers_per_block": 1,
    "norm_num_groups": 4,
    "cross_attention_dim": WIDTH,
    "attention_head_dim": 2,
}
_ONE_LEVEL = {
    "block_out_channels": (8,),
    "down_block_types": ("CrossAttnDownBlock2D",),
    "up_block_types": ("UpBlock2D",),
    "mid_block_type": None,
}
_TWO_LEVELS = {"block_out_channels": (8, 8), "down_block_types": ("DownBlock2D",) * 2}


def seeded(cls, seed, *args, **config):
    """Layers that start at zero would hide whatever passes through them."""
    torch.manual_seed(seed)
    model = cls(*args, **config).eval()
    for weight in model.parameters():
        if not weight.any():
            torch.nn.init.normal_(weight, std=0.1)
    return model


def _quiet(pipe):
    pipe.set_progress_bar_config(disable=True)
    return pipe


def unet(seed=0, **config):
    return seeded(
        diffusers.UNet2DConditionModel, seed, sample_size=8, **_LAYERS | _ONE_LEVEL | config
    )


def deep_unet():
    """With a second level and a middle block, as `controlnet()` has."""
    return unet(
        **_TWO_LEVELS, up_block_types=("UpBlock2D",) * 2, mid_block_type="UNetMidBlock2DCrossAttn"
    )


def unet_inputs(batch=2, height=8, width=8, tokens=77):
    torch.manual_seed(0)
    sample, text = torch.randn(batch, 4, height, width), torch.randn(batch, tokens, WIDTH)
    return sample, torch.tensor(500), text


def unconditional_unet(seed=0, **config):
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    sizes = {"sample_size": 8, "block_out_channels": (8,), "layers_per_block": 1}
    return seeded(
        diffusers.UNet2DModel,
        seed,
        norm_num_groups=4,
        mid_block_type=None,
        **blocks,
        **sizes,
        **config,
    )


def controlnet(seed=0):
    return seeded(
        diffusers.ControlNetModel,
        seed,
        conditioning_embedding_out_channels=(4, 4),
        **_LAYERS,
        **_TWO_LEVELS,
    )


def vae(seed=0, **config):
    return seeded(
        diffusers.AutoencoderKL,
        seed,
        block_out_channels=(8, 8),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
        sample_size=16,
        # That diffusers looks at this attention when it casts a VAE.
        mid_block_add_attention=IS_OLDEST_DIFFUSERS and config.get("force_upcast", False),
        **config,
    )


def tokenizer():
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    words = ["<|startoftext|>", "<|endoftext|>", *letters]
    vocab = {word: index for index, word in enumerate(words)}
    with tempfile.TemporaryDirectory() as folder:  # Files are what every version reads.
        Path(folder, "vocab.json").write_text(json.dumps(vocab))
        Path(folder, "merges.txt").write_text("#version: 0.2\n")
        return transformers.CLIPTokenizer.from_pretrained(folder, model_max_length=77)


_CLIP = {"intermediate_size": 8, "num_attention_heads": 2, "num_hidden_layers": 2}


def _text_encoder(cls=transformers.CLIPTextModel, width=WIDTH):
    tokens = {"vocab_size": 54, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = transformers.CLIPTextConfig(hidden_size=width, projection_dim=8, **tokens, **_CLIP)
    return seeded(cls, 0, config)


def ddpm(seed=0):
    scheduler = diffusers.DDPMScheduler()
    return _quiet(diffusers.DDPMPipeline(unconditional_unet(seed), scheduler))


def stable_diffusion(seed=0, cls=diffusers.StableDiffusionPipeline, **more):
    return _quiet(
        cls(
            vae=vae(seed),
            text_encoder=_text_encoder(),
            tokenizer=tokenizer(),
            scheduler=diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
            **{"unet": unet(seed), **more},
        )
    )


def controlled(nets=1):
    control = [controlnet(seed) for seed in range(nets)]
    cls = diffusers.StableDiffusionControlNetPipeline
    return stable_diffusion(
        cls=cls, unet=deep_unet(), controlnet=control if nets > 1 else control[0]
    )


def sdxl(seed=0):
    """In float16, with a VAE that the pipeline casts to float32 for decoding."""
    pipe = diffusers.StableDiffusionXLPipeline(
        vae=vae(seed, force_upcast=True),
        unet=unet(
            seed,
            addition_embed_type="text_time",
            addition_time_embed_dim=4,
            projection_class_embeddings_input_dim=6 * 4 + 8,
        ),
        text_encoder=_text_encoder(width=4),
        text_encoder_2=_text_encoder(transformers.CLIPTextModelWithProjection, width=4),
        tokenizer=tokenizer(),
        tokenizer_2=tokenizer(),
        scheduler=diffusers.EulerDiscreteScheduler(),
    )
    return _quiet(pipe.to(torch.float16, silence_dtype_warnings=True))


def stable_video_diffusion():
    """In float16. It runs the VAE's encoder in float32 and its decoder in float16."""
    video_unet = seeded(
        diffusers.UNetSpatioTemporalConditionModel,
        0,
        sample_size=4,
        block_out_channels=(32,),
        down_block_types=("DownBlockSpatioTemporal",),
        up_block_types=("UpBlockSpatioTemporal",),
        layers_per_block=1,
        cross_attention_dim=WIDTH,
        num_attention_heads=(2,),
        addition_time_embed_dim=4,
        projection_class_embeddings_input_dim=12,
        num_frames=2,
    )
    video_vae = seeded(
        diffusers.AutoencoderKLTemporalDecoder, 0, block_out_channels=(32,), force_upcast=True
    )
    vision = transformers.CLIPVisionConfig(
        hidden_size=8, projection_dim=WIDTH, image_size=224, patch_size=56, **_CLIP
    )
    pipe = diffusers.StableVideoDiffusionPipeline(
        vae=video_vae,
        unet=video_unet,
        image_encoder=seeded(transformers.CLIPVisionModelWithProjection, 0, vision),
        feature_extractor=transformers.CLIPImageProcessor(),
        scheduler=diffusers.EulerDiscreteScheduler(
            prediction_type="v_prediction", timestep_type="continuous", use_karras_sigmas=True
        ),
    )
    return _quiet(pipe.to(torch.float16, silence_dtype_warnings=True))


def flux_transformer(double=1, single=1, heads=2):
    return seeded(
        diffusers.FluxTransformer2DModel,
        0,
        in_channels=16,
        num_layers=double,
        num_single_layers=single,
        attention_head_dim=16,
        num_attention_heads=heads,
        joint_attention_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(4, 4, 8),
    )


def _without_text_encoders(cls, transformer, count):
    suffixes = ["", "_2", "_3"][:count]
    absent = {f"{part}{n}": None for part in ("text_encoder", "tokenizer") for n in suffixes}
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return _quiet(
        cls(transformer=transformer, vae=vae(shift_factor=0.0), scheduler=scheduler, **absent)
    )


def flux(double=1, single=1, heads=2):
    transformer = flux_transformer(double, single, heads)
    return _without_text_encoders(diffusers.FluxPipeline, transformer, 2)


def sd3():
    transformer = seeded(
        diffusers.SD3Transformer2DModel,
        0,
        sample_size=8,
        in_channels=4,
        out_channels=4,
        num_layers=2,
        attention_head_dim=8,
        num_attention_heads=2,
        joint_attention_dim=WIDTH,
        caption_projection_dim=16,
        pooled_projection_dim=WIDTH,
    )
    return _without_text_encoders(diffusers.StableDiffusion3Pipeline, transformer, 3)


def embedded_prompt():
    """The call arguments of `flux()` and `sd3()`."""
    torch.manual_seed(0)
    text = {
        "prompt_embeds": torch.randn(1, 5, WIDTH),
        "pooled_prompt_embeds": torch.randn(1, WIDTH),
    }
    return {"prompt": None, "guidance_scale": 1.0, "height": 16, "width": 16, **text}


def wan_vae():
    sizes = {"base_dim": 4, "z_dim": 4, "dim_mult": [1, 1], "num_res_blocks": 1}
    return seeded(diffusers.AutoencoderKLWan, 0, temperal_downsample=[True], **sizes)


def wan(head_width=12):
    transformer = seeded(
        diffusers.WanTransformer3DModel,
        0,
        num_attention_heads=4,
        attention_head_dim=head_width,
        in_channels=4,
        out_channels=4,
        text_dim=WIDTH,
        freq_dim=16,
        ffn_dim=16,
        num_layers=1,
        rope_max_seq_len=128,
    )
    vae = wan_vae()
    scaling = {"latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae.register_to_config(scale_factor_temporal=2, scale_factor_spatial=2, **scaling)
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return _quiet(diffusers.WanPipeline(None, None, vae, scheduler, transformer))


def lora(seed, rank=2):
    """A state dict for `load_lora_weights`, strong enough to move a picture."""
    model = unet()
    model.add_adapter(
        LoraConfig(r=rank, lora_alpha=rank, target_modules=["attn1.to_v", "attn2.to_q", "conv_out"])
    )
    torch.manual_seed(seed)
    weights = get_peft_model_state_dict(model)
    return {f"unet.{name}": torch.randn_like(weight) * 0.3 for name, weight in weights.items()}


def ip_adapter(seed=0):
    """A state dict for `load_ip_adapter`, for image embeddings of `WIDTH`."""
    torch.manual_seed(seed)
    projection = {
        "proj.weight": torch.randn(4 * WIDTH, WIDTH),
        "proj.bias": torch.randn(4 * WIDTH),
        "norm.weight": torch.ones(WIDTH),
        "norm.bias": torch.zeros(WIDTH),
    }
    layers = {f"1.to_{part}_ip.weight": torch.randn(8, WIDTH) for part in "kv"}
    return {"image_proj": projection, "ip_adapter": layers}


def picture(pipe, seed=0, **arguments):
    """A pipeline's output as a tensor."""
    defaults = {"num_inference_steps": 2, "output_type": "np"}
    if hasattr(pipe, "tokenizer"):
        defaults["prompt"] = "a cat"
    with torch.no_grad():
        result = pipe(**defaults | arguments, generator=torch.Generator().manual_seed(seed))
    return torch.as_tensor(result[0]).float()


class Pair(diffusers.DiffusionPipeline):
    """The smallest pipeline that has two graphs."""

    def __init__(self, first=None, second=None):
        super().__init__()
        self.register_modules(first=first or net(0), second=second or net(1))

    def __call__(self, batch_size=1):
        sample, timestep = inputs(batch_size)
        return self.second(self.first(sample, timestep)[:, :3, :4].contiguous(), timestep)
