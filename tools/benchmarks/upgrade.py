"""An upgrade of diffusers: how long a rebuild takes, and how many models need no compile."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from report import spread
from timing import timed

ROUNDS = 3
MODELS = Path(__file__).parent.parent / "models"


@torch.no_grad()
def first_output():
    """Prints the seconds from the loaded DDPM UNet to its first output, and the counts."""
    import diffusers

    import warmpipe

    unet = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32")
    cached = warmpipe.attach(unet)
    seconds = timed(lambda: unet(torch.randn(1, 3, 32, 32), torch.tensor(500)))[0]
    assert cached.stats.compiled_calls == 1
    print(seconds, cached.stats.compiles, cached.stats.reuses)


def every_model():
    """Calls each denoiser beside a plain twin, and prints whether it needed a compile."""
    sys.path.append(str(MODELS))
    from denoisers import DENOISERS, Size

    from support.twins import Twins

    for name, denoiser in DENOISERS.items():

        def run(model, denoiser=denoiser):
            torch.manual_seed(0)
            return denoiser.run(model, Size(16, 16, 7, 2))

        rise = Twins(denoiser.make, run, tolerance=1e-3).agree()
        print(f"{name}: {rise.compiles} compiled, {rise.reuses} reused", flush=True)


def under(release, cache, function):
    """What a function of this file prints in a new process, which imports that release."""
    path = os.pathsep.join([str(release), str(Path(__file__).parent), os.environ["PYTHONPATH"]])
    environment = os.environ | {"PYTHONPATH": path, "WARMPIPE_CACHE_DIR": str(cache)}
    command = [sys.executable, "-c", f"import upgrade; upgrade.{function.__name__}()"]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def main(folder):
    parser = argparse.ArgumentParser(prog="tools/bench upgrade", description=__doc__)
    parser.add_argument("--releases", nargs=2, default=("0.43.0", "0.44.0"), metavar=("OLD", "NEW"))
    parser.add_argument("--only", choices=("time", "models"))
    options = parser.parse_args()
    old, new = (folder / version for version in options.releases)
    for release in (old, new):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
        subprocess.run([*pip, release, f"diffusers=={release.name}"], check=True)

    if options.only != "models":
        times = []
        for number in range(ROUNDS):
            cache = folder / f"cache{number}"
            cold, again = (under(each, cache, first_output).split() for each in (old, new))
            assert (cold[1:], again[1:]) == (["1", "0"], ["0", "1"])
            times.append((float(cold[0]), float(again[0])))
        cold, again = map(spread, zip(*times, strict=True))
        print(f"cold {cold} s, upgraded {again} s; ratio {spread([b / a for a, b in times])}")
    if options.only != "time":
        under(old, folder / "cache", every_model)
        lines = under(new, folder / "cache", every_model).splitlines()
        spared = sum(": 0 compiled" in line for line in lines)
        print(*lines, f"No compile: {spared} of {len(lines)}", sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
