"""SDXL and Flux in half precision on a GPU: warmpipe beside eager code and torch.compile."""

import argparse
import json
import sys
from pathlib import Path

import report
from start import run_trial
from subjects import GPU_SUBJECTS

MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
THEIRS, OURS = "torch.compile, warm disk", "warmpipe, fresh machine"
STARTS = (
    "eager",
    "warmpipe, cold",
    OURS,
    "torch.compile, cold",
    THEIRS,
    "Mega-Cache, fresh machine",
)


def measure(subject, mode, starts, kept):
    """Runs those that have no result in `kept` yet. Returns all results that it has."""
    kept.mkdir(parents=True, exist_ok=True)
    saved = kept / "results.json"
    results = json.loads(saved.read_text()) if saved.exists() else {}
    for name in starts:
        if not results.get(name):
            result = run_trial(subject, name, kept, mode)
            print(subject, mode, name, json.dumps(result), sep=" | ", file=sys.stderr, flush=True)
            results[name] = [result] if result else []
            saved.write_text(json.dumps(results))
    return results


def main():
    parser = argparse.ArgumentParser(prog="tools/test-gpu bench", description=__doc__)
    parser.add_argument("--model", action="append", choices=GPU_SUBJECTS, required=True)
    parser.add_argument("--mode", action="append", choices=MODES, help="default: the first three")
    parser.add_argument("--only", default="", metavar="TEXT", help="starts with this in their name")
    parser.add_argument(
        "--keep",
        type=Path,
        default=Path("build/gpu-bench"),
        metavar="DIR",
        help="a later command goes on from what is here; remove it to start over",
    )
    options = parser.parse_args()

    starts = [name for name in STARTS if name == "eager" or options.only in name]
    failed = False
    for subject in options.model:
        for mode in options.mode or MODES[:3]:
            results = measure(subject, mode, starts, options.keep.absolute() / f"{subject}-{mode}")
            print(f"\n{subject}, {mode}\n\n{report.table(results)}", flush=True)
            failed |= not all(results.values())
            if results.get(THEIRS) and results.get(OURS):
                theirs, ours = results[THEIRS][0], results[OURS][0]
                print(
                    f"\nfirst output {theirs['first'] / ours['first']:.1f} times sooner (target 30)"
                )
                print(f"step {ours['step'] / theirs['step']:.2f} of torch.compile's (target 1.0)")
    sys.exit(failed)


if __name__ == "__main__":
    main()
