"""Every way of starting a compiled model, in fresh processes, interleaved."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import report
from contenders import CONTENDERS
from subjects import SUBJECTS

from support import real_model

TRIAL = Path(__file__).with_name("trial.py")


def family_memory(process):
    with contextlib.suppress(psutil.Error):
        return sum(each.memory_info().rss for each in (process, *process.children(recursive=True)))
    return 0


def size_of(path):
    return sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())


def run_trial(subject, name, kept):
    contender = CONTENDERS[name]
    disk = kept / (contender.disk or "fresh")
    if contender.builds or not contender.disk:
        shutil.rmtree(disk, ignore_errors=True)
    if contender.builds:
        shutil.rmtree(kept / contender.artifact, ignore_errors=True)
    disk.mkdir(exist_ok=True)
    places = {"TMPDIR": str(disk), "TORCHINDUCTOR_CACHE_DIR": str(disk / "inductor")}
    places["TRITON_CACHE_DIR"] = str(disk / "triton")
    places |= {"TRIAL_STARTED": str(time.time()), "HF_HUB_OFFLINE": "1"}
    command, peak = [sys.executable, TRIAL, subject, name, kept], 0
    with tempfile.TemporaryFile("w+") as output:
        process = psutil.Popen(command, env=os.environ | places, stdout=output, stderr=output)
        while process.poll() is None:
            if contender.slow:  # Compilers run in child processes.
                peak = max(peak, family_memory(process))
            with contextlib.suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                process.wait(0.5)
        output.seek(0)
        lines = output.read().splitlines()
    results = [line for line in lines if line.startswith('{"first"')]
    if not results:
        print(*lines[-20:], sep="\n", file=sys.stderr)
        return None
    result = json.loads(results[0])
    size = size_of(kept / contender.artifact) if contender.artifact else 0
    return result | {"memory": max(peak, result["memory"]), "size": size}


def main():
    parser = argparse.ArgumentParser(prog="tools/bench start", description=__doc__)
    parser.add_argument("--model", action="append", choices=SUBJECTS, help="default: all")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--slow-rounds", type=int, default=3, help="rounds of those that compile")
    parser.add_argument("--skip", action="append", default=[], metavar="TEXT", help="in a name")
    parser.add_argument("--chart", type=Path, default=Path("build/start.png"), metavar="FILE")
    options = parser.parse_args()

    real_model.fetch()
    names = [name for name in CONTENDERS if not any(text in name for text in options.skip)]
    for subject in options.model or SUBJECTS:
        results = {name: [] for name in names}
        with tempfile.TemporaryDirectory() as kept:
            for number in range(options.rounds):
                for name in names:
                    if CONTENDERS[name].slow and number >= options.slow_rounds:
                        continue
                    result = run_trial(subject, name, Path(kept))
                    print(subject, name, json.dumps(result), sep=" | ", file=sys.stderr, flush=True)
                    results[name] += [result] if result else []
        print(f"\n{subject}\n\n{report.table(results)}", flush=True)
        if subject == "ddpm":
            report.chart(results, options.chart)


if __name__ == "__main__":
    main()
