"""Counts the graphs that each denoiser needs under dynamic=True.

Each is called at three picture sizes, three prompt lengths and two batches, in every combination.
Every call must be compiled, and agree with a plain twin. Exits with 1 if a result is wrong.
"""

import argparse
import itertools
import sys
import tempfile
import time
from typing import Any, NamedTuple

import torch
from denoisers import DENOISERS, Denoiser, Size
from msgspec.structs import replace

import warmpipe
from support.twins import distance
from warmpipe.graph.call import CallDescriber
from warmpipe.graph.tracing import attempts
from warmpipe.integrations.conventions import CONVENTIONS
from warmpipe.keys.explain import in_one_line
from warmpipe.keys.key import Key, ModelKey
from warmpipe.keys.matching import differences

PICTURES = (16, 16), (16, 24), (32, 20)
SIZES = [
    Size(*picture, tokens, batch)
    for batch, tokens, picture in itertools.product((1, 2), (7, 12, 41), PICTURES)
]
FEW_GRAPHS = 2
MOST_GRAPHS = 4
"""A count stops once it has passed this."""
TOLERANCE = 1e-3


class Count(NamedTuple):
    graphs: int | None
    """`None` if some call got no whole graph, or a wrong result."""
    note: str = ""
    is_wrong: bool = False


def _run(denoiser: Denoiser, model: Any, size: Size) -> torch.Tensor:
    torch.manual_seed(0)
    with torch.no_grad():
        return denoiser.run(model, size)


def compiled(denoiser: Denoiser) -> Count:
    """Serves the calls, and counts the builds."""
    plain, model = denoiser.make(), denoiser.make()
    folder = tempfile.TemporaryDirectory(prefix="warmpipe-sizes-", ignore_cleanup_errors=True)
    with folder as cache_dir, warmpipe.attach(model, cache_dir=cache_dir, dynamic=True) as cached:
        for size in SIZES:
            before = cached.stats.compiled_calls
            error = distance(_run(denoiser, model, size), _run(denoiser, plain, size))
            if not error < TOLERANCE:
                return Count(None, f"WRONG by {error:.2g} at {size}", is_wrong=True)
            if cached.stats.eager_calls or cached.stats.compiled_calls == before:
                return Count(None, f"it ran eagerly at {size}")
            if (graphs := cached.stats.compiles + cached.stats.reuses) > MOST_GRAPHS:
                break
        is_in_parts = any(report.state == "parts" for report in cached.report())
    return Count(graphs, "in parts" if is_in_parts else "")


def traced(denoiser: Denoiser) -> Count:
    """Traces each call that no earlier trace serves. Compiling could add conditions, or fail."""
    model = denoiser.make()
    module = getattr(model, "decoder", model)
    describer = CallDescriber(module, CONVENTIONS)
    keys: list[Key] = []
    causes: list[str] = []

    def trace_if_new(module: torch.nn.Module, args: Any, kwargs: Any) -> None:
        call = describer.describe(ModelKey("", "denoiser", None), module.forward, args, kwargs)
        found = [differences(key, call.request) for key in keys]
        if all(found) and len(keys) <= MOST_GRAPHS:
            keys.append(replace(call.request.key, call=attempts.trace(call, dynamic=True).call))
            if found:
                causes.append(in_one_line(min(found, key=len)))

    module.register_forward_pre_hook(trace_if_new, with_kwargs=True)
    try:
        for size in SIZES:
            _run(denoiser, model, size)
    except warmpipe.CompileError as error:
        return Count(None, str(error).partition("\n")[0])
    return Count(len(keys), "; ".join(causes))


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/test-models sizes", description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=DENOISERS, metavar="NAME", help=", ".join(DENOISERS))
    add("--trace", action="store_true", help="only trace, and check the traces' conditions")
    options = parser.parse_args()

    print("| model | graphs | note |\n| --- | --- | --- |")
    counts = []
    for name in options.only or DENOISERS:
        started = time.monotonic()
        count = (traced if options.trace else compiled)(DENOISERS[name])
        counts.append(count)
        shown = f"over {MOST_GRAPHS}" if (count.graphs or 0) > MOST_GRAPHS else count.graphs
        print(f"| {name} | {shown or ''} | {count.note} |", flush=True)
        print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    few = sum(count.graphs is not None and count.graphs <= FEW_GRAPHS for count in counts)
    print(f"\nAt most {FEW_GRAPHS} graphs: {few} of {len(counts)} ({few / len(counts):.0%}).")
    return int(any(count.is_wrong for count in counts))


if __name__ == "__main__":
    sys.exit(main())
