"""The main job, in two processes: a cold start that compiles, and a warm one with no compiler."""

import copy
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time

MODEL = "google/ddpm-cifar10-32"
TIMED_STEPS = 15
UNUSED = ("bitsandbytes", "gguf", "optimum", "peft", "torchao", "transformers")


def start(label, on_miss):
    sys.modules |= dict.fromkeys(UNUSED)  # diffusers would import them, and print their warnings.
    from diffusers import DDPMPipeline

    import warmpipe

    logging.basicConfig(format="  %(message)s")
    logging.getLogger("warmpipe").setLevel(logging.INFO)
    pipe = DDPMPipeline.from_pretrained(MODEL)
    pipe.set_progress_bar_config(disable=True)
    started = time.perf_counter()
    cached = warmpipe.attach(pipe, on_miss=on_miss)
    cached.warm(num_inference_steps=1)
    seconds, stats = time.perf_counter() - started, cached.stats
    graphs = f"{stats.compiles} compiled, {stats.loads} loaded"
    print(f"{label}: first step after {seconds:.2f} s ({graphs})", flush=True)
    return pipe


def cold(picture):
    start("cold", "compile")


def warm(picture):
    import torch
    from PIL import Image

    pipe = start("warm", "raise")  # Every step is compiled, or this raises.
    (image,) = pipe(num_inference_steps=100, generator=torch.Generator().manual_seed(1)).images
    image.resize((256, 256), Image.Resampling.LANCZOS).save(picture)
    print(f"saved {picture}")
    compare_steps(pipe.unet)


def compare_steps(unet):
    """Times the attached UNet and a plain copy in turns."""
    import torch

    models = {"warmpipe": unet, "eager": copy.deepcopy(unet)}
    times = {name: [] for name in models}
    for name in [*models] * TIMED_STEPS:
        started = time.perf_counter()
        with torch.no_grad():
            models[name](torch.randn(1, 3, 32, 32), torch.tensor(500))
        times[name].append((time.perf_counter() - started) * 1000)
    ours, eager = map(statistics.median, times.values())
    print(f"a step takes {ours:.0f} ms, and {eager:.0f} ms in eager code")


def main(picture):
    with tempfile.TemporaryDirectory() as cache:
        shared = {**os.environ, "WARMPIPE_CACHE_DIR": cache, "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        for stage, variables in (("cold", {}), ("warm", {"CXX": "/bin/false"})):
            print(f"Starting {MODEL} {stage}, in a new process", flush=True)
            command = [sys.executable, __file__, picture, stage]
            if status := subprocess.run(command, env=shared | variables).returncode:
                sys.exit(status)


if __name__ == "__main__":
    picture, *stage = sys.argv[1:]
    {"cold": cold, "warm": warm}[stage[0]](picture) if stage else main(picture)
