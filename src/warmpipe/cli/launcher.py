"""`run`, which starts a program with its pipelines attached."""

import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

import click

from warmpipe.cli import flags
from warmpipe.cli.output import say
from warmpipe.keys.explain import quoted
from warmpipe.system import settings

_STARTUP = Path(__file__).with_name("startup")


@click.command(context_settings={"allow_interspersed_args": False})
@click.argument("command", metavar="-- COMMAND...", nargs=-1, required=True)
@flags.cache_dir
def run(command: Sequence[str], cache_dir: Path | None) -> None:
    """Run a program, and attach every pipeline that it makes.

    That includes its child processes. The WARMPIPE_* settings apply.

    \b
    Examples:
      cachectl run -- python app.py
      WARMPIPE_ON_MISS=eager cachectl run -- gunicorn --workers 2 app
    """
    from warmpipe.serving.options import miss_policy

    miss_policy(None), settings.share("VERIFY")  # A typing error shows before the model loads.
    paths = filter(None, [str(_STARTUP), os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(paths)}
    if cache_dir or settings.text("CACHE_DIR"):  # Absolute, as the program may change its folder.
        environment["WARMPIPE_CACHE_DIR"] = str(settings.cache_dir(cache_dir))
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        # The program takes this process's place, so its signals and its status need no passing on.
        os.execvpe(command[0], [*command], environment)
    except (OSError, ValueError) as error:
        hint = " Start a script as `python FILE`." if command[0].endswith(".py") else ""
        say(f"error: can't run {quoted(command[0])}: {getattr(error, 'strerror', error)}.{hint}")
        sys.exit(127 if isinstance(error, FileNotFoundError) else 126)
