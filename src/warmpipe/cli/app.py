"""The list of commands, and how the process starts and ends."""

import io
import logging
import os
import signal
import sys
from typing import Annotated

import typer

from warmpipe.cli import browse, build, health, sync, tidy
from warmpipe.cli.common import say
from warmpipe.errors import UsageError, WarmpipeError

app = typer.Typer(
    name="cachectl",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

app.command()(build.build)
app.command()(build.check)
app.command("list")(browse.list_entries)
app.command("ls", hidden=True)(browse.list_entries)
app.command()(browse.show)
app.command()(browse.diff)
app.command()(tidy.prune)
app.command()(tidy.rm)
app.command()(tidy.pin)
app.command()(tidy.unpin)
app.command()(health.verify)
app.command()(sync.push)
app.command()(sync.pull)
app.command()(sync.keygen)
app.command()(health.stats)
app.command()(health.doctor)
app.command("dir")(browse.folder)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"cachectl (warmpipe) {version('warmpipe')}")
        raise typer.Exit


@app.callback()
def cachectl(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Build, inspect, share and prune warmpipe's cache of compiled graphs.

    \b
    Examples:
      cachectl build google/ddpm-cifar10-32
      cachectl list
      cachectl prune --max-size 10GB
    """


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        say(label + record.getMessage())


def main() -> None:
    logger = logging.getLogger("warmpipe")
    logger.addHandler(_Messages())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Schedulers stop a job with SIGTERM. Unwind as for Ctrl-C, so that nothing is left behind.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        try:
            app(prog_name="cachectl")
        finally:
            sys.stdout.flush()
    except WarmpipeError as error:
        say(f"error: {error}")
        sys.exit(2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        if not isinstance(error, BrokenPipeError):
            say(f"error: {error}")
        # Else Python reports the unwritten output once more, as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
