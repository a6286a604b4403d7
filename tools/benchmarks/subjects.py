"""The models that are measured, each with the arguments of one step."""

import functools

import diffusers
import torch


def random_weights(cls, device="cpu", dtype=torch.float32, **config):
    """Quicker than torch's own initialization, and of about the same scale."""
    with torch.device("meta"):
        model = cls(**config)
    for name, weight in torch.nn.Module.to(model, dtype).to_empty(device=device).named_parameters():
        if "norm" in name and name.endswith("weight"):
            weight.data.fill_(1)
        else:
            bound = weight[0].numel() ** -0.5 if weight.dim() > 1 else 0.02
            weight.data.uniform_(-bound, bound)
    return model.eval()


def ddpm():
    unet = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    for weight in unet.parameters():  # So that no first step pays for reading a mapped file.
        weight.data = weight.data.clone()
    return unet, (torch.randn(1, 3, 32, 32), torch.tensor(950))


def ddpm_picture(call, args, output):
    """Goes on from the first output to a picture, in 20 steps."""
    scheduler = diffusers.DDIMScheduler.from_pretrained("google/ddpm-cifar10-32")
    scheduler.set_timesteps(20)
    first, *later = scheduler.timesteps
    assert first == args[1]
    sample = scheduler.step(output, first, args[0]).prev_sample
    for timestep in later:
        output = call(sample.contiguous(), timestep.clone())
        sample = scheduler.step(output, timestep, sample).prev_sample
    return diffusers.utils.pt_to_pil(sample)


def sd_unet():
    """Stable Diffusion 1.5's, at 256 px and without guidance."""
    unet = random_weights(diffusers.UNet2DConditionModel, sample_size=64, cross_attention_dim=768)
    return unet, (torch.randn(1, 4, 32, 32), torch.tensor(500), torch.randn(1, 77, 768))


def sd_vae(device="cpu", side=32):
    vae = random_weights(
        diffusers.AutoencoderKL,
        device,
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    )
    return vae.decoder, (torch.randn(1, 4, side, side, device=device),)


def wide_transformer():
    """Two of each of Flux's blocks, at a width of 1,536, with 256 patches and 64 tokens."""
    transformer = random_weights(
        diffusers.FluxTransformer2DModel, num_layers=2, num_single_layers=2, num_attention_heads=12
    )
    prompt = torch.randn(1, 64, 4096), torch.randn(1, 768)
    positions = torch.randn(256, 3), torch.randn(64, 3)
    return transformer, (torch.randn(1, 256, 64), *prompt, torch.rand(1), *positions)


def video_vae():
    """The decoder of Wan's VAE, on three latent frames, at 64 px."""
    vae = diffusers.AutoencoderKLWan().eval()
    return vae.decoder, (torch.randn(1, 16, 3, 8, 8),)


def text_encoder():
    """Stable Diffusion 1.5's CLIP."""
    import transformers

    config = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12
    )
    return transformers.CLIPTextModel(config).eval(), (torch.randint(40000, (1, 77)),)


def tiny_vae():
    """The decoder of TAESD, at 256 px."""
    return diffusers.AutoencoderTiny().eval().decoder, (torch.randn(1, 4, 32, 32),)


def dit():
    """Four of DiT-XL/2's blocks, at 256 px and with guidance."""
    transformer = diffusers.DiTTransformer2DModel(num_layers=4, out_channels=8).eval()
    return transformer, (torch.randn(2, 4, 32, 32), torch.tensor([500, 500]), torch.tensor([1, 2]))


def sdxl(widths=(320, 640, 1280), depths=(1, 2, 10), layers=2, side=128, text=2048):
    """SDXL's UNet, at 1024 px and with guidance."""
    unet = random_weights(
        diffusers.UNet2DConditionModel,
        "cuda",
        torch.float16,
        block_out_channels=widths,
        down_block_types=("DownBlock2D", *["CrossAttnDownBlock2D"] * 2)[-len(widths) :],
        up_block_types=(*["CrossAttnUpBlock2D"] * 2, "UpBlock2D")[: len(widths)],
        layers_per_block=layers,
        transformer_layers_per_block=depths,
        attention_head_dim=[max(1, width // 64) for width in widths],
        cross_attention_dim=text,
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=2816,
    )
    noise = functools.partial(torch.randn, device="cuda", dtype=torch.float16)
    added = {"text_embeds": noise(2, 1280), "time_ids": noise(2, 6)}
    timestep = torch.tensor(500.0, device="cuda")
    return unet, (noise(2, 4, side, side), timestep, noise(2, 77, text), *[None] * 4, added)


def flux(double=19, single=38, heads=24, patches=4096, tokens=512, text=4096):
    """FLUX.1 schnell's transformer, at 1024 px."""
    transformer = random_weights(
        diffusers.FluxTransformer2DModel,
        "cuda",
        torch.bfloat16,
        num_layers=double,
        num_single_layers=single,
        num_attention_heads=heads,
        joint_attention_dim=text,
    )
    noise = functools.partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    latents, prompt = noise(1, patches, 64), (noise(1, tokens, text), noise(1, 768))
    return transformer, (latents, *prompt, noise(1).abs(), noise(patches, 3), noise(tokens, 3))


def _transformer(cls, **config):
    """It is made as `from_pretrained` would make it, which keeps some tables on the CPU."""
    from warmpipe.plan.loading import weightless

    model = weightless.from_config(cls, "transformer", config, torch.bfloat16, "cuda")
    return torch.nn.Module.to(model, "cuda")


def _noise(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def wan(layers=40):
    """Wan 2.1's transformer of 14B, on 81 frames at 480p."""
    transformer = _transformer(diffusers.WanTransformer3DModel, num_layers=layers)
    timestep = torch.tensor([500], device="cuda")
    return transformer, (_noise(1, 16, 21, 60, 104), timestep, _noise(1, 512, 4096))


def sd3(layers=24):
    """Stable Diffusion 3 Medium's transformer, at 1024 px and with guidance."""
    transformer = _transformer(
        diffusers.SD3Transformer2DModel,
        num_layers=layers,
        num_attention_heads=24,
        caption_projection_dim=1536,
        pos_embed_max_size=192,
    )
    prompt = _noise(2, 333, 4096), _noise(2, 2048)
    return transformer, (_noise(2, 16, 128, 128), *prompt, _noise(2).float())


def qwen_image(layers=60):
    """Qwen-Image's transformer, at 1024 px."""
    transformer = _transformer(diffusers.QwenImageTransformer2DModel, num_layers=layers)
    prompt = _noise(1, 128, 3584), torch.ones(1, 128, dtype=torch.int64, device="cuda")
    return transformer, (_noise(1, 4096, 64), *prompt, _noise(1), [[(1, 64, 64)]])


SUBJECTS = {"ddpm": ddpm, "sd-unet": sd_unet, "sd-vae": sd_vae}
STEP_SUBJECTS = SUBJECTS | {
    "wide-transformer": wide_transformer,
    "video-vae": video_vae,
    "text-encoder": text_encoder,
    # The choice of kernels was not tuned on these two.
    "tiny-vae": tiny_vae,
    "dit": dit,
}
COUNTED_SUBJECTS = {
    "sdxl": sdxl,
    "sdxl-vae": functools.partial(sd_vae, "cuda", 128),
    "flux": flux,
    "wan": wan,
    "sd3": sd3,
    "qwen-image": qwen_image,
}
GPU_SUBJECTS = {
    "sdxl": sdxl,
    "flux": flux,
    "short-flux": functools.partial(flux, 2, 2),
    "tiny-sdxl": functools.partial(sdxl, (32,), (1,), layers=1, side=4, text=8),
    "tiny-flux": functools.partial(flux, 1, 1, heads=1, patches=16, tokens=16, text=128),
}
