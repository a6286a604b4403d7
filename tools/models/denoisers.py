"""Small versions of widely used denoisers, each with the calls that its pipeline makes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import diffusers
import torch
from diffusers.models.transformers import transformer_flux2
from torch import randn

from support.models import seeded

TEXT = 16
"""The width of every text embedding."""
FRAMES = 3


class Size(NamedTuple):
    """The size of one call. The height and the width are those of the latents."""

    height: int
    width: int
    tokens: int
    batch: int


Run = Callable[[Any, Size], torch.Tensor]
SetUp = Callable[[Any], None]


class Denoiser(NamedTuple):
    class_name: str
    config: dict[str, Any]
    run: Run
    set_up: SetUp | None

    def make(self) -> Any:
        model = seeded(getattr(diffusers, self.class_name), 0, **self.config)
        if self.set_up:
            self.set_up(model)
        return model


DENOISERS: dict[str, Denoiser] = {}


def _denoiser(
    name: str, class_name: str, set_up: SetUp | None = None, **config: Any
) -> Callable[[Run], Run]:
    def add(run: Run) -> Run:
        DENOISERS[name] = Denoiser(class_name, config, run, set_up)
        return run

    return add


def _picture(size: Size) -> torch.Tensor:
    return randn(size.batch, 4, size.height, size.width)


def _video(size: Size) -> torch.Tensor:
    return randn(size.batch, 4, FRAMES, size.height, size.width)


def _patches(size: Size) -> torch.Tensor:
    return randn(size.batch, size.height * size.width // 4, 16)


def _text(size: Size) -> torch.Tensor:
    return randn(size.batch, size.tokens, TEXT)


def _pooled(size: Size) -> torch.Tensor:
    return randn(size.batch, TEXT)


def _mask(size: Size) -> torch.Tensor:
    return torch.ones(size.batch, size.tokens, dtype=torch.long)


def _step(size: Size, value: float = 500.0) -> torch.Tensor:
    return torch.full([size.batch], value)


def _ids(count: int, axes: int) -> torch.Tensor:
    return torch.randint(8, (count, axes)).float()


_HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}
_ONE_BLOCK = {**_HEADS, "num_layers": 1, "in_channels": 4}
_FLUX = {**_ONE_BLOCK, "in_channels": 16, "num_single_layers": 1, "joint_attention_dim": TEXT}
_LEVELS = {"block_out_channels": (8, 16), "layers_per_block": 1, "norm_num_groups": 4}
_UNET = {
    **_LEVELS,
    "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D"),
    "up_block_types": ("UpBlock2D", "UpBlock2D"),
    "cross_attention_dim": TEXT,
    "attention_head_dim": 2,
}


@_denoiser(
    "DDPM",
    "UNet2DModel",
    **_LEVELS,
    in_channels=4,
    down_block_types=("DownBlock2D",) * 2,
    up_block_types=("UpBlock2D",) * 2,
)
def _ddpm(model: Any, size: Size) -> torch.Tensor:
    return model(_picture(size), torch.tensor(500)).sample


@_denoiser("SD", "UNet2DConditionModel", **_UNET)
def _stable_diffusion(model: Any, size: Size) -> torch.Tensor:
    return model(_picture(size), torch.tensor(500), _text(size)).sample


@_denoiser(
    "SDXL",
    "UNet2DConditionModel",
    **_UNET,
    use_linear_projection=True,
    addition_embed_type="text_time",
    addition_time_embed_dim=4,
    projection_class_embeddings_input_dim=6 * 4 + TEXT,
)
def _sdxl(model: Any, size: Size) -> torch.Tensor:
    added = {"text_embeds": _pooled(size), "time_ids": randn(size.batch, 6)}
    return model(_picture(size), torch.tensor(500.0), _text(size), added_cond_kwargs=added).sample


@_denoiser(
    "SD3",
    "SD3Transformer2DModel",
    **_ONE_BLOCK | {"num_layers": 2},
    sample_size=32,
    joint_attention_dim=TEXT,
    caption_projection_dim=32,
    pooled_projection_dim=TEXT,
)
def _sd3(model: Any, size: Size) -> torch.Tensor:
    return model(_picture(size), _text(size), _pooled(size), _step(size)).sample


@_denoiser(
    "Flux", "FluxTransformer2DModel", **_FLUX, pooled_projection_dim=TEXT, axes_dims_rope=(4, 4, 8)
)
def _flux(model: Any, size: Size) -> torch.Tensor:
    patches = _patches(size)
    ids = _ids(patches.shape[1], 3), _ids(size.tokens, 3)
    return model(patches, _text(size), _pooled(size), _step(size, 0.5), *ids).sample


_FLUX2 = {**_FLUX, "axes_dims_rope": (4,) * 4, "guidance_embeds": False}


def _call_flux2(model: Any, size: Size, patches: torch.Tensor, **more: Any) -> Any:
    counts = patches.shape[1], size.tokens
    ids = [_ids(count, 4).repeat(size.batch, 1, 1) for count in counts]
    return model(patches, _text(size), _step(size, 0.5), *ids, return_dict=False, **more)


@_denoiser("Flux2", "Flux2Transformer2DModel", **_FLUX2)
def _flux2(model: Any, size: Size) -> torch.Tensor:
    return _call_flux2(model, size, _patches(size))[0]


def _use_kv_processors(model: Any) -> None:
    model.transformer_blocks[0].attn.set_processor(transformer_flux2.Flux2KVAttnProcessor())
    single = transformer_flux2.Flux2KVParallelSelfAttnProcessor()
    model.single_transformer_blocks[0].attn.set_processor(single)


@_denoiser("Flux2-KV", "Flux2Transformer2DModel", _use_kv_processors, **_FLUX2)
def _flux2_with_cache(model: Any, size: Size) -> torch.Tensor:
    """The first step fills the cache from a reference picture, and the second reads it."""
    reference = _patches(size._replace(height=size.height // 2))
    both = torch.cat([reference, _patches(size)], dim=1)
    first, cache = _call_flux2(
        model, size, both, kv_cache_mode="extract", num_ref_tokens=reference.shape[1]
    )
    (second,) = _call_flux2(model, size, _patches(size), kv_cache_mode="cached", kv_cache=cache)
    return torch.stack([first, second])


@_denoiser(
    "Chroma",
    "ChromaTransformer2DModel",
    **_FLUX,
    axes_dims_rope=(4, 4, 8),
    approximator_num_channels=8,
    approximator_hidden_dim=16,
    approximator_layers=1,
)
def _chroma(model: Any, size: Size) -> torch.Tensor:
    patches = _patches(size)
    ids = _ids(patches.shape[1], 3), _ids(size.tokens, 3)
    mask = torch.ones(size.batch, size.tokens + patches.shape[1], dtype=torch.bool)
    return model(patches, _text(size), _step(size, 0.5), *ids, mask).sample


@_denoiser(
    "Qwen-Image",
    "QwenImageTransformer2DModel",
    **_ONE_BLOCK | {"in_channels": 16},
    out_channels=4,
    joint_attention_dim=TEXT,
    axes_dims_rope=(8, 4, 4),
)
def _qwen_image(model: Any, size: Size) -> torch.Tensor:
    shapes = [[(1, size.height // 2, size.width // 2)]] * size.batch
    return model(_patches(size), _text(size), _mask(size), _step(size, 0.5), shapes).sample


@_denoiser(
    "Z-Image",
    "ZImageTransformer2DModel",
    in_channels=4,
    dim=32,
    n_layers=1,
    n_refiner_layers=1,
    n_heads=2,
    n_kv_heads=2,
    cap_feat_dim=TEXT,
    axes_dims=[8, 4, 4],
    axes_lens=[256, 64, 64],
)
def _z_image(model: Any, size: Size) -> torch.Tensor:
    pictures = list(_picture(size).unsqueeze(2))
    return torch.stack(model(pictures, _step(size, 0.5), list(_text(size))).sample)


@_denoiser(
    "PixArt",
    "PixArtTransformer2DModel",
    **_ONE_BLOCK,
    sample_size=16,
    cross_attention_dim=32,
    caption_channels=TEXT,
)
def _pixart(model: Any, size: Size) -> torch.Tensor:
    added = {"resolution": None, "aspect_ratio": None}
    given = _picture(size), _text(size), _step(size), added
    return model(*given, encoder_attention_mask=_mask(size)).sample


@_denoiser(
    "Sana",
    "SanaTransformer2DModel",
    **_ONE_BLOCK,
    num_cross_attention_heads=2,
    cross_attention_head_dim=16,
    cross_attention_dim=32,
    caption_channels=TEXT,
)
def _sana(model: Any, size: Size) -> torch.Tensor:
    given = _picture(size), _text(size), _step(size)
    return model(*given, encoder_attention_mask=_mask(size)).sample


@_denoiser(
    "AuraFlow",
    "AuraFlowTransformer2DModel",
    **_HEADS,
    num_mmdit_layers=1,
    num_single_dit_layers=1,
    joint_attention_dim=TEXT,
    caption_projection_dim=32,
)
def _aura_flow(model: Any, size: Size) -> torch.Tensor:
    return model(_picture(size), _text(size), _step(size, 0.5)).sample


@_denoiser(
    "CogView4",
    "CogView4Transformer2DModel",
    **_ONE_BLOCK,
    text_embed_dim=TEXT,
    time_embed_dim=8,
    condition_dim=4,
)
def _cog_view(model: Any, size: Size) -> torch.Tensor:
    sides = [torch.rand(size.batch, 2) for _ in range(3)]
    return model(_picture(size), _text(size), _step(size), *sides).sample


@_denoiser(
    "Lumina2",
    "Lumina2Transformer2DModel",
    in_channels=4,
    hidden_size=24,
    num_layers=1,
    num_refiner_layers=1,
    num_attention_heads=2,
    num_kv_heads=1,
    multiple_of=2,
    axes_dim_rope=(4, 4, 4),
    cap_feat_dim=TEXT,
)
def _lumina(model: Any, size: Size) -> torch.Tensor:
    return model(_picture(size), _step(size, 0.5), _text(size), _mask(size)).sample


@_denoiser(
    "Wan",
    "WanTransformer3DModel",
    **_ONE_BLOCK | {"attention_head_dim": 12},
    text_dim=TEXT,
    freq_dim=16,
    ffn_dim=16,
    rope_max_seq_len=128,
)
def _wan(model: Any, size: Size) -> torch.Tensor:
    return model(_video(size), _step(size), _text(size)).sample


def _enable_tiling(vae: Any) -> None:
    """The tiles are 16 latents wide, and 12 apart."""
    vae.enable_tiling(32, 32, 24, 24)


@_denoiser(
    "Wan-VAE",
    "AutoencoderKLWan",
    _enable_tiling,
    base_dim=4,
    z_dim=4,
    dim_mult=[1, 1],
    num_res_blocks=1,
    temperal_downsample=[True],
    scale_factor_temporal=2,
    scale_factor_spatial=2,
)
def _tiled_wan_vae(model: Any, size: Size) -> torch.Tensor:
    return model.decode(_video(size)).sample


@_denoiser(
    "HunyuanVideo",
    "HunyuanVideoTransformer3DModel",
    **_ONE_BLOCK,
    num_single_layers=1,
    num_refiner_layers=1,
    text_embed_dim=TEXT,
    pooled_projection_dim=TEXT,
    rope_axes_dim=(8, 4, 4),
)
def _hunyuan_video(model: Any, size: Size) -> torch.Tensor:
    prompt = _text(size), _mask(size), _pooled(size)
    return model(_video(size), _step(size), *prompt, guidance=_step(size)).sample


@_denoiser(
    "LTX-Video",
    "LTXVideoTransformer3DModel",
    **_ONE_BLOCK,
    cross_attention_dim=32,
    caption_channels=TEXT,
)
def _ltx_video(model: Any, size: Size) -> torch.Tensor:
    sides = FRAMES, size.height // 2, size.width // 2
    patches = randn(size.batch, sides[0] * sides[1] * sides[2], 4)
    return model(patches, _text(size), _step(size), _mask(size), *sides, (0.32, 32, 32)).sample


@_denoiser(
    "CogVideoX",
    "CogVideoXTransformer3DModel",
    **_ONE_BLOCK,
    time_embed_dim=8,
    text_embed_dim=TEXT,
    use_rotary_positional_embeddings=True,
)
def _cog_video(model: Any, size: Size) -> torch.Tensor:
    """With rotary positions, as the 5B model has."""
    angles = randn(FRAMES * size.height * size.width // 4, 16)
    given = _video(size).transpose(1, 2), _text(size), _step(size)
    return model(*given, image_rotary_emb=(angles.cos(), angles.sin())).sample


@_denoiser(
    "Mochi",
    "MochiTransformer3DModel",
    **_ONE_BLOCK | {"num_layers": 2},
    pooled_projection_dim=16,
    text_embed_dim=TEXT,
    time_embed_dim=8,
)
def _mochi(model: Any, size: Size) -> torch.Tensor:
    return model(_video(size), _text(size), _step(size), _mask(size).bool()).sample


@_denoiser(
    "SVD",
    "UNetSpatioTemporalConditionModel",
    in_channels=4,
    block_out_channels=(32,),
    down_block_types=("DownBlockSpatioTemporal",),
    up_block_types=("UpBlockSpatioTemporal",),
    layers_per_block=1,
    cross_attention_dim=TEXT,
    num_attention_heads=(2,),
    addition_time_embed_dim=4,
    projection_class_embeddings_input_dim=12,
)
def _stable_video_diffusion(model: Any, size: Size) -> torch.Tensor:
    """Its prompt is a picture, which is always one token."""
    given = _video(size).transpose(1, 2), torch.tensor(1.5), _pooled(size)[:, None]
    return model(*given, randn(size.batch, 3)).sample
