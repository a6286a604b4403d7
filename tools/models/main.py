"""Tries the small model of each of diffusers' own model tests, attached beside a plain twin.

Prints a table: whether the results are right, whether the model is served whole or in parts, and
the share of its linear and convolution layers that ran in graphs. A run goes on where the last
one stopped. Exits with 1 if a model was wrong, crashed or ran out of time.
"""

import argparse
import os
import sys
import threading
from collections import deque
from pathlib import Path

import rows
from workers import Worker

from warmpipe.keys.explain import suggestion

CORES = len(os.sched_getaffinity(0))


def main():
    parser = _parser()
    options = parser.parse_args()
    checkout = options.checkout.resolve()
    if not (checkout / "tests" / "models").is_dir():
        parser.error(f"{checkout} has no tests/models. Give a checkout of diffusers.")
    if options.jobs < 1 or options.timeout <= 0:
        parser.error("--jobs and --timeout must be above 0.")
    logs = options.out / ("list-logs" if options.list else "logs")
    logs.mkdir(parents=True, exist_ok=True)
    results = options.out / "results.jsonl"
    if options.fresh and not options.list:
        results.unlink(missing_ok=True)
    done = {} if options.list else rows.read(results)

    def keep(row):
        done[row.model] = row
        if not options.list:
            rows.append(results, row)

    threads = max(1, CORES // options.jobs)
    workers = [Worker(checkout, logs, threads, options.caches) for _ in range(options.jobs)]
    try:
        names, broken = workers[0].start()
        for name in set(options.only or ()) - {*names}:
            parser.error(f"no test has a model {name}. {suggestion(name, names) or 'See --list.'}")
        names = [name for name in names if name in (options.only or names)]
        due = [name for name in names if _is_due(done.get(name), options)]
        _try_all(workers, due, options, keep)
    finally:
        for worker in workers:
            worker.stop()

    shown = [done[name] for name in names if name in done]
    print(rows.table(shown))
    for file, reason in broken.items():
        print(f"{file} does not import: {reason}")
    print(f"What each model printed is in {logs}.", file=sys.stderr)
    return int(not shown or len(shown) < len(names) or any(row.failed for row in shown))


def _is_due(row, options):
    if row is None:
        return True
    return not row.mostly_compiled if options.again else bool(options.only)


def _try_all(workers, names, options, keep):
    waiting, lock, finished = deque(names), threading.Lock(), []

    def work(worker):
        while True:
            try:
                name = waiting.popleft()
            except IndexError:
                return
            row = worker.try_model(name, options.list, options.timeout)
            with lock:
                keep(row)
                finished.append(name)
                print(f"[{len(finished)}/{len(names)}] {row.seconds:.0f} s {row}", file=sys.stderr)

    threads = [threading.Thread(target=work, args=[worker], daemon=True) for worker in workers]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    except KeyboardInterrupt:
        lock.acquire()  # For good: a model that was interrupted did not crash.
        waiting.clear()
        raise


def _parser():
    parser = argparse.ArgumentParser(prog="tools/test-models", description=__doc__)
    add = parser.add_argument
    add("checkout", type=Path, help="a folder with diffusers' tests/models")
    add("--only", nargs="+", metavar="NAME", help="try these model classes, even if they are done")
    add("--again", action="store_true", help="also try those not right, or at most half in graphs")
    add("--fresh", action="store_true", help="forget the earlier results")
    add("--list", action="store_true", help="only build each model and call it eagerly")
    add("--jobs", type=int, default=min(CORES, 4), help="models at a time (default: %(default)s)")
    add("--timeout", type=float, default=600, help="seconds for each model (default: %(default)s)")
    add("--caches", type=Path, help="keep the graphs there, to run again under another diffusers")
    out = Path(__file__).resolve().parents[2] / "build" / "models"
    add("--out", type=Path, default=out, help="the folder for results and logs (build/models)")
    return parser


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
