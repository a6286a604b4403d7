"""The comparison with eager code: the planted faults that it catches, and the sound graphs that
it refuses."""

import argparse
import statistics
import sys
import tempfile

import torch
from report import digits, markdown

from support import fault_subjects, ordinary_calls
from support.faults import Subject
from support.sound_graphs import verdicts

# For comparison: a fixed limit on the real call alone, and five times that for an element.
FIXED_LIMITS = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1}
DTYPES = [*FIXED_LIMITS, "tf32"]


def fault_row(name, dtype, outcomes):
    caught = sum(outcome.is_caught for outcome, _ in outcomes)
    by_limit = sum(
        outcome.first_error.overall > limit or outcome.first_error.worst > 5 * limit
        for outcome, limit in outcomes
    )
    shares = (f"{n} ({digits(100 * n / max(1, len(outcomes)))}%)" for n in (caught, by_limit))
    return [name, dtype, str(len(outcomes)), *shares]


def planted_faults(options):
    rows = [["model", "dtype", "faults that matter", "caught", "caught by a fixed limit"]]
    everything = []
    for name, dtype in chosen(options, fault_subjects.SUBJECTS, FIXED_LIMITS):
        subject = Subject(*fault_subjects.SUBJECTS[name](), getattr(torch, dtype))
        found = subject.outcomes(options.faults, options.seed)
        outcomes = [(outcome, FIXED_LIMITS[dtype]) for outcome in found]
        everything += outcomes
        rows.append(fault_row(name, dtype, outcomes))
        missed = [outcome.fault for outcome, _ in outcomes if not outcome.is_caught]
        print(*rows[-1], *(f"\n  missed: {fault}" for fault in missed), file=sys.stderr)
    print(markdown([*rows, fault_row("all", "", everything)]))


def sound_row(name, dtype, found):
    runs = [[each.runs for each in found if each.is_first == first] for first in (True, False)]
    counts = (f"{statistics.median_low(each)} ({max(each)})" if each else "" for each in runs)
    return [name, dtype, str(len(found)), str(sum(bool(each.refusal) for each in found)), *counts]


def sound_graphs(options, cache):
    rows = [["model", "dtype", "calls", "refused", "runs of a first check", "of a later one"]]
    everything = []
    for name, dtype in chosen(options, ordinary_calls.SUBJECTS, DTYPES):
        if (name, dtype) == ("flux", "tf32"):  # It has no convolution.
            continue
        subject = ordinary_calls.SUBJECTS[name]()
        found = [*verdicts(*subject, dtype, options.calls, cache, options.seed)]
        everything += found
        rows.append(sound_row(name, dtype, found))
        refusals = (f"\n  {each.call}: {each.refusal}" for each in found if each.refusal)
        print(*rows[-1], *refusals, file=sys.stderr)
    print(markdown([*rows, sound_row("all", "", everything)]))


def chosen(options, models, dtypes):
    names = [name for name in options.models if name in models]
    return [(name, dtype) for name in names for dtype in options.dtypes if dtype in dtypes]


def main():
    models = [*fault_subjects.SUBJECTS | ordinary_calls.SUBJECTS]
    parser = argparse.ArgumentParser(prog="tools/bench faults", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=models, default=models)
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=DTYPES)
    parser.add_argument("--faults", type=int, default=100, help="for each model and dtype")
    parser.add_argument("--calls", type=int, default=45, help="of each sound graph")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache-dir", help="keeps the sound graphs for the next run")
    options = parser.parse_args()
    if options.faults:
        planted_faults(options)
    if options.calls:
        with tempfile.TemporaryDirectory() as cache:
            sound_graphs(options, options.cache_dir or cache)


if __name__ == "__main__":
    main()
