"""How many planted faults the comparison with eager code catches."""

import argparse
import sys

import torch
from report import digits, markdown

from support.fault_subjects import SUBJECTS
from support.faults import Subject

# For comparison: a fixed limit on the real call alone, and five times that for an element.
FIXED_LIMITS = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}


def row(name, dtype, outcomes):
    caught = sum(outcome.is_caught for outcome, _ in outcomes)
    by_limit = sum(
        outcome.first_error.overall > limit or outcome.first_error.worst > 5 * limit
        for outcome, limit in outcomes
    )
    shares = (f"{n} ({digits(100 * n / max(1, len(outcomes)))}%)" for n in (caught, by_limit))
    return [name, dtype, str(len(outcomes)), *shares]


def main():
    parser = argparse.ArgumentParser(prog="tools/bench faults", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=SUBJECTS, default=[*SUBJECTS])
    parser.add_argument("--dtypes", nargs="+", choices=FIXED_LIMITS, default=[*FIXED_LIMITS])
    parser.add_argument("--faults", type=int, default=200, help="for each model and dtype")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    rows = [["model", "dtype", "faults that matter", "caught", "caught by a fixed limit"]]
    everything = []
    for name in options.models:
        for dtype in options.dtypes:
            subject = Subject(*SUBJECTS[name](), getattr(torch, dtype))
            found = subject.outcomes(options.faults, options.seed)
            outcomes = [(outcome, FIXED_LIMITS[dtype]) for outcome in found]
            everything += outcomes
            rows.append(row(name, dtype, outcomes))
            missed = [outcome.fault for outcome, _ in outcomes if not outcome.is_caught]
            print(*rows[-1], *(f"\n  missed: {fault}" for fault in missed), file=sys.stderr)
    print(markdown([*rows, row("all", "", everything)]))


if __name__ == "__main__":
    main()
