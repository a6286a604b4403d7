"""One start of one model, in this fresh process. Prints what it measured as JSON."""

import gc
import json
import os
import re
import statistics
import sys
import time
from pathlib import Path

import torch
from contenders import CONTENDERS, step
from safetensors.torch import load_file, save_file
from subjects import SUBJECTS, ddpm_picture
from timing import timed

STEP_SECONDS = 3
FEWEST_STEPS = 3


@torch.no_grad()
def main(subject, name, kept):
    contender = CONTENDERS[name]
    torch.manual_seed(0)
    module, args = SUBJECTS[subject]()
    collecting, _ = timed(gc.collect)
    Path("/proc/self/clear_refs").write_text("5")  # Loading the model is not part of the peak.

    ready, call = timed(lambda: contender.start(module, args, kept))
    first, output = timed(lambda: step(call, *args))
    figures = {"first": ready + first}
    if subject == "ddpm":
        ddpm_picture(lambda *given: step(call, *given), args, output)
        figures["picture"] = time.time() - float(os.environ["TRIAL_STARTED"]) - collecting
    steps = []
    while len(steps) < FEWEST_STEPS or sum(steps) < STEP_SECONDS:
        steps.append(timed(lambda: call(*args))[0])
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024

    reference = kept / "reference.safetensors"
    if not reference.exists():
        save_file({"output": step(module, *args).contiguous()}, reference)
    expected = load_file(reference)["output"]
    torch.testing.assert_close(output, expected, rtol=1e-3, atol=1e-3)
    if contender.afterwards:
        contender.afterwards(kept)
    print(json.dumps(figures | {"step": statistics.median(steps), "memory": peak}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]))
