"""The models in which faults are planted, each with the arguments of some steps."""

import diffusers
import torch

from support import models

_TIMESTEPS = (981, 750, 500, 250, 21)


@torch.no_grad()
def ddpm(name="google/ddpm-cifar10-32"):
    """The published UNet, on every other step of a real picture."""
    unet = diffusers.UNet2DModel.from_pretrained(name)
    scheduler = diffusers.DDIMScheduler.from_pretrained(name, timestep_spacing="trailing")
    scheduler.set_timesteps(9)
    torch.manual_seed(0)
    sample, steps = torch.randn(1, 3, 32, 32), []
    for timestep in scheduler.timesteps:
        steps.append((sample, timestep))
        sample = scheduler.step(unet(sample, timestep).sample, timestep, sample).prev_sample
    return unet, steps[::2]


def sd():
    unet = models.unet(
        block_out_channels=(16, 32),
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        mid_block_type="UNetMidBlock2DCrossAttn",
    )
    text = torch.randn(2, 12, models.WIDTH)
    return unet, [(torch.randn(2, 4, 16, 16), torch.tensor(t), text) for t in _TIMESTEPS]


def flux():
    torch.manual_seed(0)
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=2,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=32,
        pooled_projection_dim=32,
        axes_dims_rope=(4, 6, 6),
    ).eval()
    prompt = torch.randn(1, 12, 32), torch.randn(1, 32)
    places = torch.cartesian_prod(torch.zeros(1), torch.arange(6.0), torch.arange(6.0))
    return transformer, [
        (torch.randn(1, 36, 16), *prompt, torch.tensor([t / 1000]), places, torch.zeros(12, 3))
        for t in _TIMESTEPS
    ]


def vae():
    torch.manual_seed(0)
    decoder = diffusers.AutoencoderKL(
        block_out_channels=(16, 32),
        down_block_types=("DownEncoderBlock2D",) * 2,
        up_block_types=("UpDecoderBlock2D",) * 2,
        norm_num_groups=4,
    ).decoder.eval()
    return decoder, [(torch.randn(1, 4, 8, 8) * size,) for size in (1, 0.2, 5)]


SUBJECTS = {"ddpm": ddpm, "sd": sd, "flux": flux, "vae": vae}
