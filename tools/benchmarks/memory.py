"""The most memory that steps take with casting, offload or quantization, attached and not."""

import gc
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import setups
import torch

import warmpipe

SETUPS = {
    "layerwise casting": lambda model, folder: setups.cast(model),
    "offload to disk": setups.offload,
    "both": lambda model, folder: (setups.cast(model), setups.offload(model, folder)),
    "torchao int8": lambda model, folder: setups.quantize(model),
}


@torch.no_grad()
def peak_megabytes(name, cache, folder):
    model = setups.transformer(2, 6)
    SETUPS[name](model, folder)
    if name in ("offload to disk", "both"):
        setups.step(model)  # The first step is what writes the weights to disk.
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    cached = warmpipe.attach(model, cache_dir=cache) if cache else None
    for _ in range(2):
        setups.step(model)
    assert not cached or cached.stats.compiled_calls > 0 == cached.stats.eager_calls
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1000


def in_new_process(name, cache=""):
    # A fixed threshold makes the C library give freed tensors back at once.
    variables = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    command = [sys.executable, "-W", "ignore", __file__, name, cache]
    return subprocess.check_output(command, env=variables, text=True).split()[-1]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        if sys.argv[1:]:
            sys.exit(print(peak_megabytes(*sys.argv[1:], folder)))
        print("| set-up | unattached, MB | attached, MB | while building, MB |")
        print("| --- | --- | --- | --- |")
        for name in SETUPS:
            building, warm = (in_new_process(name, folder) for _ in range(2))
            print(f"| {name} | {in_new_process(name)} | {warm} | {building} |", flush=True)
