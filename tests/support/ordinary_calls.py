"""Real and small models, each with a source of the calls that pipelines make of it."""

import functools

import diffusers
import numpy
import torch
from PIL import Image
from torch.nn import functional

from support import fault_subjects, models

REAL_VAE = "stabilityai/sd-vae-ft-mse"


@functools.cache
def _photograph():
    """The portrait of Grace Hopper that Matplotlib ships, which is in the public domain."""
    from matplotlib import cbook

    with cbook.get_sample_data("grace_hopper.jpg") as file:
        return torch.from_numpy(numpy.array(Image.open(file))).permute(2, 0, 1) / 127.5 - 1


def _photo(rng, shape):
    side = rng.randint(100, 500)
    top, left = (rng.randint(0, length - side) for length in _photograph().shape[1:])
    crop = _photograph()[None, :, top : top + side, left : left + side]
    return functional.interpolate(crop, shape[2:], mode="area")[:, torch.arange(shape[1]) % 3]


def _mask(rng, shape):
    mask = torch.zeros(shape[2:])
    mask[rng.randrange(shape[2] // 2) :, : rng.randrange(1, shape[3])] = 1
    return mask


def _noise(rng, shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(rng.getrandbits(32)))


FLAT_PICTURES = {
    "white": lambda rng, shape: torch.ones(()),
    "black": lambda rng, shape: -torch.ones(()),
    "zeros": lambda rng, shape: torch.zeros(()),
    "one colour": lambda rng, shape: _noise(rng, (shape[1], 1, 1)).tanh(),
    "mask": lambda rng, shape: 2 * _mask(rng, shape) - 1,
}
PICTURES = FLAT_PICTURES | {
    "photo": _photo,
    "masked photo": lambda rng, shape: _photo(rng, shape) * _mask(rng, shape),
    "noisy photo": lambda rng, shape: _photo(rng, shape) + rng.random() * _noise(rng, shape),
    "noise": _noise,
}


def picture(rng, *shape, kinds=PICTURES):
    """A picture or a latent, row by row or with the strides that a pipeline gives a picture."""
    kind = rng.choice([*kinds])
    layout = rng.choice([torch.contiguous_format, torch.channels_last])
    values = torch.empty(shape, memory_format=layout).copy_(kinds[kind](rng, shape))
    return f"{kind}, {layout}", values


def _timestep(rng):
    return rng.choice([999, 0, rng.randrange(1000)])


def _prompt(rng, *shape):
    return _noise(rng, shape) * rng.choice([0, 1, 1, 1])  # SDXL's negative prompt is zeros.


def of_pictures(*shape, kinds=PICTURES):
    def arguments(rng):
        label, sample = picture(rng, *shape, kinds=kinds)
        return label, [sample]

    return arguments


def _of_steps(*shape, prompt=None):
    def arguments(rng):
        (label, sample), timestep = picture(rng, *shape), _timestep(rng)
        text = [_prompt(rng, *prompt)] if prompt else []
        return f"{label}, timestep {timestep}", [sample, torch.tensor(timestep), *text]

    return arguments


def _flux():
    transformer, (first, *_) = fault_subjects.flux()

    def arguments(rng):
        (label, sample), timestep = picture(rng, 1, 16, 6, 6), _timestep(rng)
        prompt = _prompt(rng, 1, 12, 32), _prompt(rng, 1, 32)
        given = sample.flatten(2).mT, *prompt, torch.tensor([timestep / 1000]), *first[4:]
        return f"{label}, timestep {timestep}", given

    return transformer, arguments


def _real_vae():
    return diffusers.AutoencoderKL.from_pretrained(REAL_VAE)


def small_encoder():
    torch.manual_seed(0)
    blocks = ("DownEncoderBlock2D",) * 2
    vae = diffusers.AutoencoderKL(
        block_out_channels=(8, 16), norm_num_groups=4, down_block_types=blocks
    )
    return vae.encoder.eval()


SUBJECTS = {
    "ddpm": lambda: (
        diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32"),
        _of_steps(1, 3, 32, 32),
    ),
    "sd-encoder": lambda: (_real_vae().encoder, of_pictures(1, 3, 64, 64)),
    "sd-decoder": lambda: (_real_vae().decoder, of_pictures(1, 4, 8, 8)),
    "encoder": lambda: (small_encoder(), of_pictures(1, 3, 64, 64)),
    "sd": lambda: (fault_subjects.sd()[0], _of_steps(2, 4, 16, 16, prompt=(2, 12, models.WIDTH))),
    "flux": _flux,
}
