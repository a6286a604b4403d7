"""Commands that say how the cache is doing."""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path

import click

from warmpipe.cache import Cache
from warmpipe.cli import flags
from warmpipe.cli.output import counted, print_json, print_table, say
from warmpipe.errors import UsageError
from warmpipe.keys.explain import printable
from warmpipe.store.contents.counters import CacheStats, CallCount
from warmpipe.store.units import format_duration


@click.command
@click.option(
    "--repair",
    is_flag=True,
    help="Set damaged entries aside, so that they are rebuilt. In a remote, restore them from "
    "this cache, or else remove those that are not pinned.",
)
@flags.remote
@flags.common
def verify(repair: bool, remote: str | None, as_json: bool, cache_dir: Path | None) -> None:
    """Rehash everything. Exit 1 if damage remains.

    \b
    Examples:
      cachectl verify --repair
      cachectl verify --remote s3://acme/graphs
    """
    report = Cache(cache_dir).verify(repair=repair, remote=remote)
    if as_json:
        print_json(report)
    else:
        remedy = " (set aside)" if remote is None else ""
        print_table([each.reason + remedy * each.repaired] for each in report.problems)
        checked = f"{counted(report.entries)} and {counted(report.blobs, 'blob', 'blobs')}"
        say(f"Checked {checked}: {counted(len(report.problems), 'problem', 'problems')}.")
        if not (report.ok or repair):
            effect = "sets what is damaged aside" if remote is None else "mends it from this cache"
            where = "" if remote is None else f" --remote {remote}"
            say(f"`cachectl verify{where} --repair` {effect}.")
    sys.exit(0 if report.ok else 1)


@click.command
@flags.common
def doctor(as_json: bool, cache_dir: Path | None) -> None:
    """Check the compiler, folders, mount, locks and remotes.

    Exit 1 for an error: something that keeps cached graphs from being used.

    \b
    Example:
      cachectl doctor --cache-dir /mnt/graphs
    """
    from warmpipe.remote.doctor import examine_remotes

    checks = [*Cache(cache_dir).doctor(), *examine_remotes()]
    if as_json:
        print_json(checks)
    else:
        print_table((check.status, check.name, check.detail) for check in checks)
    sys.exit(1 if any(check.status == "error" for check in checks) else 0)


@click.command
@click.option("--prometheus", is_flag=True, help="Print Prometheus's text format.")
@flags.common
def stats(prometheus: bool, as_json: bool, cache_dir: Path | None) -> None:
    """Show hits, misses and time saved, over all the processes that use this cache.

    \b
    Examples:
      cachectl stats
      cachectl stats --prometheus > /var/lib/node_exporter/warmpipe.prom
    """
    if prometheus and as_json:
        raise UsageError("choose one of --json and --prometheus.")
    totals = Cache(cache_dir).stats()
    if as_json:
        print_json(totals)
    elif prometheus:
        print("\n".join(_metrics(totals)))
    else:
        print_table(_rows(totals))
        for heading, counts in ("CALLS", totals.calls), ("COMPARISONS", totals.comparisons):
            if counts:
                print()
                rows = [(c.times, c.model, c.component, c.outcome, c.reason) for c in counts]
                print_table(rows, [heading, "MODEL", "COMPONENT", "OUTCOME", "REASON"])


def _rows(totals: CacheStats) -> list[tuple[str, object]]:
    return [
        ("hits", totals.hits),
        ("misses", totals.misses),
        *((f"  {reason}", times) for reason, times in totals.miss_reasons.items()),
        ("hit rate", "-" if totals.hit_rate is None else f"{totals.hit_rate:.1%}"),
        ("compiles", totals.compiles),
        ("left eager", totals.eager),
        *((f"  {reason}", times) for reason, times in totals.eager_reasons.items()),
        ("time compiling", format_duration(totals.seconds_compiling)),
        ("time saved", format_duration(totals.seconds_saved)),
    ]


def _metrics(totals: CacheStats) -> Iterator[str]:
    misses = _by_reason(totals.misses, totals.miss_reasons)
    eager = _by_reason(totals.eager, totals.eager_reasons)
    metrics: list[tuple[str, str, Mapping[str, float]]] = [
        ("hits", "Graphs found in the cache.", {"": totals.hits}),
        ("misses", "Graphs not found in the cache.", misses),
        ("compiles", "Graphs built.", {"": totals.compiles}),
        ("eager", "Graphs left to run uncompiled.", eager),
        ("compile_seconds", "Time spent building.", {"": totals.seconds_compiling}),
        ("saved_seconds", "Build time that hits saved.", {"": totals.seconds_saved}),
        ("calls", "Calls of components.", _by_call(totals.calls)),
        ("comparisons", "Calls compared with eager code.", _by_call(totals.comparisons)),
    ]
    for name, meaning, series in metrics:
        metric = f"warmpipe_{name}_total"
        yield f"# HELP {metric} {meaning}"
        yield f"# TYPE {metric} counter"
        yield from (f"{metric}{labels} {value}" for labels, value in series.items())


def _by_reason(total: int, reasons: dict[str, int]) -> dict[str, int]:
    series = {"": total - sum(reasons.values()), **reasons}
    return {_labels(reason=reason): times for reason, times in series.items()}


def _by_call(counts: list[CallCount]) -> dict[str, int]:
    return {
        _labels(model=c.model, component=c.component, outcome=c.outcome, reason=c.reason): c.times
        for c in counts
    }


def _labels(**values: str) -> str:
    def escaped(value: str) -> str:
        return printable(value).replace("\\", "\\\\").replace('"', '\\"')

    return "{" + ",".join(f'{name}="{escaped(value)}"' for name, value in values.items()) + "}"
