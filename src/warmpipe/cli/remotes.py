"""Commands that share entries: push, pull and keygen."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from warmpipe.cli import flags
from warmpipe.cli.output import counted, print_entries, print_json, say
from warmpipe.errors import UsageError, WarmpipeError
from warmpipe.store import Store
from warmpipe.store.units import format_size

if TYPE_CHECKING:
    from warmpipe.remote.sync.report import SyncReport


@click.command
@click.argument("remote")
@flags.ids
@flags.filters
@flags.lock("Exactly the entries of this lock file.")
@click.option(
    "--sign-key",
    type=flags.PATH,
    metavar="FILE",
    help="Sign with this key from `keygen`. Default: WARMPIPE_SIGN_KEY.",
)
@click.option("--public", is_flag=True, help="If the Hub repo or bucket is new, make it public.")
@flags.dry_run
@flags.common
def push(lock: Path | None, as_json: bool, cache_dir: Path | None, **options: Any) -> None:
    """Send a remote the entries that it lacks: all, or those named.

    REMOTE is hf://owner/repo[@revision], hf://buckets/owner/name, s3://bucket/prefix (or gs://,
    or az://), or a folder.

    \b
    Examples:
      cachectl push hf://acme/graphs --sign-key team
      cachectl push /mnt/share/graphs 3f9a1c07 --dry-run
    """
    from warmpipe.cli.progress import progress_bar
    from warmpipe.remote.sync import commands

    store = Store.open(cache_dir)
    if lock:
        from warmpipe.plan import lock_file, locked_entries

        _refuse_beside_lock(options["ids"], options["filters"])
        locked = lock_file.read_lock_file(lock).values()
        options["ids"] = [locked_entries.stored(store, each).id for each in locked]
    with progress_bar("pushing") as progress:
        report = commands.push(store, progress=progress, **options)
    _print_report(report, "push", "to", as_json)
    if lock and report.different:
        ids = " ".join(entry.id[:8] for entry in report.different)
        raise WarmpipeError(
            f"{report.remote} has other builds of {ids}, so nodes can't pull this lock file. "
            "Remove those with `cachectl rm --remote`, or pull them before you build."
        )


@click.command
@click.argument("remote")
@click.option(
    "--model",
    metavar="MODEL",
    shell_complete=flags.complete_models,
    help="Only this model's entries.",
)
@click.option("--this-machine", is_flag=True, help="Only entries that can run here.")
@flags.filters
@flags.lock("Exactly the entries of this lock file.")
@flags.trust("entries", risk="native code")
@flags.dry_run
@flags.common
def pull(
    lock: Path | None, this_machine: bool, as_json: bool, cache_dir: Path | None, **options: Any
) -> None:
    """Take the trusted entries that this cache lacks.

    REMOTE is hf://owner/repo[@revision], hf://buckets/owner/name, s3://bucket/prefix (or gs://,
    or az://), or a folder.

    \b
    Examples:
      cachectl pull hf://acme/graphs --trust-key team.pub
      cachectl pull s3://acme/graphs --trust-key team.pub --lock warmpipe.lock
      cachectl pull hf://acme/graphs@stable --trust-key team.pub --this-machine
    """
    from warmpipe.cli.progress import progress_bar
    from warmpipe.remote.sync import commands

    store = Store.open(cache_dir)
    if lock:
        from warmpipe.plan import lock_file, locked_entries

        _refuse_beside_lock(options["model"], options["filters"], this_machine)
        locked = lock_file.read_lock_file(lock)
        options["replace"] = True
        options["filters"] = [locked_entries.as_filter(locked)]
    elif this_machine:
        from warmpipe.graph.device.machine import local_machines

        options["machine"] = local_machines()
    with progress_bar("pulling") as progress:
        report = commands.pull(store, progress=progress, **options)
    found = report.transferred or report.signed or report.unchanged or report.different
    if found or as_json:  # Otherwise `pull` has logged why there is nothing.
        _print_report(report, "pull", "from", as_json)
    if lock:
        locked_entries.require_all(locked, report, store)
    elif not found and (options["filters"] or options["model"] is not None or this_machine):
        sys.exit(1)


@click.command
@click.argument("file", type=flags.PATH)
@flags.common
def keygen(file: Path, as_json: bool, cache_dir: Path | None) -> None:
    """Write a signing key to FILE, and its public half to FILE.pub.

    \b
    Example:
      cachectl keygen team
    """
    from warmpipe.remote.trust import signing_keys

    public_file, public_key = signing_keys.generate(file)
    name = signing_keys.fingerprint(public_key)
    if as_json:
        print_json({"sign_key": str(file), "trust_key": str(public_file), "fingerprint": name})
    else:
        say(f"Made key {name}. Keep {file} secret, for `push --sign-key`.")
        say(f"Give {public_file} to the nodes, for `pull --trust-key`.")


def _refuse_beside_lock(*choices: object) -> None:
    if any(choices):
        raise UsageError("--lock says which entries. Leave out the other options that choose some.")


def _print_report(report: "SyncReport", verb: str, direction: str, as_json: bool) -> None:
    if as_json:
        print_json(report)
        return
    print_entries(report.transferred + report.signed)
    did = f"Would {verb}" if report.dry_run else f"{verb.capitalize()}ed"
    amount = f"{counted(len(report.transferred))} ({format_size(report.size_bytes)})"
    commit = f", at commit {report.commit[:12]}" if report.commit else ""
    say(f"{did} {amount} {direction} {report.remote}{commit}.")
    for entries, remark in (
        (report.signed, "Given new signatures only"),
        (report.unchanged, "Already there"),
        (report.different, "Already there as another build, which stays as it is"),
    ):
        if entries:
            say(f"{remark}: {counted(len(entries))}.")
