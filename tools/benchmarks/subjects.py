"""The models that are measured, each with the arguments of one step."""

import diffusers
import torch


def random_weights(cls, **config):
    """Quicker than torch's own initialization, and of about the same scale."""
    with torch.device("meta"):
        model = cls(**config)
    for name, weight in model.to_empty(device="cpu").named_parameters():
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
    return unet, (torch.randn(1, 3, 32, 32), torch.tensor(500))


def sd_unet():
    """Stable Diffusion 1.5's, at 256 px and without guidance."""
    unet = random_weights(diffusers.UNet2DConditionModel, sample_size=64, cross_attention_dim=768)
    return unet, (torch.randn(1, 4, 32, 32), torch.tensor(500), torch.randn(1, 77, 768))


def sd_vae():
    vae = random_weights(
        diffusers.AutoencoderKL,
        block_out_channels=(128, 256, 512, 512),
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        layers_per_block=2,
    )
    return vae.decoder, (torch.randn(1, 4, 32, 32),)


SUBJECTS = {"ddpm": ddpm, "sd-unet": sd_unet, "sd-vae": sd_vae}
