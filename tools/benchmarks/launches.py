"""Counts what one step asks of a GPU, beside torch.compile. It runs on the stand-in, which does
none of that work, so these are counts and not times."""

import argparse
import functools
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
from report import digits, markdown
from subjects import COUNTED_SUBJECTS

import warmpipe
from warmpipe.graph.runtime import library

MODE = "reduce-overhead"
WAYS = ("warmpipe", "torch.compile")
STAND_IN = Path(__file__).absolute().parents[1] / "cuda_stand_in"
WARM_UP_STEPS = 3  # torch.compile captures at its second call.


def counts_of(step):
    from cuda_stand_in import counting

    for _ in range(WARM_UP_STEPS):
        step()
    counting.launches.clear()
    counting.moved.clear()
    counting.waits.value = 0
    step()
    return {
        "launches": dict(counting.launches),
        "bytes": dict(counting.moved),
        "waits": counting.waits.value,
    }


def calls_into_python(step):
    """The functions that a library calls when it runs without a capture, less the stand-in's."""
    calls = []

    def note(frame, event, _):
        is_from_library = event == "call" and frame.f_back.f_code is watched.__code__
        if is_from_library and "cuda_stand_in" not in frame.f_code.co_filename:
            calls.append(frame.f_code.co_qualname)

    def watched(run, inputs):
        sys.setprofile(note)
        try:
            return run(inputs)
        finally:
            sys.setprofile(None)

    step()
    (loaded,) = library._loaded.values()
    with mock.patch.object(loaded, "_run", functools.partial(watched, loaded._run)):
        step()
    return calls


def move_tables(module):
    """Qwen-Image keeps its rotary tables on the CPU, where they spoil torch.compile's capture."""
    for layer in module.modules():
        tables = {name: each for name, each in vars(layer).items() if torch.is_tensor(each)}
        vars(layer).update({name: table.cuda() for name, table in tables.items()})


@torch.no_grad()
def count(subject, way, folder):
    module, args = COUNTED_SUBJECTS[subject]()
    if way == "torch.compile":
        move_tables(module)
        compiled = torch.compile(module, mode=MODE, fullgraph=True)
        return counts_of(lambda: compiled(*args))
    with warmpipe.attach(module, cache_dir=folder, mode=MODE) as cached:
        counts = counts_of(lambda: module(*args))
        assert [each.state for each in cached.report()] == ["whole"], cached.report()
        counts["captured"] = cached.stats.replayed_calls == WARM_UP_STEPS
    with warmpipe.attach(module, cache_dir=folder, on_miss="raise"):
        return counts | {"python": calls_into_python(lambda: module(*args))}


def count_in_new_process(subject, way):
    with tempfile.TemporaryDirectory() as folder:
        variables = {
            "CUDA_STAND_IN_COUNTS": folder,
            "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        }
        command = [sys.executable, STAND_IN, sys.executable, __file__, subject, "--way", way]
        output = subprocess.check_output(command, env=os.environ | variables)
    return json.loads(output.splitlines()[-1])


def row(subject, ours, theirs):
    cells = [subject]
    for figure, unit in ("launches", 1), ("bytes", 1e-9):
        own, other = (sum(counts[figure].values()) * unit for counts in (ours, theirs))
        shown = digits if figure == "bytes" else str
        cells += [shown(own), shown(other), f"{own / other:.3f}"]
    cells += [str(ours["waits"]), str(theirs["waits"]), str(len(ours["python"]))]
    return [*cells, "yes" if ours["captured"] else "no"]


def main():
    parser = argparse.ArgumentParser(prog="tools/bench kernels", description=__doc__)
    parser.add_argument("subjects", nargs="*", metavar="|".join(COUNTED_SUBJECTS))
    parser.add_argument("--way", choices=WAYS, help=argparse.SUPPRESS)
    parser.add_argument("--out", type=Path, default=Path("build/kernels"), help="for each kernel")
    options = parser.parse_args()
    if options.way:
        cache = Path(os.environ["CUDA_STAND_IN_COUNTS"], "cache")
        print(json.dumps(count(*options.subjects, options.way, cache)))
        return

    options.out.mkdir(parents=True, exist_ok=True)
    beside = ["torch.compile", "ratio"]
    rows = [["model", "launches", *beside, "GB moved", *beside, "waits", "torch.compile"]]
    rows[0] += ["calls into Python", "captured"]
    with ThreadPoolExecutor(len(WAYS)) as pool:
        for subject in options.subjects or COUNTED_SUBJECTS:
            counts = [*pool.map(count_in_new_process, [subject] * len(WAYS), WAYS)]
            details = json.dumps(dict(zip(WAYS, counts, strict=True)), indent=1, sort_keys=True)
            (options.out / f"{subject}.json").write_text(details)
            rows.append(row(subject, *counts))
            print(*rows[-1], file=sys.stderr)
    print(markdown(rows))


if __name__ == "__main__":
    main()
