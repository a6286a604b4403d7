"""`margins.py PRECISION CACHE`: how easily sound graphs pass the comparison with eager code.

The margin is the error that the comparison would allow, over the error that it finds. "float32" has
torch's defaults, with TF32 in convolutions, and "tf32" has it in matrix products too.
"""

import sys

import torch
from checks import IS_TINY, require_whole, show_progress
from main_job import random_unet
from steps import report
from subjects import sd_vae

import warmpipe
from support import models
from warmpipe.graph.comparison import agreement, reference

TIMESTEPS = (999, 500, 1)


def measure_comparisons(margins: list[float]) -> None:
    """Makes each comparison measure the noise, even where a graph passes without that."""
    require = reference.Reference.require_agreement

    def require_and_measure(self: reference.Reference, results: list, evidence: object) -> None:
        noise = [agreement.Distance()] * len(self.expected)
        if self.values.weights:
            noise = [*map(agreement.noise_of_made_up, self.expected)]
        for noisy in self._noisy_runs():
            noise = reference._with_noise_of(noisy, noise, self.expected, results)
        for result, expected, own in zip(results, self.expected, noise, strict=True):
            error = agreement.distance(result, expected)
            pairs = zip(agreement.allowed(own, expected.dtype), error, strict=True)
            margins.extend(most / found for most, found in pairs if found)
        require(self, results, evidence)

    reference.Reference.require_agreement = require_and_measure


def subjects(dtype: torch.dtype) -> list[tuple[torch.nn.Module, list[tuple]]]:
    """DDPM's UNet and Stable Diffusion's decoder, each with the arguments of some calls."""
    if IS_TINY:
        unet, decoder, side = random_unet((32, 32), 1, 4), models.vae().decoder, 4
    else:
        unet, decoder, side = random_unet((128, 256, 256, 256), 2, 32), sd_vae()[0], 32

    def noise(channels: int) -> torch.Tensor:
        return torch.randn(1, channels, side, side).to("cuda", dtype)

    steps = [(noise(3), torch.tensor(timestep).cuda()) for timestep in TIMESTEPS]
    return [(unet, steps), (decoder, [(noise(4) * size,) for size in (1, 5)])]


@torch.no_grad()
def main(precision: str, cache: str) -> None:
    show_progress()
    if precision == "tf32":
        torch.set_float32_matmul_precision("high")
    dtype = getattr(torch, precision.replace("tf32", "float32"))
    margins: list[float] = []
    measure_comparisons(margins)
    for module, calls in subjects(dtype):
        cached = warmpipe.attach(torch.nn.Module.to(module, "cuda", dtype), cache_dir=cache)
        for arguments in calls:
            module(*arguments)
        report(margin=min(margins, default=0))
        require_whole(cached, compiles=1, replayed=False)
        assert cached.stats.checks == len(calls), cached.stats


if __name__ == "__main__":
    main(*sys.argv[1:])
