"""Small modules on a GPU, and ways to watch the device that work on a real one too."""

import contextlib

import torch
from torch import nn

import warmpipe
from support import gpu_cases, modules, scripts
from support.twins import Twins

_A_FEW_SECONDS = 4_000_000_000  # In the GPU's cycles.


def net(device="cuda", dtype=torch.float32, cls=modules.Net):
    module = modules.net(cls=cls).to(device, dtype)
    module.offset = module.offset.to(device, dtype)
    return module


def inputs(device="cuda", **sizes):
    return tuple(tensor.to(device) for tensor in modules.inputs(**sizes))


def run(module, scale=1.0, **sizes):
    return module(*inputs(**sizes), scale=scale)


def twins(cache_dir, make=net, run=run, **options):
    return Twins(make, run, tolerance=2e-3, cache_dir=cache_dir, **options)


def way(rise):
    """How the calls in a rise of the counters were run."""
    counts = {
        name: getattr(rise, name) for name in ("captures", "replayed_calls", "uncaptured_calls")
    }
    assert sum(counts.values()) == rise.compiled_calls
    return " and ".join(name for name, count in counts.items() if count)


def convolutions():
    """Wide enough for Inductor to lay them out channels-last."""
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 80, 3, padding=1), nn.SiLU(), nn.Conv2d(80, 4, 3, padding=1)
    return nn.Sequential(*layers).eval().requires_grad_(False).cuda()


@contextlib.contextmanager
def never_waiting():
    """Keeps the current stream busy, and asserts that the host got through the block before it."""
    torch.cuda.synchronize()
    torch.cuda._sleep(_A_FEW_SECONDS)
    slept = torch.cuda.current_stream().record_event()
    yield
    assert not slept.query(), "the host waited for the device"
    torch.cuda.synchronize()


def build_and_start_again(case, folder, *, mode, tolerance):
    """Builds a case of `gpu_cases` here, and serves it in a process that has no compiler.

    Returns the entries, and that process's counters.
    """
    make = getattr(gpu_cases, case)
    options = {"tolerance": tolerance, "cache_dir": folder / "cache", "mode": mode}
    pair = Twins(lambda: make()[0], make()[1], **options)
    built = pair.agree(seed=0).compiles
    pair.same_graph(seed=1)
    warmpipe.save_pipe(pair.target, folder / "saved")
    script = f"""
        from support import gpu_cases
        target, run = gpu_cases.{case}()
        with torch.no_grad():
            expected = [run(target, seed) for seed in (2, 3)]
            cached = warmpipe.load_pipe(target, sys.argv[1], mode="{mode}")
            actual = [run(target, seed) for seed in (2, 3)]
        report(cached, error=max(map(distance, actual, expected)))
    """
    served = scripts.run(script, folder / "saved", CC="/bin/false", **scripts.NO_COMPILER)
    assert (served["loads"], served["compiles"], served["eager_calls"]) == (built, 0, 0)
    assert served["compiled_calls"] == pair.cached.stats.compiled_calls
    assert served["error"] < tolerance
    return warmpipe.Cache(folder / "saved").entries(), served
