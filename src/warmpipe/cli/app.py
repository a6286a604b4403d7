"""The list of commands, and how the process starts and ends."""

import copy
import io
import logging
import os
import signal
import sys
import threading
from pathlib import Path

import click

from warmpipe.cli import browse, flags, health, launcher, plans, recorded, remotes, tidy, why
from warmpipe.cli.output import say
from warmpipe.cli.sections import GroupInSections
from warmpipe.errors import UsageError, WarmpipeError


@click.group(
    cls=GroupInSections,
    sections={
        "Everyday commands": [
            browse.list_entries,
            tidy.prune,
            remotes.push,
            remotes.pull,
            plans.build,
        ],
        "Rolling out to a fleet": [launcher.run, recorded.plan, remotes.keygen, plans.check],
        "Working on single entries": [browse.show, browse.diff, tidy.rm, tidy.pin, tidy.unpin],
        "Finding out what is wrong": [
            why.why,
            health.stats,
            health.verify,
            health.doctor,
            browse.folder,
        ],
    },
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="warmpipe", message="cachectl (warmpipe) %(version)s")
@flags.cache_dir
def app(cache_dir: Path | None) -> None:
    """Build, inspect, share and prune warmpipe's cache of compiled graphs.

    \b
    Examples:
      cachectl list
      cachectl prune --max-size 10GB
      cachectl push hf://acme/graphs --sign-key team
      cachectl build google/ddpm-cifar10-32

    \b
    Shell completion, for bash or in the same way for zsh and fish:
      _CACHECTL_COMPLETE=bash_source cachectl >> ~/.bashrc
    """


_alias = copy.copy(browse.list_entries)
_alias.hidden = True
app.add_command(_alias, "ls")


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        label = "warning: " if record.levelno >= logging.WARNING else ""
        say(label + record.getMessage())


def _exit_on_signals() -> None:
    """Makes Ctrl-C and a scheduler's SIGTERM raise `SystemExit`, so that clean-up code runs."""
    stops = {128 + stop: stop for stop in (signal.SIGINT, signal.SIGTERM)}
    report = sys.unraisablehook

    def send_again(dropped: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised inside a finalizer."""
        error = dropped.exc_value
        if isinstance(error, SystemExit) and error.code in stops:
            threading.Timer(0.05, os.kill, (os.getpid(), stops[int(error.code)])).start()
        else:
            report(dropped)

    sys.unraisablehook = send_again
    for stop in stops.values():
        if signal.getsignal(stop) != signal.SIG_IGN:
            signal.signal(stop, lambda number, frame: sys.exit(128 + number))


def main() -> None:
    logger = logging.getLogger("warmpipe")
    logger.addHandler(_Messages())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    _exit_on_signals()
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
        # Otherwise Python reports the unwritten output once more, as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
