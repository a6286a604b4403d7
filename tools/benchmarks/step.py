"""Step times of each way to run a model, in turns in one process, so that drift hits all alike."""

import argparse
import copy
import sys
import tempfile
from functools import partial
from statistics import median

import torch
from contenders import Step, step
from report import digits, markdown
from subjects import STEP_SUBJECTS
from timing import in_turns, ratios, timed
from torch._inductor import config

import warmpipe
from support.twins import distance

SECONDS_OF_A_MODEL = 25
FEWEST_ROUNDS = 5
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.1}


def eager(module, args, dynamic):
    return partial(step, module, *args)


def compiled(module, args, dynamic, freezing=False):
    model = torch.compile(module, dynamic=dynamic, options={"freezing": freezing})
    with config.patch(freezing=freezing):  # Dynamo reads it too.
        model(*args)
    return partial(step, model, *args)


def openvino(module, args, dynamic):
    import openvino

    for layer in module.modules():
        if getattr(layer, "mode", None) == "nearest-exact":  # OpenVINO lacks it.
            layer.mode = "nearest"  # At whole scales, the two are the same.
    model = openvino.convert_model(Step(module), example_input=args, input=[a.shape for a in args])
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": torch.get_num_threads()}
    request = openvino.Core().compile_model(model, "CPU", settings).create_infer_request()
    arrays = [each.numpy() for each in args]
    return lambda: torch.from_numpy(request.infer(arrays)[0])


def attached(module, args, dynamic):
    with tempfile.TemporaryDirectory() as cache:
        cached = warmpipe.attach(module, cache_dir=cache, dynamic=dynamic)
        cached.warm(*args)
    assert [report.state for report in cached.report()] == ["whole"]
    return partial(step, module, *args)


WAYS = {
    "eager": eager,
    "torch.compile": compiled,
    "with freezing": partial(compiled, freezing=True),
    "OpenVINO": openvino,
    "warmpipe": attached,
}


@torch.no_grad()
def measure(subject, names, dtype, dynamic):
    """Returns a cell for each way: its milliseconds, and its time over warmpipe's."""
    torch.manual_seed(0)
    torch.compiler.reset()
    module, args = STEP_SUBJECTS[subject]()
    torch.nn.Module.to(module, dtype)
    args = tuple(each.to(dtype) if each.is_floating_point() else each for each in args)
    calls, seconds, expected = {}, 0, step(module, *args)
    for name in names:
        twin = copy.deepcopy(module, {id(weight): weight for weight in module.parameters()})
        calls[name] = WAYS[name](twin, args, dynamic)
        taken, output = timed(calls[name])
        assert distance(output, expected) < TOLERANCES[dtype], name
        seconds += taken
    times = in_turns(calls, max(FEWEST_ROUNDS, int(SECONDS_OF_A_MODEL / seconds)))
    return [
        f"{digits(median(own))} ({median(ratios(own, times['warmpipe'])):.2f})"
        for own in times.values()
    ]


def main():
    parser = argparse.ArgumentParser(prog="tools/bench step", description=__doc__)
    parser.add_argument("--model", action="append", choices=STEP_SUBJECTS, help="default: all")
    parser.add_argument("--skip", action="append", default=[], choices=[*WAYS][:-1])
    parser.add_argument("--bfloat16", action="store_true", help="this leaves out OpenVINO")
    parser.add_argument("--dynamic", action="store_true", help="OpenVINO's sizes stay fixed")
    options = parser.parse_args()
    skipped = [*options.skip, "OpenVINO"] if options.bfloat16 else options.skip
    names = [name for name in WAYS if name not in skipped]
    dtype = torch.bfloat16 if options.bfloat16 else torch.float32
    rows = [["model", *names]]
    for subject in options.model or STEP_SUBJECTS:
        rows.append([subject, *measure(subject, names, dtype, options.dynamic)])
        print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    print(markdown(rows))


if __name__ == "__main__":
    main()
