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
from subjects import GPU_SUBJECTS, SUBJECTS, ddpm_picture
from timing import timed

STEP_SECONDS = 3
FEWEST_STEPS = 3
GPU_STEPS_IN_A_ROW = 5
TOLERANCES = {torch.float16: 0.02, torch.bfloat16: 0.1}


@torch.no_grad()
def main(subject, name, kept, mode):
    contender = CONTENDERS[name]
    torch.manual_seed(0)
    module, args = (SUBJECTS | GPU_SUBJECTS)[subject]()
    if contender.channels_last:
        module.to(memory_format=torch.channels_last)
    on_gpu = subject in GPU_SUBJECTS
    collecting, _ = timed(gc.collect)
    Path("/proc/self/clear_refs").write_text("5")  # Loading the model is not part of the peak.

    ready, call = timed(lambda: contender.start(module, args, kept, mode))
    first, output = timed(lambda: step(call, *args))
    output = output.cpu()  # torch.compile's CUDA graphs overwrite it at the next call.
    figures = {"first": ready + first}
    if subject == "ddpm":
        ddpm_picture(lambda *given: step(call, *given), args, output)
        figures["picture"] = time.time() - float(os.environ["TRIAL_STARTED"]) - collecting
    # A GPU gets several steps at once, as a pipeline gives them, so that the host can work ahead.
    in_a_row = GPU_STEPS_IN_A_ROW if on_gpu else 1

    def some_steps():
        for _ in range(in_a_row):
            call(*args)

    if on_gpu:  # torch.compile captures at its second call.
        timed(some_steps)
    steps = []
    while len(steps) < FEWEST_STEPS or sum(steps) * in_a_row < STEP_SECONDS:
        steps.append(timed(some_steps)[0] / in_a_row)
    peak = int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) * 1024
    peak = torch.cuda.max_memory_reserved() if on_gpu else peak

    reference = kept / "reference.safetensors"
    if not reference.exists():
        save_file({"output": step(module, *args).contiguous()}, reference)
    expected = load_file(reference)["output"]
    if on_gpu:
        error = (output.float() - expected.float()).norm() / expected.float().norm()
        assert error < TOLERANCES[output.dtype], error
    else:
        torch.testing.assert_close(output, expected, rtol=1e-3, atol=1e-3)
    if contender.afterwards:
        contender.afterwards(kept)
    print(json.dumps(figures | {"step": statistics.median(steps), "memory": peak}))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], Path(sys.argv[3]), sys.argv[4])
