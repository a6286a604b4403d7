"""Commands that share entries: push, pull and keygen."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from warmpipe import settings
from warmpipe.cli.common import (
    CacheDir,
    DryRun,
    Filter,
    Json,
    counted,
    print_entries,
    print_json,
    say,
    stderr,
)
from warmpipe.store import Store
from warmpipe.units import format_size

if TYPE_CHECKING:
    from warmpipe.remote.sync import Progress, SyncReport

Remote = Annotated[
    str, typer.Argument(metavar="REMOTE", help="hf://owner/repo[@revision], or a folder.")
]


def push(
    remote: Remote,
    ids: Annotated[
        list[str] | None, typer.Argument(metavar="[ID]...", help="Default: every entry.")
    ] = None,
    filters: Filter = None,
    sign_key: Annotated[
        Path | None,
        typer.Option("--sign-key", metavar="FILE", help="Sign with this key from `keygen`."),
    ] = None,
    public: Annotated[
        bool, typer.Option("--public", help="If the Hub repo is new, make it public.")
    ] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    cache_dir: CacheDir = None,
) -> None:
    """Send a remote the entries that it lacks.

    \b
    Examples:
      cachectl push hf://acme/graphs --sign-key team
      cachectl push /mnt/share/graphs 3f9a1c07 --dry-run
    """
    from warmpipe.remote import sync

    with _progress_bar("pushing") as progress:
        report = sync.push(
            Store(settings.cache_dir(cache_dir)),
            remote,
            ids or (),
            filters=filters or (),
            sign_key=sign_key,
            public=public,
            dry_run=dry_run,
            progress=progress,
        )
    _print_report(report, "push", "to", as_json)


def pull(
    remote: Remote,
    model: Annotated[
        str | None, typer.Option("--model", metavar="MODEL", help="Only this model's entries.")
    ] = None,
    this_machine: Annotated[
        bool, typer.Option("--this-machine", help="Only entries that can run here.")
    ] = False,
    filters: Filter = None,
    trust_keys: Annotated[
        list[Path] | None,
        typer.Option(
            "--trust-key",
            metavar="FILE",
            help="Take entries signed by this public key. Repeatable. "
            "Default: WARMPIPE_TRUST_KEYS.",
        ),
    ] = None,
    trust_unsigned: Annotated[
        bool,
        typer.Option(
            "--trust-unsigned", help="Take native code from anyone who can write to the remote."
        ),
    ] = False,
    dry_run: DryRun = False,
    as_json: Json = False,
    cache_dir: CacheDir = None,
) -> None:
    """Take the trusted entries that this cache lacks.

    \b
    Examples:
      cachectl pull hf://acme/graphs --trust-key team.pub
      cachectl pull acme/graphs@stable --trust-key team.pub --this-machine
    """
    from warmpipe.remote import sync

    machine = None
    if this_machine:
        from warmpipe.graph.machine import local_machines

        machine = local_machines()
    with _progress_bar("pulling") as progress:
        report = sync.pull(
            Store(settings.cache_dir(cache_dir)),
            remote,
            filters=filters or (),
            model=model,
            machine=machine,
            trust_keys=trust_keys or None,
            trust_unsigned=trust_unsigned or None,
            dry_run=dry_run,
            progress=progress,
        )
    _print_report(report, "pull", "from", as_json)


def keygen(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Where the secret half goes.")],
    as_json: Json = False,
    cache_dir: CacheDir = None,
) -> None:
    """Write a signing key to FILE, and its public half to FILE.pub.

    \b
    Example:
      cachectl keygen team
    """
    from warmpipe.remote import keys

    public_file, public_key = keys.generate(file)
    name = keys.fingerprint(public_key)
    if as_json:
        print_json({"sign_key": str(file), "trust_key": str(public_file), "fingerprint": name})
    else:
        say(f"Made key {name}. Keep {file} secret, for `push --sign-key`.")
        say(f"Give {public_file} to the nodes, for `pull --trust-key`.")


@contextmanager
def _progress_bar(label: str) -> Iterator["Progress"]:
    from rich import progress

    columns = (label, progress.BarColumn(), progress.MofNCompleteColumn(), "entries")
    with progress.Progress(
        *columns, console=stderr, transient=True, disable=not stderr.is_terminal
    ) as bar:
        task = bar.add_task(label, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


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
