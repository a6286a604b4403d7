"""Commands that remove entries, or keep them."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import click

from warmpipe import cache
from warmpipe.cache import Cache
from warmpipe.cli import flags
from warmpipe.cli.output import counted, print_entries, print_json, say
from warmpipe.errors import UsageError
from warmpipe.keys.entry import Entry
from warmpipe.store import Store
from warmpipe.store.units import format_size
from warmpipe.store.upkeep.plans import PruneReport, Rules


@click.command
@click.option("--max-size", metavar="SIZE", help="Shrink the cache to this, such as 10GB.")
@click.option("--older-than", metavar="AGE", help="Remove what went unused for this long: 30d.")
@flags.filters
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Remove all unpinned entries, and remembered failures.",
)
@flags.lock("Spare the entries of this lock file. Repeatable.", multiple=True)
@flags.dry_run
@click.option("--yes", "-y", is_flag=True, help="Don't ask.")
@flags.remote
@flags.common
def prune(
    lock: Sequence[Path],
    dry_run: bool,
    yes: bool,
    remote: str | None,
    as_json: bool,
    cache_dir: Path | None,
    **what: Any,
) -> None:
    """Remove entries, least recently used first.

    Pinned entries stay. With no options, only leftovers go: unused files and those of killed
    writers. --all and --older-than also remove this machine's precompiled headers.

    \b
    Examples:
      cachectl prune --max-size 10GB
      cachectl prune --older-than '2 weeks' --yes
      cachectl prune --filter 'torch_version<2.13' --dry-run
      cachectl prune --all --lock warmpipe.lock
      cachectl prune --remote s3://acme/graphs --filter 'diffusers_version<0.40'
    """
    store = Store.open(cache_dir, max_size=0)
    spared = {*_locked_ids(lock)}
    rules = Rules.parse(**what).sparing(spared)
    run = partial(cache.prune, store, remote)
    report = run(rules, dry_run=dry_run or not yes)
    if yes or dry_run or not (report.removed or report.leftovers or report.header_bytes):
        _print_report(report, as_json)
    else:
        _print_report(report, as_json=False, with_entries=not as_json)
        _confirm()
        agreed = {entry.id for entry in report.removed}

        def among_agreed(entry: Entry) -> bool:
            # An entry that was used while we waited for the answer may no longer pass.
            return entry.id in agreed and rules.among(entry)

        report = run(rules._replace(among=among_agreed), dry_run=False)
        _print_report(report, as_json, with_entries=False)
    if rules.max_size is not None and report.kept_bytes > rules.max_size:
        kept = "pinned, locked" if lock else "pinned"
        say(f"The cache is still over that size: the rest is {kept} or does not pass the filters.")


@click.command
@click.argument(
    "ids",
    metavar="ID|MODEL...",
    nargs=-1,
    required=True,
    shell_complete=flags.complete_ids_and_models,
)
@flags.dry_run
@flags.remote
@flags.common
def rm(
    ids: Sequence[str], dry_run: bool, remote: str | None, as_json: bool, cache_dir: Path | None
) -> None:
    """Remove entries by id, or all of a model's.

    \b
    Examples:
      cachectl rm 3f9a1c07 b41e
      cachectl rm google/ddpm-cifar10-32 --remote hf://acme/graphs --dry-run
    """
    _print_report(Cache(cache_dir).remove(*ids, dry_run=dry_run, remote=remote), as_json)


@click.command
@flags.ids
@flags.lock("Pin the entries of this lock file.", multiple=True)
@flags.remote
@flags.common
def pin(
    ids: Sequence[str],
    lock: Sequence[Path],
    remote: str | None,
    as_json: bool,
    cache_dir: Path | None,
) -> None:
    """Keep entries through every prune.

    \b
    Examples:
      cachectl pin --lock warmpipe.lock
      cachectl pin $(cachectl list --quiet --filter 'model=acme/*')
    """
    _print_ids("Pinned", Cache(cache_dir).pin(*_named(ids, lock), remote=remote), as_json)


@click.command
@flags.ids
@flags.lock("Unpin the entries of this lock file.", multiple=True)
@flags.remote
@flags.common
def unpin(
    ids: Sequence[str],
    lock: Sequence[Path],
    remote: str | None,
    as_json: bool,
    cache_dir: Path | None,
) -> None:
    """Let entries be pruned again.

    \b
    Example:
      cachectl unpin 3f9a1c07
    """
    _print_ids("Unpinned", Cache(cache_dir).unpin(*_named(ids, lock), remote=remote), as_json)


def _named(ids: Sequence[str], locks: Sequence[Path]) -> list[str]:
    if not (ids or locks):
        raise UsageError("name an ID or a --lock file.")
    return [*ids, *_locked_ids(locks)]


def _locked_ids(locks: Sequence[Path]) -> list[str]:
    if not locks:
        return []
    from warmpipe.plan.lock_file import read_lock_file  # Most commands are spared its imports.

    return [entry_id for path in locks for entry_id in read_lock_file(path)]


def _confirm() -> None:
    if not (sys.stdin and sys.stdin.isatty()):
        raise UsageError("nothing was removed: there is no terminal to ask. Add --yes.")
    click.echo("Go on? [y/N] ", nl=False, err=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        say("Nothing was removed.")
        sys.exit(1)


def _print_report(report: PruneReport, as_json: bool, *, with_entries: bool = True) -> None:
    if as_json:
        print_json(report)
        return
    if with_entries:
        print_entries(report.removed)
        sys.stdout.flush()
    verb, kept = "Would remove" if report.dry_run else "Removed", format_size(report.kept_bytes)
    if report.removed or report.leftovers:
        what = counted(len(report.removed))
        if report.leftovers:
            what += f" and {counted(report.leftovers, 'leftover file', 'leftover files')}"
        freed = format_size(report.freed_bytes - report.header_bytes)
        say(f"{verb} {what}, freeing {freed} and leaving {kept}.")
    elif not report.header_bytes:
        say(f"Nothing to remove. The cache holds {kept}.")
    if report.header_bytes:
        say(
            f"{verb} {format_size(report.header_bytes)} of this machine's precompiled headers, "
            "which are not in the cache. The next build makes them again."
        )


def _print_ids(verb: str, ids: list[str], as_json: bool) -> None:
    if as_json:
        print_json(ids)
    else:
        say(f"{verb} {counted(len(ids))}.")
