"""The first picture of a node with an empty cache, beside eager code and a warm node.

Each start is a new process, and they take turns. The pipeline is a tiny Stable Diffusion with six
graphs: a UNet and a decoder at three sizes. They come from a local Hub that delays each request.
"""

import argparse
import compileall
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import warmpipe
from support.hub import FakeHub

REMOTE = "hf://acme/graphs"
STARTS = ("eager", "warm", "fresh")

_START = """
import json, os, sys, time, diffusers, torch
kind, folder, steps, started = sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4])
pipe = diffusers.StableDiffusionPipeline.from_pretrained(folder)
pipe.set_progress_bar_config(disable=True)
loaded, times = time.time() - started, []
if kind != "eager":
    import warmpipe
    cached = warmpipe.attach(pipe, on_miss="compile" if kind == "build" else "raise")
for side in (16, 24, 32):
    pipe("a cat", height=side, width=side, num_inference_steps=steps).images[0]
    times.append(time.time() - started)
assert kind == "eager" or cached.stats.loads + cached.stats.compiles == 6, cached.stats
assert kind == "eager" or not cached.stats.eager_calls
print(json.dumps({"loaded": loaded, "first": times[0], "all": times[-1]}))
"""


def python(*arguments, **variables):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def start(kind, kept, steps, **variables):
    output = python("-c", _START, kind, kept / "tiny-sd", steps, time.time(), **variables)
    return json.loads(output.splitlines()[-1])


def prepare(kept):
    compileall.compile_dir(Path(warmpipe.__file__).parent, quiet=1)  # As installing it does.
    if not (kept / "key").exists():
        save = "import sys; from support import models; models.stable_diffusion().save_pretrained(sys.argv[1])"  # noqa: E501
        python("-c", save, kept / "tiny-sd")
        start("build", kept, 2, WARMPIPE_CACHE_DIR=kept / "built")
        python("-m", "warmpipe", "keygen", kept / "key")


def spread(values):
    return f"{statistics.median(values):.3f} ({min(values):.3f} to {max(values):.3f})"


def show(results):
    """The imports vary most from start to start, so the last column takes them out."""
    print("| start | first picture, s | over eager | all six graphs, over eager | ", end="")
    print("from loaded weights to first picture, s | over eager, with equal imports |")
    print("| --- | --- | --- | --- | --- | --- |")
    for kind, runs in results.items():
        pairs = list(zip(runs, results["eager"], strict=True))
        columns = [
            [run["first"] for run in runs],
            [run["first"] / eager["first"] for run, eager in pairs],
            [run["all"] / eager["all"] for run, eager in pairs],
            [run["first"] - run["loaded"] for run in runs],
            [(e["loaded"] + run["first"] - run["loaded"]) / e["first"] for run, e in pairs],
        ]
        print("|", " | ".join([kind, *map(spread, columns)]), "|")


def main():
    parser = argparse.ArgumentParser(prog="tools/bench fresh", description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--steps", type=int, default=20, help="of each picture")
    parser.add_argument("--delay", type=float, default=0.05, help="seconds for each request")
    parser.add_argument("--keep", type=Path, metavar="FOLDER", help="for the model and its graphs")
    options = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch, FakeHub() as hub:
        prepare(kept := options.keep or Path(scratch))
        settings = hub.environment(Path(scratch, "home"))
        settings |= {"WARMPIPE_REMOTES": REMOTE, "WARMPIPE_TRUST_KEYS": kept / "key.pub"}
        push = ("push", REMOTE, "--sign-key", kept / "key", "--cache-dir", kept / "built")
        python("-m", "warmpipe", *push, **settings)
        hub.intercept("*", lambda answer: time.sleep(options.delay) or answer(), times=float("inf"))
        results, requests = {kind: [] for kind in STARTS}, []
        for number in range(options.rounds):
            for kind in STARTS[number % 3 :] + STARTS[: number % 3]:
                hub.requests.clear()
                cache = kept / "built" if kind == "warm" else Path(scratch, f"node{number}")
                result = start(kind, kept, options.steps, WARMPIPE_CACHE_DIR=cache, **settings)
                print(kind, json.dumps(result), len(hub.requests), file=sys.stderr, flush=True)
                results[kind].append(result)
                requests += [len(hub.requests)] if kind == "fresh" else []
    show(results)
    print(f"\nA fresh node made {min(requests)} to {max(requests)} requests for six graphs.")


if __name__ == "__main__":
    main()
